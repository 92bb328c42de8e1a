"""Check that memory does not grow under a mixed load with the pager on. Linux only.

    uv run python benchmarks/soak.py granite.gguf --expert-cache 300M

Three clients share two slots, with long and short prompts, and some leave early. Other flags go to
`tightfit serve`. Exits with 1 if the last quarter's peak exceeds the second's by more than 1%, if
descriptors or threads pile up, or if the pager never evicted.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from harness import TIGHTFIT, Server, model_parser, random_prompt, started
from tightfit.units import MiB

_HANDLES_IN_FLIGHT = 6  # the connections of requests that come and go between two samples


def client(server: Server, seed: int, deadline: float) -> int:
    generator, requests = random.Random(seed), 0
    while time.monotonic() < deadline:
        prompt = random_prompt(
            generator.choice((1, 10, 40, 150, 600)), 1000, generator.getrandbits(32)
        )
        request = {"prompt": prompt, "n_predict": generator.choice((1, 8, 40)), "stream": True}
        with server.stream(request) as answer:
            lines = list(islice(answer, generator.choice((2, None, None))))
        if "event: error" in lines:
            raise RuntimeError(lines[-2:])
        requests += 1
    return requests


def main() -> int:
    parser = model_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    args, flags = parser.parse_known_args()

    command = [*TIGHTFIT, "serve", str(args.model), "--context", "1k", "-np", "2", *flags]
    with started(command, args.model) as server, ThreadPoolExecutor() as pool:
        deadline = time.monotonic() + 60 * args.minutes
        clients = [pool.submit(client, server, seed, deadline) for seed in range(3)]
        samples = []
        while time.monotonic() < deadline:
            processes = server.processes()
            resident = sum(process.memory_info().rss for process in processes)
            samples.append(
                (resident, sum(each.num_fds() + each.num_threads() for each in processes))
            )
            time.sleep(1)
        requests = sum(each.result() for each in clients)
        counters = server.pager()

    quarter = len(samples) // 4
    parts = [samples[start : start + quarter] for start in range(0, 4 * quarter, quarter)]
    peaks, handles = (
        [max(sample[column] for sample in part) for part in parts] for column in (0, 1)
    )
    print(
        f"{requests} requests, {counters['evictions']:,} evictions, {counters['failures']} failures"
    )
    print(f"Peak MiB in each quarter: {', '.join(f'{peak / MiB:,.1f}' for peak in peaks)}")
    print(f"Most descriptors and threads: {', '.join(map(str, handles))}")
    grew = peaks[3] > 1.01 * peaks[1] or handles[3] > handles[1] + _HANDLES_IN_FLIGHT
    return int(grew or counters["failures"] > 0 or counters["evictions"] == 0)


if __name__ == "__main__":
    sys.exit(main())

"""What the gateway adds to a first token, against the bare engine.

    uv run python benchmarks/overhead.py tiny.gguf

Other flags go to `tightfit serve`. Exits with 1 if a short prompt waits 10 ms longer.
"""

import json
import sys
import time
from statistics import median

import httpx2

from harness import STOCK, TIGHTFIT, model_parser, started

PROMPTS = {
    "a short prompt": lambda turn: f"What is {turn} times {turn}?",
    "200 characters, as before": lambda turn: "word " * 40,
    "200 characters, new each time": lambda turn: f"{turn} " + "word " * 40,
}


def first_token_ms(client: httpx2.Client, text: str) -> float:
    """Less the engine's own time for the prompt, which varies by more than the gateway's."""
    messages = [{"role": "user", "content": text}]
    request = {"messages": messages, "max_tokens": 2, "stream": True, "timings_per_token": True}
    sent, waited = time.perf_counter(), None
    with client.stream("POST", "/v1/chat/completions", json=request) as response:
        for line in response.raise_for_status().iter_lines():
            if waited is None and '"timings"' in line:
                waited = 1000 * (time.perf_counter() - sent)
                waited -= json.loads(line[6:])["timings"]["prompt_ms"]
    return waited


def main() -> int:
    parser = model_parser(__doc__)
    parser.add_argument("--repetitions", type=int, default=100)
    args, flags = parser.parse_known_args()

    ours = [*TIGHTFIT, "serve", str(args.model), "--context", "4096", "--no-kernels", *flags]
    bare = [*STOCK, str(args.model), "--context", "4096"]
    added = []
    with started(ours, args.model) as gateway, started(bare, args.model) as engine:
        clients = [httpx2.Client(base_url=each.url, trust_env=False) for each in (gateway, engine)]
        for name, prompt in PROMPTS.items():
            turns = range(args.repetitions)
            pairs = [[first_token_ms(client, prompt(turn)) for client in clients] for turn in turns]
            through, direct = map(median, zip(*pairs, strict=True))
            added.append(through - direct)
            print(f"{name}: {through:.1f} ms against {direct:.1f}, {added[-1]:.1f} more")
    return int(added[0] >= 10)


if __name__ == "__main__":
    sys.exit(main())

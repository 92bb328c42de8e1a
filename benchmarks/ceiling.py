"""Check that `--ram` holds: the resident memory of all processes through one long request.

    uv run python benchmarks/ceiling.py big.gguf --ram 5G
    uv run python benchmarks/ceiling.py big.gguf --context 100k --depth 100000 --prompt 2000

Other flags go to `tightfit serve`. Exits with 1 if the ceiling was passed.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from filled import fill
from harness import TIGHTFIT, complete, model_parser, random_prompt, started
from tightfit.conversations.store import Store
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.units import MiB, parse_size


def peak_resident(process: psutil.Process) -> int:
    """The kernel's own high-water mark, so no peak can fall between two samples."""
    status = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8")
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def main() -> int:
    parser = model_parser(__doc__)
    parser.add_argument("--ram", default="5G")
    parser.add_argument("--prompt", type=int, default=4000)
    parser.add_argument("--generate", type=int, default=200)
    parser.add_argument("--depth", type=int, help="of a stretched conversation that it continues")
    args, flags = parser.parse_known_args()

    prompt = random_prompt(args.prompt, shape_of(load_model(args.model)).vocabulary, 1)
    command = [*TIGHTFIT, "serve", str(args.model), "--ram", args.ram, *flags]
    with tempfile.TemporaryDirectory(dir=args.model.parent) as folder:
        if args.depth:
            prompt = fill(command, args.model, args.depth, Path(folder)).tokens + prompt
        with started([*command, "--conversations-dir", folder], args.model) as server:
            result = complete(server, prompt, args.generate)
            assert result.prompt_tokens == args.prompt, "the context was read again"
            # The save takes memory too.
            while all(
                e.conversation.length < len(prompt) for e in Store(Path(folder)).newest_first()
            ):
                time.sleep(0.2)
            peaks = [peak_resident(process) for process in server.processes()]
    ceiling = parse_size(args.ram)
    print(f"prefill {result.prefill_tps:.1f} tokens/s, decode {result.decode_tps:.2f} tokens/s")
    print(f"peaks: {' + '.join(f'{peak / MiB:,.0f}' for peak in peaks)}", end=" ")
    print(f"= {sum(peaks) / MiB:,.0f} MiB of {ceiling / MiB:,.0f} MiB")
    return int(sum(peaks) > ceiling)


if __name__ == "__main__":
    sys.exit(main())

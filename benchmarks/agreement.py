"""`tightfit bench` against llama-bench of the same build, taking turns, on the CPU.

llama-bench runs as the plan would load the model, and also with its own defaults.
"""

import json
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

from harness import bench, model_parser
from tightfit.engine.command import Command


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("folder", type=Path, help="with llama-server and llama-bench")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    shared = ["-r", "1", "-t", str(psutil.cpu_count(logical=False)), "-fa", "1"]

    def llama_bench(flags: list[str], environment: dict[str, str] | None = None) -> float:
        command = [args.folder / "llama-bench", "-m", args.model, "-dev", "none", "-o", "json"]
        done = subprocess.run([*command, *flags], capture_output=True, check=True, env=environment)
        return json.loads(done.stdout)[0]["avg_ts"]

    speeds = defaultdict(list)
    for _ in range(args.rounds):
        for test, flags in (("pp512", [*shared, "-n", "0"]), ("tg128", [*shared, "-p", "0"])):
            alike = llama_bench([*flags, "-mmp", "0"], Command([]).whole_environment)
            row = bench(args.model, "--engine", args.folder, "--vram", "0", *flags)
            ours = row["prefill_tps"] or row["decode_tps"]
            speeds[test, "the same settings"].append((ours, alike))
            speeds[test, "its defaults"].append((ours, llama_bench(flags)))
    for (test, arm), pairs in speeds.items():
        ours, theirs = map(median, zip(*pairs, strict=True))
        ratios = [first / second for first, second in pairs]
        print(
            f"{test}: {ours:.1f} against {theirs:.1f} with {arm}; "
            f"median ratio {median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()

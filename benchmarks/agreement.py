"""`tightfit bench` against llama-bench of the same build, taking turns, on the CPU."""

import json
import subprocess
from pathlib import Path
from statistics import median

import psutil

from harness import bench, model_parser


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("folder", type=Path, help="with llama-server and llama-bench")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    shared = ["-r", "1", "-t", str(psutil.cpu_count(logical=False)), "-fa", "1"]
    ratios: dict[str, list[float]] = {"pp512": [], "tg128": []}
    for _ in range(args.rounds):
        for test, sizes in (("pp512", ["-n", "0"]), ("tg128", ["-p", "0"])):
            command = [args.folder / "llama-bench", "-m", args.model, "-dev", "none", "-o", "json"]
            done = subprocess.run([*command, *shared, *sizes], capture_output=True, check=True)
            theirs = json.loads(done.stdout)[0]["avg_ts"]
            row = bench(args.model, "--engine", args.folder, "--vram", "0", *shared, *sizes)
            ours = row["prefill_tps"] or row["decode_tps"]
            ratios[test].append(ours / theirs)
            print(f"{test}: llama-bench {theirs:.2f}, tightfit {ours:.2f}", flush=True)
    for test, each in ratios.items():
        print(f"{test}: median ratio {median(each):.3f} ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()

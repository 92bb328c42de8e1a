"""`tightfit bench` against llama-bench of the same build, in a shuffled order, on the CPU.

llama-bench runs as the plan would load the model, and also with its own defaults.
"""

import json
import math
import random
import subprocess
from pathlib import Path
from statistics import geometric_mean, stdev

import psutil

from harness import bench, model_parser
from tightfit.engine.command import Command

OURS, ALIKE, DEFAULTS = "tightfit", "the same settings", "its defaults"


def speed(arm: str, model: Path, folder: Path, without: str) -> float:
    flags = ["-r", "1", "-t", str(psutil.cpu_count(logical=False)), "-fa", "1", without, "0"]
    if arm == OURS:
        row = bench(model, "--engine", folder, "--vram", "0", "--no-kernels", *flags)
        return row["prefill_tps"] or row["decode_tps"]
    command = [folder / "llama-bench", "-m", model, "-dev", "none", "-o", "json", *flags]
    environment = None
    if arm == ALIKE:
        command, environment = [*command, "-mmp", "0"], Command([]).whole_environment
    done = subprocess.run(command, capture_output=True, check=True, env=environment)
    return json.loads(done.stdout)[0]["avg_ts"]


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("folder", type=Path, help="with llama-server and llama-bench")
    parser.add_argument("--pp-rounds", type=int, default=6)
    parser.add_argument("--tg-rounds", type=int, default=24, help="decoding is the noisier")
    args = parser.parse_args()
    for test, without, rounds in (("tg128", "-p", args.tg_rounds), ("pp512", "-n", args.pp_rounds)):
        speeds = {arm: [] for arm in (OURS, ALIKE, DEFAULTS)}
        for number in range(rounds):
            for arm in random.Random(number).sample(list(speeds), len(speeds)):
                speeds[arm].append(speed(arm, args.model, args.folder, without))
        for arm in (ALIKE, DEFAULTS):
            ratios = [ours / theirs for ours, theirs in zip(speeds[OURS], speeds[arm], strict=True)]
            error = stdev(map(math.log, ratios)) / math.sqrt(rounds)
            print(
                f"{test}: {geometric_mean(speeds[OURS]):.1f} against "
                f"{geometric_mean(speeds[arm]):.1f} with {arm}; ratio {geometric_mean(ratios):.3f} "
                f"± {error:.3f} ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()

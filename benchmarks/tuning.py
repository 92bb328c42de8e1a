"""Run `tightfit tune`, and then its choice, the plan and a grid of settings side by side.

A first round over the whole grid picks the finalists. Only the later rounds count, so that a
lucky first run decides nothing.
"""

import json
import os
import random
import subprocess
import tempfile
import time
from itertools import product
from statistics import fmean, stdev

from harness import TIGHTFIT, bench, model_parser
from tightfit.plan.turn import MIXES
from tightfit.tune.trial import TrialOutcome

FINALISTS = 3


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--time", default="10m")
    parser.add_argument("--context", default="32k")
    parser.add_argument("--workload", default="512,128", help="as -pg takes it")
    parser.add_argument("--grid", action="append", required=True, help='like "--grid=-t 1,2"')
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    model = [str(args.model), "--context", args.context]

    def turn(flags: str) -> float:
        row = bench(*model, "-p", "0", "-n", "0", "-pg", args.workload, "-r", "1", *flags.split())
        seconds = MIXES["chat"].seconds(TrialOutcome(row["prefill_tps"], row["decode_tps"]))
        print(f"{seconds:8.1f} s  {flags or 'tuned'}", flush=True)
        return seconds

    with tempfile.TemporaryDirectory() as home:
        os.environ["TIGHTFIT_HOME"], started = home, time.monotonic()
        command = [*TIGHTFIT, "tune", *model, "--time", args.time, "--json"]
        profile = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"tune took {time.monotonic() - started:.0f} s for {len(profile['trials'])} trials")
        print({name: profile[name] for name in ("flags", "confirmed", "noise", "before", "after")})

        axes = (axis.split() for axis in args.grid)
        choices = [[f"{flag} {value}" for value in values.split(",")] for flag, values in axes]
        grid = [" ".join(("--no-profile", *each)) for each in product(*choices)]
        arms = {flags: [] for flags in ("", "--no-profile", *sorted(grid, key=turn)[:FINALISTS])}
        for number in range(args.rounds):
            for flags in random.Random(number).sample(list(arms), len(arms)):
                arms[flags].append(turn(flags))
    for flags, times in arms.items():
        ratio = fmean(arms[""]) / fmean(times)
        print(
            f"{fmean(times):.1f} ± {stdev(times):.1f} s, tuned/this {ratio:.3f}: {flags or 'tuned'}"
        )


if __name__ == "__main__":
    main()

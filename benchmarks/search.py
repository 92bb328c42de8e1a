"""The tuner's search on the tests' simulated machines, with seeds that the tests do not use."""

import argparse
import math

from support.rigs import Rig, cliff_at_depth, cliff_elsewhere, slower_drafts

RIGS = {
    "The P2000": lambda _: Rig(),
    "The cliff elsewhere": cliff_elsewhere,
    "The cliff only at depth": cliff_at_depth,
    "Drafts that slow it": slower_drafts,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--trials", type=float, default=12, help="the budget, or inf")
    args = parser.parse_args()
    for name, make in RIGS.items():
        losses, spills, most_trials = [], 0, 0
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            rig = make(seed)
            winner, ledger = rig.tune(seed, args.trials)
            losses.append(rig.turn(winner.candidate) / rig.best_turn() - 1 if winner else math.inf)
            spills += bool(winner and rig.spills(winner.candidate))
            most_trials = max(most_trials, len(ledger.trials))
        print(
            f"{name}: {sum(loss <= 0.03 for loss in losses)} of {args.seeds} within 3%, "
            f"at worst {max(losses):.1%} slower, {spills} spilling, at most {most_trials} trials"
        )


if __name__ == "__main__":
    main()

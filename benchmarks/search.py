"""The tuner's search on the tests' simulated machines, with seeds that the tests do not use."""

import argparse
import math

from support.rigs import Restless, Rig, cliff_at_depth, cliff_elsewhere, slower_drafts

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
    parser.add_argument("--trials", type=float, default=16, help="the budget, or inf")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for name, make in RIGS.items():
        losses, spills, most_trials = [], 0, 0
        for seed in seeds:
            rig = make(seed)
            winner, results = rig.tune(seed, args.trials)
            losses.append(rig.turn(winner.candidate) / rig.best_turn() - 1 if winner else math.inf)
            spills += bool(winner and rig.spills(winner.candidate))
            most_trials = max(most_trials, len(results.trials))
        print(
            f"{name}: {sum(loss <= 0.03 for loss in losses)} of {args.seeds} within 3%, "
            f"at worst {max(losses):.1%} slower, {spills} spilling, at most {most_trials} trials"
        )
    for noise in (0.03, 0.1, 0.2):
        kept = [times_kept(Restless(noise, gain), seeds, args.trials) for gain in (1, 1.1, 1.3)]
        print(
            "With {:.0%} noise it keeps a change that gains nothing {} times, "
            "one of 10% {} times and one of 30% {} times".format(noise, *kept)
        )


def times_kept(machine: Restless, seeds: range, trials: float) -> int:
    """Counts the runs that keep the change that gains, or any change where none does."""
    kept = [machine.tune(seed, trials)[0].candidate for seed in seeds]
    return sum(machine.speed(each) > 1 if machine.gain > 1 else bool(each) for each in kept)


if __name__ == "__main__":
    main()

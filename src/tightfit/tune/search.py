"""The search, as a function of a trial callback. It knows nothing of engines or of the clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tightfit.tune.cliff import find_placement, fullest_within, middle
from tightfit.tune.pairs import FEWEST_PAIRS, MOST_PAIRS, PairedRun, run_pairs
from tightfit.tune.results import Trial, TrialResults
from tightfit.tune.trial import Candidate, Rung, Space
from tightfit.units import MiB

_TRIALS_FOR_DEPTH, _TRIALS_FOR_DEPTH_WITHOUT_RETREATS = 3, 2
_SHARE_FOR_PAIRS = 0.25
# Logs show VRAM growing by about this much through a long prompt.
_RETREATS = (512 * MiB, 1024 * MiB, 2048 * MiB)


@dataclass(frozen=True)
class Winner:
    candidate: Candidate
    deep: Trial | None  # None if there was no time to go deep
    paired_runs: Sequence[PairedRun] = ()  # also of changes that were then given up

    @property
    def paired_run(self) -> PairedRun | None:
        return next((run for run in self.paired_runs if run.challenger == self.candidate), None)


def search(space: Space, results: TrialResults, fill: bool = False) -> Winner | None:
    """None if nothing ran, or nothing held at depth. With `fill`, depth has no budget."""
    for_depth = _TRIALS_FOR_DEPTH if space.ladder else _TRIALS_FOR_DEPTH_WITHOUT_RETREATS
    for_depth, for_pairs = 0 if fill else for_depth, _trials_for_pairs(results)
    results.stage = "start"
    if not results.run(space.start.change):
        return None
    results.stage, results.reserve = "placement", for_depth + 1  # to see whether drafts pay
    if not (rung := find_placement(results, space, for_pairs)):
        return None
    results.reserve = for_depth + for_pairs
    options = [(rung, changes) for changes in reversed(_climb(results, space, rung))]
    # A placement that leaves the plan's for safety needs no gain to be kept.
    is_for_speed = results.works(space.start.change) and rung.vram > space.start.vram
    if is_for_speed:
        options.append((space.start, {}))
    return _settle(results, space, options, for_depth, fill)


def _trials_for_pairs(results: TrialResults) -> int:
    def is_within_the_share(pairs: int) -> bool:
        return results.affords(math.ceil(2 * pairs / _SHARE_FOR_PAIRS))

    more = range(FEWEST_PAIRS, MOST_PAIRS + 1)
    return 2 * max(filter(is_within_the_share, more), default=FEWEST_PAIRS)


def _climb(results: TrialResults, space: Space, rung: Rung) -> list[Candidate]:
    """The changes to the placement's candidate, as they stood after each gain."""
    kept: list[Candidate] = [{}]
    for axis in space.axes:
        results.stage = axis.name
        for path in axis.paths:
            for change in path:
                best, candidate = {**rung.change, **kept[-1]}, {**rung.change, **kept[-1], **change}
                if not space.allows(candidate, best):
                    break
                if not results.affords(1):
                    results.ran_short = True
                    return kept
                if not results.beats(candidate, best):
                    break
                kept.append({**kept[-1], **change})
    return kept


def _settle(
    results: TrialResults,
    space: Space,
    options: Sequence[tuple[Rung, Candidate]],
    for_depth: int,
    fill: bool,
) -> Winner | None:
    """Takes the first option that gains in a paired run and holds at depth, else the last."""
    start, fallback, runs = space.start.change, options[-1][0].change, list[PairedRun]()

    def pair(candidate: Candidate, reserve: int) -> bool:
        results.stage, results.reserve = "confirmation", reserve
        runs.append(run_pairs(results, start if results.works(start) else fallback, candidate))
        return runs[-1].confirms

    has_lost = False
    for rung, changes in options:
        if (candidate := {**rung.change, **changes}) != fallback:
            if has_lost:
                continue
            # If it is the fallback that crashes, the change is needed.
            if not pair(candidate, for_depth) and results.works(fallback):
                has_lost = results.works(candidate)
                continue
        if not results.works(candidate):
            continue
        results.stage, results.reserve = "depth", -math.inf if fill else 0
        if not (winner := _hold_at_depth(results, space.ladder, rung, changes)):
            continue
        if winner.candidate not in (start, *(run.challenger for run in runs)):  # for its figures
            results.stage, results.reserve = "confirmation", 0
            if results.works(start):
                pair(winner.candidate, 0)
            elif results.affords(1):
                results.run(winner.candidate, fresh=True)
        if not any(trial.fault for trial in results.of(winner.candidate)):
            return replace(winner, paired_runs=runs)
    return None


def _hold_at_depth(
    results: TrialResults, ladder: Sequence[Rung], top: Rung, changes: Candidate
) -> Winner | None:
    """If it overflows at depth, retreat until it does not, and bisect what lies between."""
    winner, safe, failing = None, None, None
    rung: Rung | None = top
    retreats = iter(_RETREATS)
    while rung and results.affords(1):
        if not (trial := results.run(candidate := {**rung.change, **changes}, deep=True)):
            break
        if trial.fault:
            failing = rung
        else:
            winner, safe = Winner(candidate, trial), rung
        if safe:
            rung = failing and middle(ladder, safe, failing)
        else:
            rung = fullest_within(ladder, rung.vram - next(retreats, math.inf))
    if any(trial.deep for trial in results.trials):
        return winner
    return Winner({**top.change, **changes}, None)

"""The search, as a function of a trial callback. It knows nothing of engines or of the clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tightfit.tune.cliff import find_placement, fullest_within, middle
from tightfit.tune.ledger import Ledger, Trial
from tightfit.tune.trial import Candidate, Rung, Space
from tightfit.units import MiB

_TRIALS_FOR_DEPTH = 3
# Logs show VRAM growing by about this much through a long prompt.
_RETREATS = (512 * MiB, 1024 * MiB, 2048 * MiB)


@dataclass(frozen=True)
class Winner:
    candidate: Candidate
    deep: Trial | None  # None if there was no time to go deep


def search(space: Space, ledger: Ledger, fill: bool = False) -> Winner | None:
    """None if nothing ran, or nothing held at depth. With `fill`, depth has no budget."""
    ledger.stage, for_depth = "start", 0 if fill else _TRIALS_FOR_DEPTH
    if not ledger.run(space.start.change):
        return None
    ledger.stage, ledger.reserve = "placement", for_depth + 1  # to see whether drafts pay
    if not (rung := find_placement(ledger, space)):
        return None
    ledger.reserve = for_depth
    kept = _climb(ledger, space, rung)
    ledger.stage, ledger.reserve = "depth", -math.inf if fill else 0
    for changes in reversed(kept):
        if winner := _confirm(ledger, space.ladder, rung, changes):
            if not ledger.of(winner.candidate) and ledger.affords(1):  # for its figures
                ledger.run(winner.candidate)
            return winner
    return None


def _climb(ledger: Ledger, space: Space, rung: Rung) -> list[Candidate]:
    """The changes to the placement's candidate, as they stood after each gain."""
    kept: list[Candidate] = [{}]
    for axis in space.axes:
        ledger.stage = axis.name
        for path in axis.paths:
            for change in path:
                best, candidate = {**rung.change, **kept[-1]}, {**rung.change, **kept[-1], **change}
                if not (ledger.affords(1) and space.allows(candidate, best)):
                    break
                if not ledger.beats(candidate, best):
                    break
                kept.append({**kept[-1], **change})
    return kept


def _confirm(
    ledger: Ledger, ladder: Sequence[Rung], top: Rung, changes: Candidate
) -> Winner | None:
    """If it overflows at depth, retreat until it does not, and bisect what lies between."""
    winner, safe, failing = None, None, None
    rung: Rung | None = top
    retreats = iter(_RETREATS)
    while rung and ledger.affords(1):
        if not (trial := ledger.run(candidate := {**rung.change, **changes}, deep=True)):
            break
        if trial.fault:
            failing = rung
        else:
            winner, safe = Winner(candidate, trial), rung
        if safe:
            rung = failing and middle(ladder, safe, failing)
        else:
            rung = fullest_within(ladder, rung.vram - next(retreats, math.inf))
    shallow = {**top.change, **changes}
    if any(trial.deep for trial in ledger.trials) or not ledger.works(shallow):
        return winner
    return Winner(shallow, None)

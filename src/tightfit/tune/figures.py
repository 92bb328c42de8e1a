"""A profile's figures. Those of a changed setting come only from trials run after its choice."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from tightfit.runtime.profiles.profile import Figures
from tightfit.tune.results import TrialResults
from tightfit.tune.search import Winner
from tightfit.tune.trial import Candidate, TrialOutcome


class BeforeAndAfter(NamedTuple):
    before: Figures | None
    after: Figures | None
    gain: float | None = None


def figures_of(results: TrialResults, start: Candidate, winner: Winner) -> BeforeAndAfter:
    own = winner.paired_run
    if not results.works(start):
        fresh = [trial.outcome for trial in results.of(winner.candidate) if trial.fresh]
        return BeforeAndAfter(None, _mean(results, fresh))
    runs = filter(None, (own, *reversed(winner.paired_runs)))
    before = _mean(
        results, next((run.theirs for run in runs if run.theirs), results.typical(start))
    )
    after = before if winner.candidate == start else _mean(results, own.ours if own else [])
    if own and own.confirms and before and after:
        return BeforeAndAfter(before, after, before.turn_seconds / after.turn_seconds)
    return BeforeAndAfter(before, after)


def _mean(results: TrialResults, outcomes: Sequence[TrialOutcome]) -> Figures | None:
    if not outcomes:
        return None
    prefill = geometric_mean(outcome.prefill_tps for outcome in outcomes)
    decode = geometric_mean(outcome.decode_tps for outcome in outcomes)
    return Figures(
        prefill, decode, results.mix.seconds(TrialOutcome(prefill, decode)), len(outcomes)
    )

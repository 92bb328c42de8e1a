"""The paired run that confirms a gain. The trials that chose a winner lean its way: none counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low, variance

from tightfit.plan.turn import Mix
from tightfit.tune.results import BEYOND_ANY_DRIFT, LEAST_GAIN, STALL, TrialResults
from tightfit.tune.trial import Candidate, TrialOutcome

FEWEST_PAIRS, MOST_PAIRS = 2, 6
# Student's t at 2.5% on one side, by its degrees of freedom.
_T = dict(enumerate((12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228), 1))
_SLACK = 0.5  # in trials: the estimate of the time left has moved since these were set aside

_Pair = tuple[TrialOutcome, TrialOutcome]  # the holder's, and the challenger's


@dataclass
class PairedRun:
    holder: Candidate
    challenger: Candidate
    theirs: Sequence[TrialOutcome] = ()
    ours: Sequence[TrialOutcome] = ()
    confirms: bool = False


def run_pairs(results: TrialResults, holder: Candidate, challenger: Candidate) -> PairedRun:
    """Runs both in turn until the gain is certain, a loss shows, or the time or the pairs end."""
    run, noise, pairs = PairedRun(holder, challenger), results.noise, []
    for _ in range(MOST_PAIRS):
        if not results.affords(2 * max(FEWEST_PAIRS - len(run.ours), 1) - _SLACK):
            break
        # The challenger goes first, so that a cold machine counts against the gain.
        if not (ours := results.run(challenger, fresh=True)) or ours.fault:
            break
        if not (theirs := results.run(holder, fresh=True)) or theirs.fault:
            break
        pairs.append((theirs.outcome, ours.outcome))
        run.theirs, run.ours = zip(*_without_stalls(results.mix, pairs), strict=True)
        if len(run.ours) >= FEWEST_PAIRS:
            gain, doubt = _gain_and_doubt(results.mix, run, noise)
            run.confirms = gain > max(doubt, LEAST_GAIN)
            if run.confirms or gain < 0:
                break
            if gain > BEYOND_ANY_DRIFT:  # too much to give up for the sake of a retreat at depth
                results.reserve = min(results.reserve, 1)
    return run


def _without_stalls(mix: Mix, pairs: Sequence[_Pair]) -> list[_Pair]:
    """Leaves out pairs in which the holder stalled. A challenger's stall may be its own doing."""
    ratios = [mix.seconds(theirs) / mix.seconds(ours) for theirs, ours in pairs]
    limit = STALL * median_low(ratios)
    return [pair for pair, ratio in zip(pairs, ratios, strict=True) if ratio <= limit]


def _gain_and_doubt(mix: Mix, run: PairedRun, noise: float) -> tuple[float, float]:
    """Returns the mean gain, as a logarithm, and the gain that chance could explain."""
    theirs, ours = ([math.log(mix.seconds(one)) for one in side] for side in (run.theirs, run.ours))
    gains, pairs = [their - our for their, our in zip(theirs, ours, strict=True)], len(ours)
    # Differences within pairs are blind to a drift. Without one, both sides' spread tells more.
    by_pairs = _T[pairs - 1] * math.sqrt(variance(gains))
    by_sides = _T[2 * pairs - 2] * math.sqrt(variance(theirs) + variance(ours))
    # A few trials can agree by chance, so the noise seen earlier is a floor.
    return fmean(gains), max(min(by_pairs, by_sides), 2 * math.sqrt(2) * noise) / math.sqrt(pairs)

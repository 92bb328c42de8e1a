"""The trials so far: how noisy they are, and whether one candidate really beats another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

from tightfit.plan.turn import Mix
from tightfit.tune.trial import Candidate, TrialFunction, TrialOutcome, has_collapsed

_NOISE_UNTIL_MEASURED, _LEAST_NOISE = 0.03, 0.003
_WEIGHT_OF_SPREADS = 2  # in repeated trials
LEAST_GAIN = 0.01
BEYOND_ANY_DRIFT = 0.2
_COLD, STALL = 1.1, 1.4  # times as long as the fastest trial of the same settings
_MOST_ROUNDS = 3
_PLENTY = 10  # trials to spare, with which a near miss gets a second look


@dataclass
class Trial:
    stage: str
    candidate: Candidate
    deep: bool
    outcome: TrialOutcome
    fault: str | None  # why it must not be used; later trials can show that
    fresh: bool = False  # it was run after the choice, and had no part in it


class TrialResults:
    def __init__(
        self,
        mix: Mix,
        trial: TrialFunction,
        trials_left: Callable[[], float],
        fresh_trial: TrialFunction | None = None,
    ) -> None:
        """`fresh_trial` is needed where `trial` may answer from an earlier run."""
        self.mix, self.trials = mix, list[Trial]()
        self.stage, self.reserve = "", 0.0
        self.ran_short = False  # a change was left untried for lack of time
        self._trial, self._fresh_trial, self._trials_left = trial, fresh_trial or trial, trials_left

    def affords(self, trials: float) -> bool:
        return self._trials_left() - self.reserve >= trials

    def run(self, candidate: Candidate, deep: bool = False, fresh: bool = False) -> Trial | None:
        if (outcome := (self._fresh_trial if fresh else self._trial)(candidate, deep)) is None:
            return None
        collapse = "prompt speed collapsed at depth" if has_collapsed(outcome.curve) else None
        fault = outcome.failure or collapse
        self.trials.append(Trial(self.stage, candidate, deep, outcome, fault, fresh))
        return self.trials[-1]

    def of(self, candidate: Candidate) -> list[Trial]:
        return [each for each in self.trials if each.candidate == candidate and not each.deep]

    def works(self, candidate: Candidate) -> bool:
        trials = self.of(candidate)
        return bool(trials) and not any(trial.fault for trial in trials)

    def typical(self, candidate: Candidate) -> list[TrialOutcome]:
        """Without stalls, or a first trial that a repeat shows to have met a cold machine."""
        sound = [trial for trial in self.of(candidate) if not trial.fault]
        fastest = min((self.mix.seconds(trial.outcome) for trial in sound), default=0)
        return [
            trial.outcome
            for trial in sound
            if self.mix.seconds(trial.outcome)
            <= fastest * (_COLD if trial is self.trials[0] else STALL)
        ]

    def costs(self, candidate: Candidate) -> list[float]:
        """Logarithms of a turn's time, whose differences are relative gains."""
        return [math.log(self.mix.seconds(outcome)) for outcome in self.typical(candidate)]

    def verify(self, candidate: Candidate) -> None:
        """Before it loses on one trial: a busy moment can slow a trial, but none speeds one up."""
        if len(self.of(candidate)) == 1 and self.affords(1):
            self.run(candidate)

    @property
    def noise(self) -> float:
        """One trial's relative error: from repeated trials, steadied by the spread within each."""
        sound = [trial for trial in self.trials if not (trial.fault or trial.deep)]
        spreads = [each.outcome.spread for each in sound if each.outcome.spread is not None]
        weight = _WEIGHT_OF_SPREADS
        squares = weight * median(spreads or [_NOISE_UNTIL_MEASURED]) ** 2
        for trial in sound:
            if self.of(trial.candidate)[0] is trial:
                costs = self.costs(trial.candidate)
                squares += sum((cost - fmean(costs)) ** 2 for cost in costs)
                weight += len(costs) - 1
        return max(math.sqrt(squares / weight), _LEAST_NOISE)

    def beats(self, challenger: Candidate, holder: Candidate) -> bool:
        """A close call runs both again in turn, since a machine's speed drifts."""
        if not self.of(challenger):
            self.run(challenger)
        both_work = self.works(challenger) and self.works(holder)
        if both_work and self.costs(holder)[0] - self.costs(challenger)[0] > BEYOND_ANY_DRIFT:
            self.verify(holder)
        for rounds in range(_MOST_ROUNDS + 1):
            if not self.works(challenger):
                return False
            if not self.works(holder):
                return True
            ours, theirs = self.costs(challenger), self.costs(holder)
            if len(ours) < len(self.of(challenger)):
                break  # the stall may be the change's own doing
            if rounds and sum(ours[-rounds:]) >= sum(theirs[-rounds:]):
                break  # the gain was luck, or the holder's first trial was on a cold machine
            theirs = theirs[-1 - rounds :] if rounds else theirs
            gain = fmean(theirs) - fmean(ours)
            doubt = self.noise * math.sqrt(1 / len(ours) + 1 / len(theirs))
            is_last = rounds == _MOST_ROUNDS or not self.affords(2)
            if gain > max(2 * doubt, LEAST_GAIN if rounds or is_last else BEYOND_ANY_DRIFT):
                return True
            hopeless = -doubt if not rounds and self.affords(_PLENTY) else doubt / 2
            if is_last or gain < hopeless or not (self.run(holder) and self.run(challenger)):
                break
        return False

"""One run of `tune`: from a first launch to a profile."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from tightfit.engine.failures import EngineFailure
from tightfit.errors import EngineError, TightfitError
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.measure.connect import engine_target
from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.waiting import watched
from tightfit.plan.turn import MIXES
from tightfit.runtime import facts
from tightfit.runtime.launch import Listener, launch
from tightfit.runtime.profiles.candidates import QUALITY, Candidates, values_of
from tightfit.runtime.profiles.matching import place_of, profile_terms
from tightfit.runtime.profiles.profile import Profile
from tightfit.runtime.survey import Survey
from tightfit.tune.depth import LEFT_FREE
from tightfit.tune.figures import figures_of
from tightfit.tune.journal import Journal
from tightfit.tune.results import TrialResults
from tightfit.tune.saved_fill import SavedFill
from tightfit.tune.search import Winner, search
from tightfit.tune.space import space_of
from tightfit.tune.trial import TrialOutcome
from tightfit.tune.trial_runner import TrialRunner
from tightfit.tune.trial_size import TRIALS_AIMED_AT, TrialSize, choose_trial_size
from tightfit.units import format_duration

_SECONDS_TO_FINISH = 2
_LONGEST_TRIAL = 60
_FULL = 0.9  # through a chat template, the end cannot be hit exactly


@dataclass(frozen=True)
class Terms:
    mix: str
    seconds: float
    fill: bool = False
    resume: bool = True


class Tuning:
    def __init__(self, survey: Survey, goal: Goal, terms: Terms, listener: Listener) -> None:
        """It launches the plan's settings once, to correct the plan and to size the trials."""
        started, mix, seconds, self._terms = time.monotonic(), terms.mix, terms.seconds, terms
        self.deadline = started + seconds - _SECONDS_TO_FINISH
        try:
            running = launch(survey, goal, listener, cancelled=self._is_overdue)
        except EngineFailure as failure:
            raise self._too_short() if self._is_overdue() else failure from None
        loading = time.monotonic() - started
        share = min(seconds / TRIALS_AIMED_AT, _LONGEST_TRIAL)
        with engine_target(running) as target:
            survey, goal = running.survey, replace(goal, ceilings=running.ceilings)
            plan = survey.plan(goal)  # with the buffers that this load has shown
            plan = plan if plan.fits and family_of(plan).logs_buffers else running.plan
            self._facts = (
                facts.model_facts(survey),
                facts.engine_facts(survey),
                facts.machine_facts(survey.machine),
            )
            asked = sorted(goal.pinned.items()), goal.ram, goal.vram, goal.pager
            self.journal = Journal((self._facts, values_of(plan.settings, QUALITY), asked, mix))
            if not terms.resume:
                self.journal.clear()
                SavedFill.forget()
            if not self.journal.trial_size:
                self.journal.trial_size = TrialSize()
                with suppress(EngineError):  # the first trial will fail too, and say how
                    work = partial(choose_trial_size, WorkloadRunner(target), MIXES[mix], share)
                    self.journal.trial_size = watched(work, started + loading + seconds / 3)
        self.candidates = Candidates(survey, goal, plan)
        expected = max(loading + share, time.monotonic() - started)
        self.trial_runner = TrialRunner(
            self.candidates, self.journal, self.deadline, expected, terms.fill
        )
        self.space = space_of(self.candidates, self.trial_runner.trial_size.prompt)
        self.results = TrialResults(
            MIXES[mix],
            self.trial_runner.trial,
            self.trial_runner.trials_left,
            self.trial_runner.fresh_trial,
        )

    def run(self) -> tuple[Winner, Profile]:
        if not (winner := search(self.space, self.results, self._terms.fill)):
            raise self._failure()
        self.journal.clear()
        deep = winner.deep.outcome if winner.deep else TrialOutcome()
        filled, stretched = (0, deep.depth) if deep.stretched else (deep.depth, 0)
        if self.is_full(filled):
            SavedFill.forget()
        before, after, gain = figures_of(self.results, self.space.start.change, winner)
        return winner, Profile(
            datetime.now(UTC).isoformat(timespec="milliseconds"),
            place_of(self.candidates.survey),
            *self._facts,
            **profile_terms(self.candidates, winner.candidate),
            mix=self._terms.mix,
            noise=self.results.noise,
            before=before,
            after=after,
            gain=gain,
            filled_to=filled,
            stretched_to=stretched,
        )

    def is_full(self, depth: int) -> bool:
        context = self.candidates.start.settings.context
        return depth >= min(_FULL * context, context - LEFT_FREE)

    def _failure(self) -> TightfitError:
        faults = [trial.fault for trial in self.results.trials if trial.fault]
        if not faults or self.trial_runner.trials_left() < 1:
            return self._too_short()
        self.journal.clear()
        SavedFill.forget()
        return EngineError(
            f"No settings held, so no profile was saved. The last failure: {faults[-1]}\n"
            "Close other programs, or give a smaller --context."
        )

    def _is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    def _too_short(self) -> TightfitError:
        return TightfitError(
            f"{format_duration(self._terms.seconds)} was too short to find settings that hold. "
            "Give a longer --time; any trials so far are kept."
        )

"""The trial function on a real engine: a fresh one for each trial, within the time."""

import math
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from tightfit.engine.install.cuda import may_compile
from tightfit.errors import TightfitError
from tightfit.families import family_of
from tightfit.measure.connect import engine_target
from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.scratch import Scratch, scratch_in
from tightfit.measure.stretch import CannotStretch
from tightfit.measure.stretcher import Stretcher
from tightfit.measure.usage import Usage, vram_in_use
from tightfit.measure.waiting import Overdue, watched
from tightfit.runtime.launch import Running, launch
from tightfit.runtime.profiles.candidates import POOL_SHARE, Candidates
from tightfit.tune.depth import Fill, NotReused
from tightfit.tune.journal import Journal
from tightfit.tune.probes import Probes, worth_stretching
from tightfit.tune.saved_fill import SavedFill, state_folder
from tightfit.tune.trial import Candidate, TrialOutcome, has_collapsed
from tightfit.tune.trial_size import TrialSize, measure, warm_up

_HANG_FACTOR, _HANG_SECONDS = 4, 20
_COMPILING_SECONDS = 300


class TrialRunner:
    def __init__(
        self, candidates: Candidates, journal: Journal, deadline: float, expected: float, fill: bool
    ) -> None:
        """`expected` is a first guess at a trial's seconds."""
        self._candidates, self._journal, self._fill = candidates, journal, fill
        self.deadline, self.trial_size = deadline, journal.trial_size or TrialSize()
        self._seconds, self._shallow = [expected], dict[str, TrialOutcome]()
        self._usual: TrialOutcome | None = None
        # From before any engine ran, since Windows takes its time to free the last one's memory.
        idle = sum(gpu.vram_used for gpu in candidates.start.machine.gpus if not gpu.remote)
        self._idle_vram = None if vram_in_use() is None else idle
        self.on_start: Callable[[Candidate, int | None], None] = lambda candidate, depth: None
        self.on_notice: Callable[[str], None] = lambda message: None
        self._may_stretch = not fill
        self.is_stretching = False  # in the trial under way

    def trials_left(self) -> float:
        return (self.deadline - time.monotonic()) / median(self._seconds[-5:])

    def trial(self, candidate: Candidate, deep: bool) -> TrialOutcome | None:
        if not self._candidates.plan(candidate):
            return TrialOutcome(failure="it does not fit")
        key = self._key(candidate, deep)
        if not (outcome := self._journal.replay(key)):
            outcome = self.fresh_trial(candidate, deep)
            if outcome and (not deep or outcome.failure or has_collapsed(outcome.curve)):
                self._journal.add(key, outcome)  # a sound fill goes on from its saved state
        if outcome and not (deep or outcome.failure):
            self._shallow[key] = outcome
            self._usual = self._usual or outcome
        return outcome

    def fresh_trial(self, candidate: Candidate, deep: bool) -> TrialOutcome | None:
        """Runs a trial outside the journal, since a pair counts only if both ran together."""
        self.is_stretching = False
        self.on_start(candidate, 0 if deep else None)
        return self._run(candidate, deep)

    def _key(self, candidate: Candidate, deep: bool) -> str:
        """Without the sizes that follow the free memory, which is never the same twice."""
        pins = self._candidates.pins(candidate)
        pins |= {"expert_cache": candidate.get(POOL_SHARE), "deep": deep}
        pins |= {"fill": True} if deep and self._fill else {}  # it takes no stretched trial's word
        pins["gpu_expert_cache"] = pins.get("gpu_expert_cache", 0) >> 27
        return repr(sorted(pins.items()))

    def _run(self, candidate: Candidate, deep: bool) -> TrialOutcome | None:
        started, deadline = time.monotonic(), math.inf if deep and self._fill else self.deadline
        expected = median(self._seconds) * self._slowdown(candidate)
        patience = started + _HANG_FACTOR * expected + _HANG_SECONDS
        limit = min(patience, deadline)
        try:
            with ExitStack() as cleanup:
                scratch = cleanup.enter_context(scratch_in(state_folder())) if deep else None
                running = self._launch(candidate, scratch.folder if scratch else None, limit)
                target = cleanup.enter_context(engine_target(running))
                if deep:
                    return self._go_deep(
                        running, WorkloadRunner(target), scratch, candidate, deadline
                    )
                if any(map(may_compile, running.plan.machine.gpus)):
                    compiling = _let_compile(WorkloadRunner(target), deadline)
                    started, limit = started + compiling, min(limit + compiling, deadline)
                usage = Usage(running.engine.pid, self._idle_vram)
                outcome = watched(
                    partial(measure, WorkloadRunner(target), self.trial_size), limit, usage.look
                )
        except NotReused:
            return self._run(candidate, deep)
        except CannotStretch as error:
            self.on_notice(f"{error} Really filling the context instead, while the time lasts.")
            self._may_stretch = self.is_stretching = False
            return self._run(candidate, deep)
        except TightfitError as error:
            failed = partial(TrialOutcome, stretched=self.is_stretching)
            if isinstance(error, Overdue) or getattr(error, "code", "") == "hung":
                return None if time.monotonic() >= deadline else failed(failure="it hung")
            return failed(failure=re.split(r"\n| It said:| The end of", str(error))[0])
        self._seconds.append(time.monotonic() - started)
        return replace(outcome, vram_used=usage.peak_vram)

    def _slowdown(self, candidate: Candidate) -> float:
        """An emptier placement is slow without hanging."""
        plan, usual = self._candidates.plan(candidate), self._candidates.start.speed
        return max(usual.at_start / plan.speed.at_start, 1) if plan and plan.speed and usual else 1

    def _launch(self, candidate: Candidate, folder: Path | None, limit: float) -> Running:
        goal, survey = self._candidates.exact_goal(candidate), self._candidates.survey
        goal = replace(goal, pinned={"prompt_cache": 0, **goal.pinned})
        return launch(
            survey,
            goal,
            state_folder=folder,
            replan=False,
            cancelled=lambda: time.monotonic() > limit,
        )

    def _go_deep(
        self,
        running: Running,
        runner: WorkloadRunner,
        scratch: Scratch | None,
        candidate: Candidate,
        deadline: float,
    ) -> TrialOutcome | None:
        if self._candidates.places:  # an overflow at the very end leaves time for one retreat
            deadline -= median(self._seconds) if self.trials_left() > 2 else 0
        # A retreat has had no trial of its own. The last deep one's settings are the nearest.
        self._usual = self._shallow.get(self._key(candidate, False), self._usual)
        assert self._usual
        trial_size = self.trial_size
        if self._candidates.places:  # only a whole batch takes all of the VRAM that prompts need
            settings = running.plan.settings
            trial_size = replace(
                trial_size,
                prompt=max(trial_size.prompt, min(settings.ubatch, settings.context // 4)),
            )
        terms = runner, trial_size, self._usual, deadline, partial(self.on_start, candidate)
        if not family_of(running.plan).saves_states:
            return Fill(*terms).at_once()
        stretcher = Stretcher(running, runner, scratch)
        depths = running.plan.settings.context, stretcher.least_depth
        if self._may_stretch and worth_stretching(*depths, trial_size, self._usual, deadline):
            self.is_stretching = True
            return Probes(*terms, stretcher).to_the_end()
        return Fill(*terms).in_steps(SavedFill(running, runner.target.http))


def _let_compile(runner: WorkloadRunner, deadline: float) -> float:
    """Send a first request, in which a driver compiles kernels, and return the seconds it took."""
    started = time.monotonic()
    watched(partial(warm_up, runner), min(started + _COMPILING_SECONDS, deadline))
    return time.monotonic() - started

"""Fill the context as far as the time allows, watching the prompt speed on the way."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeVar

from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.sample import Sample
from tightfit.measure.waiting import Overdue, watched
from tightfit.measure.workload import Workload
from tightfit.tune.saved_fill import SavedFill
from tightfit.tune.trial import Point, TrialOutcome, has_collapsed
from tightfit.tune.trial_size import TrialSize, warm_up

T = TypeVar("T")
LEFT_FREE = 256  # at the end of the context, for the last answer
_SEED = 2000
_HANG_FACTOR, _HANG_SECONDS = 15, 30
STATE_SECONDS = 30  # to save or restore one
_SECONDS_BETWEEN_SAVES = 120
SLOWER_AT_DEPTH = 3


class NotReused(Exception):
    """Older builds claim to restore a state and then compute it, so begin again on a new engine."""


class OutOfTime(Exception):
    pass


@dataclass
class Fill:
    runner: WorkloadRunner
    trial_size: TrialSize
    shallow: TrialOutcome  # whose speeds say how long things take
    deadline: float
    progress: Callable[[int], None]
    _curve: list[Point] = field(default_factory=list)
    _tokens: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._end = (self.runner.target.context or 0) - LEFT_FREE
        self._source = self.runner.tokens(_SEED)
        self._answering = self.trial_size.answer / self.shallow.decode_tps

    def in_steps(self, saved: SavedFill) -> TrialOutcome | None:
        """None if there was no time for a step: a saved state proves nothing of these settings."""
        restored, decode = 0, None
        try:
            self._wait(partial(warm_up, self.runner), self._answering)
            self._curve = self._wait(
                partial(saved.restore, self.shallow.prefill_tps), STATE_SECONDS
            )
            restored = len(self._curve)
            self._take_steps(saved)
            if len(self._curve) > restored and not has_collapsed(self._curve):
                answer = partial(self._read_to, self._curve[-1].depth + 1, self.trial_size.answer)
                decode = self._wait(answer, SLOWER_AT_DEPTH * self._answering).decode_tps
        except OutOfTime:
            pass
        except Overdue:
            if restored and len(self._curve) == restored:
                saved.forget()
                raise NotReused from None
            raise
        if len(self._curve) == restored:
            return None
        last = self._curve[-1]
        return TrialOutcome(
            last.prefill_tps, decode or 0, depth=last.depth, curve=tuple(self._curve)
        )

    def at_once(self) -> TrialOutcome | None:
        """For an engine that takes only chat, and whose lengths are therefore not exact."""
        speed = self.shallow.prefill_tps / SLOWER_AT_DEPTH
        length = int(min(0.95 * self._end, (self.deadline - time.monotonic()) * speed))
        with suppress(OutOfTime):
            if length > self.trial_size.prompt:
                work = partial(self.runner.run, Workload(length, self.trial_size.answer), 0)
                sample = self._wait(work, length / speed)
                depth = sample.prompt_tokens + (sample.cached_tokens or 0)
                return TrialOutcome(sample.prefill_tps or 0, sample.decode_tps or 0, depth=depth)
        return None

    def _take_steps(self, saved: SavedFill) -> None:
        curve, step = self._curve, self.trial_size.prompt
        depth, due = curve[-1].depth if curve else 0, time.monotonic() + _SECONDS_BETWEEN_SAVES
        while depth < self._end:
            seconds = step / (curve[-1].prefill_tps if curve else self.shallow.prefill_tps)
            steps_left = (self.deadline - time.monotonic()) / (seconds + self._answering)
            if steps_left < 1:
                return
            # The last step is a whole one too, since a short prompt is slower.
            depth = depth + step if depth + 2 * step <= self._end else self._end
            speed = self._wait(partial(self._read_to, depth, 0), seconds).prefill_tps
            curve.append(Point(depth, speed or self.shallow.prefill_tps))
            self.progress(depth)
            if has_collapsed(curve):
                if has_collapsed(curve[:-1]):  # once may be another program's doing
                    return
                continue
            ends_soon = steps_left < 3 or self._end - depth < 2 * step
            if depth < self._end and (ends_soon or time.monotonic() > due):
                self._wait(partial(saved.save, [*curve], self.shallow.prefill_tps), STATE_SECONDS)
                due = time.monotonic() + _SECONDS_BETWEEN_SAVES
            if steps_left < 3:
                return

    def _read_to(self, depth: int, generate: int) -> Sample:
        self._tokens += islice(self._source, depth - len(self._tokens))
        return self.runner.target.complete(self._tokens, generate, 0, reuse=True)

    def _wait(self, work: Callable[[], T], expected_seconds: float) -> T:
        return wait_for(work, expected_seconds, self.deadline)


def wait_for(work: Callable[[], T], expected_seconds: float, deadline: float) -> T:
    """Returns the work's result. Raises Overdue for a hang, and OutOfTime at the deadline."""
    patience = time.monotonic() + _HANG_FACTOR * expected_seconds + _HANG_SECONDS
    try:
        return watched(work, min(patience, deadline))
    except Overdue:
        if patience < deadline:
            raise
        raise OutOfTime from None

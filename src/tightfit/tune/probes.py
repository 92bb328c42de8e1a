"""Check a context to its end without filling it, by timing a prompt at several stretched depths."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.stretcher import Stretcher, takes_minutes
from tightfit.tune.depth import LEFT_FREE, SLOWER_AT_DEPTH, STATE_SECONDS, OutOfTime, wait_for
from tightfit.tune.trial import Point, TrialOutcome, has_collapsed
from tightfit.tune.trial_size import TrialSize, warm_up

_SHORT_STATE, _SHORTEST_PROMPT = 64, 32
_FEWEST_PROBES = 3  # for which the prompts are shortened


def worth_stretching(
    context: int, least_depth: int, trial_size: TrialSize, shallow: TrialOutcome, deadline: float
) -> bool:
    """Says whether really filling the context would take minutes, or not fit the time."""
    end, speed = context - LEFT_FREE, shallow.prefill_tps
    fits = SLOWER_AT_DEPTH * end / speed < deadline - time.monotonic()
    has_room = end >= trial_size.prompt + max(trial_size.prompt, least_depth)
    return has_room and (takes_minutes(end, speed) or not fits)


@dataclass
class Probes:
    runner: WorkloadRunner
    trial_size: TrialSize
    shallow: TrialOutcome  # whose speeds say how long things take
    deadline: float
    progress: Callable[[int], None]
    stretcher: Stretcher
    _curve: list[Point] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._end = (self.runner.target.context or 0) - LEFT_FREE
        self._answering = self.trial_size.answer / self.shallow.decode_tps
        # All probes have one length, since a shorter prompt is slower.
        affordable = self._seconds_left * self.shallow.prefill_tps / SLOWER_AT_DEPTH
        self._length = int(
            min(self.trial_size.prompt, max(affordable / _FEWEST_PROBES, _SHORTEST_PROMPT))
        )
        self._prompt: list[int] = []

    def to_the_end(self) -> TrialOutcome | None:
        """Returns what the probes found, or None if there was no time for one."""
        decode = None
        with suppress(OutOfTime):
            wait_for(
                self._prepare, self._answering + self._expected(0) + STATE_SECONDS, self.deadline
            )
            self._climb()
            if not has_collapsed(self._curve):
                decode = self._answer()
        if not self._curve:
            return None
        last, curve = self._curve[-1], tuple(self._curve)
        return TrialOutcome(
            last.prefill_tps, decode or 0, depth=last.depth, curve=curve, stretched=True
        )

    def _prepare(self) -> None:
        warm_up(self.runner)
        self._prompt = self.runner.prompt(self._length + 1, 0)
        self.stretcher.save_short(_SHORT_STATE)
        self.stretcher.try_out()

    def _climb(self) -> None:
        """Doubles the depth each time, so that attention can at most halve the speed.

        It goes upwards since VRAM that a deep prompt took is not given back. Where the time is
        short, it leaves out the shallow probes.
        """
        depths = [self._end]
        while depths[0] // 2 >= self._length + max(self._length, self.stretcher.least_depth):
            depths.insert(0, depths[0] // 2)
        for index, depth in enumerate(depths):
            needed = sum(map(self._expected, depths[index:])) + SLOWER_AT_DEPTH * self._answering
            if depth < self._end and needed > self._seconds_left:
                continue
            self.stretcher.write(depth - self._length)
            self._curve.append(self._probe(depth))
            self.progress(depth)
            if has_collapsed(self._curve):  # once may be another program's doing
                self._curve[-1] = self._probe(depth)
                if has_collapsed(self._curve):
                    return

    def _probe(self, depth: int) -> Point:
        wait_for(self.stretcher.restore, STATE_SECONDS, self.deadline)
        # At worst a token's time is all attention. Anything faster must not count as a hang.
        last = self._curve[-1] if self._curve else Point(self._length, self.shallow.prefill_tps)
        longest = self._length / last.prefill_tps * depth / last.depth
        work = partial(self.stretcher.complete, self._prompt[:-1], 0, 0)
        speed = wait_for(work, longest, self.deadline).prefill_tps
        return Point(depth, speed or self.shallow.prefill_tps, self._length)

    def _answer(self) -> float | None:
        """Decodes at the end, which may crash too. Returns the speed, unless drafts falsify it."""
        slower = max(self.shallow.prefill_tps / self._curve[-1].prefill_tps, SLOWER_AT_DEPTH)
        work = partial(self.stretcher.complete, self._prompt, self.trial_size.answer, 0)
        sample = wait_for(work, slower * self._answering, self.deadline)
        return None if self.stretcher.drafts else sample.decode_tps

    def _expected(self, depth: int) -> float:
        """Estimates a probe's seconds, on the line through the shallow speed and the last probe."""
        shallow = self.shallow.prefill_tps
        last = self._curve[-1] if self._curve else Point(self._end, shallow / SLOWER_AT_DEPTH)
        slower = 1 + max(shallow / last.prefill_tps - 1, 0) * depth / last.depth
        return slower * self._length / shallow

    @property
    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

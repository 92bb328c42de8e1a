"""Fill the context as far as the time allows, watching the prompt speed on the way."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tightfit.measure.runner import Runner
from tightfit.measure.sample import Sample
from tightfit.measure.waiting import Overdue, watched
from tightfit.measure.workload import Workload
from tightfit.tune.pace import Pace
from tightfit.tune.saved_fill import SavedFill
from tightfit.tune.trial import Outcome, Point, has_collapsed

_SEED = 2000
LEFT_FREE = 256  # at the end of the context, for the last answer
_HANG_FACTOR, _HANG_SECONDS = 15, 30
_SECONDS_BETWEEN_SAVES = 120
_SLOWER_AT_DEPTH = 3


@dataclass
class Fill:
    runner: Runner
    pace: Pace
    shallow: Outcome  # whose speeds say how long things take
    deadline: float
    progress: Callable[[int], None]

    def run(self, saved: SavedFill | None) -> Outcome | None:
        """None if there was no time to go any deeper than a trial does."""
        target = (self.runner.target.context or 0) - LEFT_FREE
        if not self.runner.target.takes_tokens:
            return self._at_once(target)
        tokens = self.runner.tokens(max(target, 1), _SEED)
        self.runner.run(Workload(32, 4), 0)
        if saved and (curve := saved.restore()):
            restored = len(curve)
            try:
                return self._in_steps(tokens, curve, saved)
            except Overdue:
                if len(curve) > restored:
                    raise
                saved.forget()  # older builds claim to restore a state, and then compute it again
                raise NotReused from None
        return self._in_steps(tokens, [], saved)

    def _in_steps(
        self, tokens: list[int], curve: list[Point], saved: SavedFill | None
    ) -> Outcome | None:
        step, depth = self.pace.prompt, curve[-1].depth if curve else 0
        known, answering = len(curve), self.pace.answer / self.shallow.decode_tps
        due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        while depth < len(tokens):
            seconds = step / (curve[-1].prefill_tps if curve else self.shallow.prefill_tps)
            is_last = time.monotonic() + 2.5 * (seconds + answering) > self.deadline
            if time.monotonic() + seconds + answering > self.deadline:
                break
            # The last step is a whole one too, since a short prompt is slower.
            depth = depth + step if depth + 2 * step <= len(tokens) else len(tokens)
            if not (sample := self._ask(tokens[:depth], 0, seconds)):
                return self._outcome(curve, known, None)
            curve.append(Point(depth, sample.prefill_tps or 0))
            self.progress(depth)
            if has_collapsed(curve):
                if has_collapsed(curve[:-1]):  # once may be another program's doing
                    return self._outcome(curve, known, None)
                continue
            before_the_end = len(tokens) - depth < 2 * step
            if (
                saved
                and depth < len(tokens)
                and (is_last or before_the_end or time.monotonic() > due)
            ):
                watched(partial(saved.save, list(curve)), self.deadline + _HANG_SECONDS)
                due = time.monotonic() + _SECONDS_BETWEEN_SAVES
            if is_last:
                break
        if len(curve) == known:
            return None
        answer = self._ask([*tokens[:depth], tokens[0]], self.pace.answer, answering)
        return self._outcome(curve, known, answer)

    def _ask(self, prompt: list[int], generate: int, expected_seconds: float) -> Sample | None:
        """None if the time ran out before it could be called a hang."""
        patience = time.monotonic() + _HANG_FACTOR * expected_seconds + _HANG_SECONDS
        work = partial(self.runner.target.complete, prompt, generate, 0, reuse=True)
        try:
            return watched(work, min(patience, self.deadline))
        except Overdue:
            if patience < self.deadline:
                raise
            return None

    @staticmethod
    def _outcome(curve: list[Point], known: int, answer: Sample | None) -> Outcome | None:
        if len(curve) == known:  # a saved state's depth proves nothing about these settings
            return None
        decode = (answer and answer.decode_tps) or 0
        return Outcome(curve[-1].prefill_tps, decode, depth=curve[-1].depth, curve=tuple(curve))

    def _at_once(self, target: int) -> Outcome | None:
        """For an engine that takes only chat, and whose lengths are therefore not exact."""
        seconds = (self.deadline - time.monotonic()) / _SLOWER_AT_DEPTH
        length = int(min(0.95 * target, seconds * self.shallow.prefill_tps))
        if length <= self.pace.prompt:
            return None
        try:
            sample = watched(
                partial(self.runner.run, Workload(length, self.pace.answer), 0), self.deadline
            )
        except Overdue:
            return None
        depth = sample.prompt_tokens + (sample.cached_tokens or 0)
        return Outcome(sample.prefill_tps or 0, sample.decode_tps or 0, depth=depth)


class NotReused(Exception):
    """The engine is still busy with that, so the fill has to begin again on a new one."""

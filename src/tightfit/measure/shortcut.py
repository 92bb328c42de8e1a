"""Run `bench`'s workloads on a stretched context, where really filling it would take minutes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tightfit.measure.runner import Runner
from tightfit.measure.sample import Sample
from tightfit.measure.stretcher import Stretcher, takes_minutes
from tightfit.measure.usage import Usage
from tightfit.measure.waiting import watched
from tightfit.measure.workload import Workload
from tightfit.units import format_duration

SHORT_PROMPT = 512


class Shortcut:
    """There is one for each engine. It times one short prompt, and judges all depths by that."""

    def __init__(self, runner: Runner, stretcher: Stretcher, say: Callable[[str], None]) -> None:
        self._runner, self._stretcher, self._say = runner, stretcher, say
        self._speed: float | None = None
        self._is_saved = False
        self._depth = 0  # that was last announced

    def reaches(self, depth: int, usage: Usage) -> bool:
        """Stretches a state to that depth, or returns False if a real fill is quick enough."""
        with usage.without_reads():
            if self._speed and not takes_minutes(depth, self._speed):
                return False
            if not self._is_saved:
                short = watched(partial(self._stretcher.read_short, SHORT_PROMPT))
                self._speed = self._speed or short.prefill_tps
                if not (self._speed and takes_minutes(depth, self._speed)):
                    return False
                watched(self._stretcher.save_short)
                self._is_saved = True
            self._stretcher.write(depth)  # on this thread, where Ctrl-C stops it
        if self._speed and depth != self._depth:
            self._say(
                f"Really filling {depth:,} tokens would take {format_duration(depth / self._speed)} "
                "or more, so the context is stretched. --fill fills it."
            )
        self._depth = depth
        return True

    def run(self, usage: Usage, workload: Workload, repetition: int) -> Sample:
        """Runs one repetition, with the prompt and the seed that a filled context would get."""
        with usage.without_reads():
            self._stretcher.restore()
        prompt = self._runner.prompt(max(workload.n_prompt, 1), repetition)
        sample = self._stretcher.complete(prompt, max(workload.n_gen, 1), repetition)
        if self._stretcher.drafts:
            return replace(sample, decode_seconds=0, drafted_tokens=0, accepted_tokens=0)
        return sample

"""Run `bench`'s workloads on a stretched context, where really filling it would take minutes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tightfit.measure import corpus
from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.sample import Sample
from tightfit.measure.stretcher import Stretcher, takes_minutes
from tightfit.measure.usage import Usage
from tightfit.measure.waiting import watched
from tightfit.measure.workload import Workload
from tightfit.units import format_duration

_SHORT_PROMPT = 512


def may_stretch(workload: Workload) -> bool:
    """Recall needs the text itself, and --corpus names the very tokens."""
    return workload.source == corpus.NAME and workload.n_depth > 2 * _SHORT_PROMPT


class Shortcut:
    """There is one for each engine. It times one short prompt, and judges all depths by that."""

    def __init__(
        self,
        runner: WorkloadRunner,
        stretcher: Stretcher,
        say: Callable[[str], None],
        depths: set[int],
    ) -> None:
        """`depths` are those that a sweep has stretched. They stay so, for its rows to compare."""
        self._runner, self._stretcher, self._say, self._depths = runner, stretcher, say, depths
        self._speed, self._is_tried = 0.0, False

    def reaches(self, depth: int, usage: Usage) -> bool:
        """Stretches a state to that depth, or returns False if a real fill is quick enough."""
        if depth < self._stretcher.least_depth:
            return False
        with usage.without_reads():
            if not self._speed:
                short = watched(partial(self._stretcher.save_short, _SHORT_PROMPT))
                self._speed = short.prefill_tps or math.inf
            if depth not in self._depths and not takes_minutes(depth, self._speed):
                return False
            if not self._is_tried:
                watched(self._stretcher.try_out)
                self._is_tried = True
            self._stretcher.write(depth)  # on this thread, where Ctrl-C stops it
        if depth not in self._depths:
            self._depths.add(depth)
            self._say(
                f"Really filling {depth:,} tokens would take {format_duration(depth / self._speed)}"
                " or more, so the context is stretched. --fill fills it."
            )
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

"""Measure workloads, on a server or on each of a sweep's engines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path, PureWindowsPath

from tightfit.errors import BadInput, TightfitError
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.home import home
from tightfit.measure.connect import engine_target
from tightfit.measure.ids import Ids
from tightfit.measure.recall import Recalled, check_recall
from tightfit.measure.result import Result
from tightfit.measure.runner import WARM_UP_REPETITION, WorkloadRunner
from tightfit.measure.sample import Sample
from tightfit.measure.scratch import scratch_in
from tightfit.measure.shortcut import Shortcut, may_stretch
from tightfit.measure.stretch import CannotStretch
from tightfit.measure.stretcher import Stretcher
from tightfit.measure.target import Target
from tightfit.measure.usage import Usage, vram_in_use
from tightfit.measure.waiting import watched
from tightfit.measure.workload import RECALL, Workload, recall_within
from tightfit.plan.defaults import pinned_names
from tightfit.runtime import facts
from tightfit.runtime.launch import Running
from tightfit.runtime.privacy import anonymous
from tightfit.runtime.survey import Survey

_WARM_UP_PROMPT, _WARM_UP_ANSWER = 512, 16
_UNKNOWN_CONTEXT = 8192


@dataclass(frozen=True)
class Bench:
    workloads: Sequence[Workload]
    repetitions: int
    warm_up: bool = True
    ids: Ids | None = None
    say: Callable[[str], None] = lambda message: None
    fill: bool = False  # never stretch a context
    _stretched_depths: set[int] = field(default_factory=set, init=False)

    def suited_goal(self, survey: Survey, goal: Goal) -> Goal:
        """With room for the workloads unless the context was given, and no cache of prompts."""
        pins = {"prompt_cache": 0}
        needed = max(workload.context_needed for workload in self.workloads)
        if "context" not in pinned_names(goal):
            with suppress(BadInput):  # the launch raises it again
                if survey.plan(goal).settings.context < needed:
                    pins["context"] = needed
        return replace(goal, pinned={**pins, **goal.pinned})

    def on_server(self, target: Target, build: str, secrets: Sequence[str]) -> Iterator[Result]:
        runner, name = WorkloadRunner(target, self.ids), target.model
        if name.lower().endswith(".gguf"):  # llama-server goes by its file's path
            name = PureWindowsPath(name).stem
        for workload in self.workloads:
            blank = Result(**asdict(workload), model={"name": anonymous(name)})
            yield self._measure(runner, replace(blank, engine={"version": build}), None, secrets)

    def on_engine(
        self, survey: Survey, start: Callable[[Path | None], Running], varied: dict[str, str]
    ) -> Iterator[Result]:
        """Measures on the engine that `start` launches with a folder for its states.

        An engine that crashes is started again for the next workload.
        """
        conditions = Result(0, 0, 0, "", varied=varied, model=facts.model_facts(survey))
        conditions = replace(
            conditions,
            engine=facts.engine_facts(survey),
            machine=facts.machine_facts(survey.machine),
        )
        left = list(self.workloads)
        saves_states = family_of(survey.model).saves_states
        stretchable = set(filter(may_stretch, left)) if saves_states and not self.fill else set()
        while left:
            with ExitStack() as cleanup:
                scratch = (
                    cleanup.enter_context(scratch_in(home() / "scratch")) if stretchable else None
                )
                try:
                    vram_before = vram_in_use()
                    running = start(scratch.folder if scratch else None)
                    runner = WorkloadRunner(cleanup.enter_context(engine_target(running)), self.ids)
                except TightfitError as error:
                    if isinstance(error, BadInput) and not varied:
                        raise
                    self.say(str(error))
                    failed = replace(conditions, error=anonymous(str(error)))
                    yield from (replace(failed, **asdict(workload)) for workload in left)
                    return
                blank = replace(conditions, settings=facts.settings_facts(running.plan.settings))
                stretcher = Stretcher(running, runner, scratch)
                shortcut = Shortcut(runner, stretcher, self.say, self._stretched_depths)
                while left:
                    usage = Usage(running.engine.pid, vram_before)
                    row = replace(blank, **asdict(left[0]))
                    way = shortcut if left[0] in stretchable else None
                    try:
                        yield self._measure(runner, row, usage, shortcut=way)
                        left.pop(0)
                    except CannotStretch as error:
                        self.say(f"{error} Really filling {row.n_depth:,} tokens instead.")
                        stretchable = {each for each in stretchable if each.n_depth != row.n_depth}
                    if not running.engine.alive:
                        break

    def _measure(
        self,
        runner: WorkloadRunner,
        blank: Result,
        usage: Usage | None,
        secrets: Sequence[str] = (),
        shortcut: Shortcut | None = None,
    ) -> Result:
        workload, context = blank.workload, runner.target.context
        if workload.source == RECALL and not workload.n_depth:
            workload = recall_within(context or _UNKNOWN_CONTEXT)
        result, samples = replace(blank, **asdict(workload)), list[Sample]()
        wait = partial(watched, tick=usage.look if usage else lambda: None)
        self.say(f"Measuring {workload.label}{' with ' * bool(blank.varied)}{blank.variant}")
        try:
            result = replace(result, source=runner.source_of(workload))
            if context and context < workload.context_needed and workload == blank.workload:
                raise BadInput(
                    f"It needs {workload.context_needed:,} tokens of context, and there are "
                    f"{context:,}. Ask for less, or serve a larger --context."
                )
            if workload.source == RECALL:
                found: tuple[Recalled, ...]
                found, asked = zip(
                    *wait(lambda: [*check_recall(runner, workload.n_depth)]), strict=True
                )
                result, samples = replace(result, recall=found), list(asked)
            else:
                run = runner.run
                if shortcut and usage and shortcut.reaches(workload.n_depth, usage):
                    result, run = replace(result, stretched=True), partial(shortcut.run, usage)
                if self.warm_up:
                    wait(partial(run, _shortened(workload), WARM_UP_REPETITION))
                    result = replace(result, warmed_up=True)
                for repetition in range(self.repetitions):
                    samples.append(wait(partial(run, workload, repetition)))
        except CannotStretch:
            raise
        except TightfitError as error:
            self.say(str(error))
            result, samples = replace(result, error=anonymous(str(error), secrets)), []
        if usage:
            usage.look()
            peaks = {"peak_ram": usage.peak_ram or None, "peak_vram": usage.peak_vram}
            result = replace(result, bytes_read=usage.bytes_read, **peaks)  # type: ignore[arg-type]
        return result.with_samples(samples)


def _shortened(workload: Workload) -> Workload:
    """Enough to reach every buffer and kernel that the workload uses."""
    n_prompt, n_gen = min(workload.n_prompt, _WARM_UP_PROMPT), min(workload.n_gen, _WARM_UP_ANSWER)
    return replace(workload, n_prompt=n_prompt, n_gen=n_gen)

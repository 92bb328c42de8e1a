"""Measure workloads, on a server or on each of a sweep's engines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import PureWindowsPath

from tightfit.errors import BadInput, TightfitError
from tightfit.measure import facts
from tightfit.measure.ids import Ids
from tightfit.measure.privacy import anonymous
from tightfit.measure.recall import Recalled, check_recall
from tightfit.measure.result import Result
from tightfit.measure.runner import WARM_UP_REPETITION, Runner
from tightfit.measure.sample import Sample
from tightfit.measure.target import Target
from tightfit.measure.targets import engine_target
from tightfit.measure.usage import Usage, vram_in_use
from tightfit.measure.waiting import watched
from tightfit.measure.workload import RECALL, Workload, recall_within
from tightfit.plan.wishes import pinned_names
from tightfit.runtime.launch import Running
from tightfit.runtime.survey import Survey
from tightfit.settings import Goal

_WARM_UP_PROMPT, _WARM_UP_ANSWER = 512, 16
_UNKNOWN_CONTEXT = 8192


@dataclass(frozen=True)
class Bench:
    workloads: Sequence[Workload]
    repetitions: int
    warm_up: bool = True
    ids: Ids | None = None
    say: Callable[[str], None] = lambda message: None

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
        runner, name = Runner(target, self.ids), target.model
        if name.lower().endswith(".gguf"):  # llama-server goes by its file's path
            name = PureWindowsPath(name).stem
        for workload in self.workloads:
            blank = Result(**asdict(workload), model={"name": anonymous(name)})
            yield self._measure(runner, replace(blank, engine={"version": build}), None, secrets)

    def on_engine(
        self, survey: Survey, start: Callable[[], Running], varied: dict[str, str]
    ) -> Iterator[Result]:
        """An engine that crashes is started again for the next workload."""
        conditions = Result(0, 0, 0, "", varied=varied, model=facts.model_facts(survey))
        conditions = replace(
            conditions,
            engine=facts.engine_facts(survey),
            machine=facts.machine_facts(survey.machine),
        )
        left = list(self.workloads)
        while left:
            with ExitStack() as cleanup:
                try:
                    vram_before = vram_in_use()
                    running = start()
                    runner = Runner(cleanup.enter_context(engine_target(running)), self.ids)
                except TightfitError as error:
                    if isinstance(error, BadInput) and not varied:
                        raise
                    self.say(str(error))
                    failed = replace(conditions, error=anonymous(str(error)))
                    yield from (replace(failed, **asdict(workload)) for workload in left)
                    return
                blank = replace(conditions, settings=facts.settings_facts(running.plan.settings))
                while left:
                    usage = Usage(running.engine.pid, vram_before)
                    yield self._measure(runner, replace(blank, **asdict(left.pop(0))), usage)
                    if not running.engine.alive:
                        break

    def _measure(
        self, runner: Runner, blank: Result, usage: Usage | None, secrets: Sequence[str] = ()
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
                if self.warm_up:
                    wait(partial(runner.run, _shortened(workload), WARM_UP_REPETITION))
                    result = replace(result, warmed_up=True)
                for repetition in range(self.repetitions):
                    samples.append(wait(partial(runner.run, workload, repetition)))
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

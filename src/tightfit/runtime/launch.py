"""Plan and start an engine, planning again when a failed start teaches us something."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx2

from tightfit.conversations.origin import Origin
from tightfit.engine.buffers import allocated
from tightfit.engine.driver import Launch
from tightfit.engine.failures import EngineFailure
from tightfit.engine.process import STILL_SECONDS_AT_START, Engine
from tightfit.errors import DoesNotFit, EngineError
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.native.job import Job
from tightfit.native.library import chosen_level
from tightfit.native.weights import divide, preload
from tightfit.plan.budget import budget_for
from tightfit.plan.plan import PINNED, Plan
from tightfit.plan.rig import Rig
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.companions import apply_adapters, check_drafting
from tightfit.runtime.recovery import NO_ROTATION
from tightfit.runtime.shortage import lacks_memory
from tightfit.runtime.survey import Survey


@dataclass(frozen=True)
class Running:
    survey: Survey
    alias: str
    plan: Plan
    engine: Engine
    rotates_cache: bool = True
    ceilings: Mapping[str, int] = field(default_factory=dict)  # learnt from running out

    @property
    def model(self) -> Model:
        return self.survey.model

    @property
    def origin(self) -> Origin:
        return self.survey.origin(self.plan.settings, self.rotates_cache)


_CANNOT_SHIFT = {  # what the engine logs then
    "--context-shift": "(ctx_shift|cache shifting) is not supported",
    "--cache-reuse": "cache_reuse is not supported",
}


@dataclass(frozen=True)
class Listener:
    """Whoever wants to follow a launch."""

    planned: Callable[[Plan], None] = lambda plan: None
    notice: Callable[[str], None] = lambda message: None
    engine_log: Callable[[str], None] | None = None


def launch(
    survey: Survey,
    goal: Goal,
    listener: Listener | None = None,
    alias: str | None = None,
    state_folder: Path | None = None,
    *,
    replan: bool = True,
    cancelled: Callable[[], bool] | None = None,
) -> Running:
    """The caller stops the result's engine; it also dies with this process.

    Without `replan`, running out of memory is raised. `cancelled` is polled during a start.
    """
    listener, alias = listener or Listener(), alias or survey.model.name
    attempt, announced = Attempt(survey, goal, survey.plan(goal)), None
    while True:  # recover() gives up after a bounded number of tries
        plan = attempt.plan
        if plan.problem:
            raise DoesNotFit("\n".join((plan.problem, *plan.notices)))
        if plan is not announced:
            listener.planned(announced := plan)
        engine = Engine(listener.engine_log, survey.driver.api(alias, plan.settings))
        try:
            _start(engine, attempt, alias, state_folder, cancelled)
        except EngineFailure as failure:
            engine.stop()
            if not replan and lacks_memory(failure):
                raise
            recover = family_of(plan).strategy().recover
            attempt = recover(attempt, failure, list(engine.log), listener.notice)
        except BaseException:
            engine.stop()
            raise
        else:
            _report_operators_off(engine, listener)
            _report_mapping_kept(engine, listener)
            _report_shifting_off(engine, listener)
            rotates = NO_ROTATION not in attempt.environment
            return Running(attempt.survey, alias, plan, engine, rotates, attempt.goal.ceilings)


def _start(
    engine: Engine,
    attempt: Attempt,
    alias: str,
    state_folder: Path | None,
    cancelled: Callable[[], bool] | None,
) -> None:
    survey, plan = attempt.survey, attempt.plan
    model, settings, family = survey.model, plan.settings, family_of(plan)
    listen, request_log = (alias, engine.port, engine.key), engine.request_log
    files = state_folder, request_log.path if request_log else None
    command = survey.driver.command(Launch(model, plan, *listen, survey.setup.rpc, False, *files))
    environment = {**command.environment, **attempt.environment}
    if PINNED in attempt.goal.ceilings:
        environment["GGML_CUDA_NO_PINNED"] = "1"
    keeps_reading = settings.mmap or plan.budget.tables_on_disk
    if keeps_reading and family.maps_files:
        drafts = model.draft_files if settings.draft_tokens else ()
        engine.watch_files(file.path for file in (*model.shards, *drafts))
    if settings.needs_library:
        environment |= _hand_over_job(engine, model, plan).environment
    engine.start(replace(command, environment=environment), cancelled=cancelled)
    if engine.job and not engine.job.attached:
        evidence = "tightfit: the pager cannot attach: the engine did not load its library"
        raise EngineFailure("pager-unavailable", evidence, evidence)
    if engine.api.route("/props"):
        _check_context(engine, plan)
    if family.logs_buffers:
        _keep_buffers(engine, survey, plan)
    check_drafting(engine, settings)
    if settings.adapters:
        apply_adapters(engine, settings, restores=state_folder is not None)


def _hand_over_job(engine: Engine, model: Model, plan: Plan) -> Job:
    settings = plan.settings
    level = chosen_level() if settings.kernels else None
    if not settings.paged:
        engine.take_job(job := Job(level=level))
        return job
    weights = divide(model, settings, plan.machine.gpus)
    engine.take_job(job := Job(weights, settings.expert_cache, settings.pager_readers, level))
    # On Windows a file that is read through the OS's cache counts as mapped.
    preload(weights.uploaded, wanted=lambda: not (engine.stopped or job.has_unmapped))
    return job


def _report_operators_off(engine: Engine, listener: Listener) -> None:
    kernels = engine.job.kernels if engine.job else None
    if kernels and kernels.turned_off:
        names = ", ".join(kernels.turned_off).replace("_", " ")
        listener.notice(
            f"These operators gave other results than this engine's, and are turned off: {names}. "
            "The engine computes those parts itself, more slowly."
        )


def _report_shifting_off(engine: Engine, listener: Listener) -> None:
    for flag, words in _CANNOT_SHIFT.items():
        if any(re.search(words, line) for line in engine.log):
            listener.notice(
                f"{flag} does nothing here. The engine cannot shift the cache of a model that "
                "reads pictures, that has positions in several dimensions (as Qwen3.5 has), or "
                "that slides a window without --swa-full."
            )


def _report_mapping_kept(engine: Engine, listener: Listener) -> None:
    pager = engine.job.pager if engine.job else None
    if pager and pager.mapped_for:
        listener.notice(
            f"The model's file stays mapped, for {pager.mapped_for}. Windows may then serve the "
            "pager's reads of it one at a time, which is slower."
        )


def _check_context(engine: Engine, plan: Plan) -> None:
    try:
        with engine.client() as client:
            props = client.get("/props", timeout=STILL_SECONDS_AT_START).json()
    except httpx2.TransportError as error:
        raise engine.failure() from error
    granted = props["default_generation_settings"]["n_ctx"]
    if granted < plan.settings.context:
        raise EngineError(
            f"The engine cut the context from {plan.settings.context:,} tokens to {granted:,}. "
            f"Use --context {granted} or less."
        )


def _keep_buffers(engine: Engine, survey: Survey, plan: Plan) -> None:
    measured = allocated(list(engine.log), plan.machine.gpus)
    if not any(sizes["compute"] for sizes in measured.values()):  # a log that we cannot read
        return
    vram = tuple(tier.capacity for tier in plan.budget.gpus)
    capabilities = survey.description.capabilities
    rig = Rig(
        shape_of(survey.model), plan.machine.gpus, plan.budget.ram.capacity, vram, capabilities
    )
    estimated = replace(plan, budget=budget_for(rig, plan.settings)).tiers
    store = survey.measurements
    store.write(store.read().with_load(plan.settings, estimated, measured))

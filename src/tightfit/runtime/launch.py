"""Probe, plan and start an engine, planning again when the start teaches us something."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tightfit.engine.embedded import EmbeddedDriver
from tightfit.engine.failures import EngineFailure
from tightfit.engine.process import Engine
from tightfit.errors import DoesNotFit, EngineError
from tightfit.machine.probe import probe
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.pager.weights import preload_dense_weights
from tightfit.plan.caches import block_values
from tightfit.plan.plan import Plan
from tightfit.plan.planner import make_plan
from tightfit.settings import Goal

_NO_ROTATION = {"LLAMA_ATTN_ROT_DISABLE": "1"}


@dataclass(frozen=True)
class Running:
    model: Model
    alias: str
    plan: Plan
    engine: Engine


@dataclass(frozen=True)
class Listener:
    """Whoever wants to follow a launch."""

    planned: Callable[[Plan], None] = lambda plan: None
    notice: Callable[[str], None] = lambda message: None
    engine_log: Callable[[str], None] | None = None


def plan_here(model: Model, goal: Goal) -> Plan:
    return make_plan(shape_of(model), probe(model.path), goal, EmbeddedDriver().capabilities())


def launch(
    model: Model, goal: Goal, listener: Listener | None = None, alias: str | None = None
) -> Running:
    """The caller stops the result's engine; it also dies with this process."""
    listener, alias = listener or Listener(), alias or model.name
    driver, shape, machine = EmbeddedDriver(), shape_of(model), probe(model.path)
    capabilities = driver.capabilities()
    environment: dict[str, str] = {}
    announced = None
    while True:  # each retry rules out its own cause, so this ends
        plan = make_plan(shape, machine, goal, capabilities)
        if plan.problem:
            raise DoesNotFit(plan.problem)
        if plan != announced:
            listener.planned(announced := plan)
        if plan.settings.paged:
            preload_dense_weights(model, plan.settings)
        engine = Engine(listener.engine_log)
        try:
            driver.start(engine, model, plan.settings, alias, environment)
        except EngineFailure as failure:
            if failure.code == "pager-unavailable":
                capabilities = replace(capabilities, no_pager=failure.evidence.split(": ", 2)[2])
            elif failure.code == "engine-aborted" and _quantised(plan) and not environment:
                listener.notice(
                    "The engine aborts on this model when it rotates a quantised KV cache. "
                    "Starting it without the rotation, which is a little less precise."
                )
                environment = _NO_ROTATION
            else:
                raise
        else:
            _check_context(engine, plan)
            return Running(model, alias, plan, engine)


def _quantised(plan: Plan) -> bool:
    return max(block_values(plan.settings.kv_k), block_values(plan.settings.kv_v)) > 1


def _check_context(engine: Engine, plan: Plan) -> None:
    with engine.client() as client:
        granted = client.get("/props").json()["default_generation_settings"]["n_ctx"]
    if granted < plan.settings.context:
        engine.stop()
        raise EngineError(
            f"The engine cut the context from {plan.settings.context:,} tokens to {granted:,}. "
            f"Use --context {granted} or less."
        )

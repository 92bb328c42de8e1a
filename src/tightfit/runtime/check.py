"""Compare a plan's estimates with the engine's own projection."""

from dataclasses import dataclass

from tightfit.engine.buffers import projected
from tightfit.engine.driver import Launch
from tightfit.engine.process import Engine
from tightfit.errors import BadInput, EngineError
from tightfit.families import family_of
from tightfit.plan.plan import RAM, Plan
from tightfit.runtime.survey import Survey
from tightfit.units import MiB

_SLACK = 64 * MiB


@dataclass(frozen=True)
class CheckRow:
    device: str
    part: str  # "weights", "caches" (KV and recurrent state) or "compute"
    planned: int
    engine: int

    @property
    def too_low(self) -> bool:
        return self.engine > self.planned + _SLACK


def check(survey: Survey, plan: Plan) -> list[CheckRow]:
    """The engine logs its projection before it loads anything, and is stopped right there."""
    model, gpus = survey.model, plan.machine.gpus
    if not (family := family_of(plan)).logs_buffers:
        raise BadInput(
            f"{family.title} checks its memory itself at every start. Leave out --check."
        )
    if not model.path.exists():
        raise BadInput("--check needs the model's file. Fetch it with `tightfit pull` first.")
    with Engine() as engine:
        launch = Launch(model, plan, model.name, engine.port, engine.key, survey.setup.rpc, True)

        def past_the_projection() -> bool:
            log = list(engine.log)
            return bool(projected(log, gpus)) or any("listening on http" in line for line in log)

        engine.start(survey.driver.command(launch), until=past_the_projection)
        sizes = projected(list(engine.log), gpus)
    if not sizes:
        raise EngineError("This engine logs no projection of its memory. Use a newer one.")
    comparisons = []
    for device, tier in plan.tiers.items():
        weights = tier.weights
        if device == RAM:  # the engine knows nothing of the pager, and counts all that is on disk
            weights += tier.expert_cache * bool(plan.budget.experts_on_disk)
            weights += plan.budget.experts_on_disk + plan.budget.tables_on_disk
        caches = tier.kv + tier.state + (0 if device == RAM else tier.expert_cache)
        planned = {"weights": weights, "caches": caches, "compute": tier.compute}
        found = sizes.get(device, dict.fromkeys(planned, 0))
        comparisons += [CheckRow(device, part, planned[part], found[part]) for part in planned]
    return comparisons

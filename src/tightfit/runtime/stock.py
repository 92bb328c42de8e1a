"""Every named model on this machine, with the plan that it would get here."""

from dataclasses import dataclass, replace
from typing import Any

from tightfit.errors import TightfitError
from tightfit.files.progress import SILENT
from tightfit.goal import Goal
from tightfit.model.local import LocalModel, Say, total_size
from tightfit.model.locate import local_models
from tightfit.model.model import Model, Role, role_of
from tightfit.model.own import OwnModel
from tightfit.model.store import store_folder
from tightfit.plan.plan import Plan
from tightfit.runtime.survey import Setup, Survey, survey


@dataclass(frozen=True)
class Stocked:
    model: LocalModel
    role: Role | None = None
    plan: Plan | None = None
    problem: str | None = None
    placement: tuple[str, ...] = ()

    @property
    def state(self) -> str:
        if self.plan:
            return "fits" if self.plan.fits else "too large"
        is_unfinished = isinstance(self.model, OwnModel) and self.model.is_unfinished
        return "unfinished" if is_unfinished else "unusable"

    def to_json(self) -> dict[str, Any]:
        model, plan = self.model, self.plan if self.state == "fits" else None
        return {
            "name": model.name,
            "source": model.tool,
            "size": model.size,
            "path": str(model.shards[0]) if model.shards else None,
            "projector": str(model.projector) if model.projector else None,
            "files": list(map(str, model.files)),
            "role": self.role,
            "state": self.state,
            "fits": self.plan.fits if self.plan else None,
            "problem": self.problem,
            "context": plan.settings.context if plan else None,
            "placement": self.placement,
            "estimated_decode_tps": {
                "at_start": plan.speed.at_start,
                "at_full_context": plan.speed.at_full_context,
            }
            if plan and plan.speed
            else None,
        }


def take_stock(say: Say) -> list[Stocked]:
    """Plan each model as `run` would without flags, on one survey for each kind of engine."""
    goal, setup = Goal().without_suggestions(), Setup()
    surveys: list[Survey] = []

    def planned(local: LocalModel) -> Stocked:
        try:
            model = local.open(SILENT)
            if not (found := next((s for s in surveys if s.suits(model, goal, setup)), None)):
                surveys.append(found := survey(model, goal, setup))
            plan = replace(found, model=model).plan(goal)
        except (TightfitError, OSError) as error:
            return Stocked(local, problem=str(error))
        return Stocked(local, role_of(model.pooling), plan, plan.problem, placement(model, plan))

    return list(map(planned, local_models(say)))


def placement(model: Model, plan: Plan) -> tuple[str, ...]:
    """Return where the weights would lie, but for the embeddings, which are in RAM in any case."""
    budget, embeddings = plan.budget, model.tensors.get("token_embd.weight")
    on_gpu = any(tier.weights for tier in budget.gpus)
    in_ram = budget.ram.weights + budget.ram.expert_cache - (embeddings.size if embeddings else 0)
    places = {"GPU": on_gpu, "RAM": in_ram > 0 or not on_gpu, "disk": budget.experts_on_disk}
    return tuple(place for place, is_used in places.items() if is_used and plan.fits)


def own_bytes(stock: list[Stocked]) -> int:
    own = [each.model for each in stock if isinstance(each.model, OwnModel)]
    return total_size(file for model in own for file in model.files)


def stock_json(stock: list[Stocked]) -> dict[str, Any]:
    models = [each.to_json() for each in stock]
    return {"folder": str(store_folder()), "bytes": own_bytes(stock), "models": models}

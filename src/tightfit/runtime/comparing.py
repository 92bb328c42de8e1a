"""Plan each quantisation that a repository offers, for one machine and one goal."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.model.companions import with_companions
from tightfit.model.drafts import main_blocks
from tightfit.model.keys import Keys
from tightfit.model.model import File, Model
from tightfit.model.precision import Quantisation
from tightfit.model.spec import HubSpec, parse_spec
from tightfit.plan.export import plan_json
from tightfit.plan.plan import Plan
from tightfit.plan.recommendation import Contender, Recommendation, recommend
from tightfit.runtime.advice import Planner


@dataclass(frozen=True)
class Shortlist:
    """A repository's quantisations with their plans, from the smallest up."""

    repository: HubSpec
    rows: tuple[tuple[Quantisation, Plan | None], ...]
    recommendation: Recommendation

    @property
    def default(self) -> Quantisation | None:
        return next((file for file, _ in self.rows if file.is_default), None)

    def to_json(self) -> dict[str, Any]:
        chosen = self.recommendation.file
        return {
            "default": self.default.spec.quant if self.default else None,
            "recommended": chosen.spec.quant if chosen else None,
            "reason": self.recommendation.reason,
            "files": [
                {
                    "quant": file.spec.quant,
                    "model": str(file.spec),
                    "size": file.size,
                    "bits_per_weight": round(file.bits, 2) or None,
                    "stored": bool(file.stored_by),
                    "stored_by": file.stored_by,
                    "error": file.error,
                    "weights": weights_by_tier(plan) if plan else None,
                    "plan": plan_json(plan) if plan else None,
                }
                for file, plan in self.rows
            ],
        }


def compare_quantisations(
    spec: str, planner: Planner, goal: Goal, projector: File | None = None
) -> Shortlist | None:
    """Return None unless `spec` is a bare repository with a choice, and some file has a plan."""
    source = parse_spec(spec)
    if not isinstance(source, HubSpec) or source.quant:
        return None

    from tightfit.model.hub.quantisations import quantisations

    files = quantisations(source)
    readable = (file.model for file in sorted(files, key=lambda file: not file.is_default))
    if not (first := next(filter(None, readable), None)):
        return None
    given = with_companions(first, goal.pinned, download=False)  # once, as -md may be on a hub

    def planned(file: Quantisation) -> tuple[Quantisation, Plan | None]:
        if not file.model:
            return file, None
        model = replace(
            file.model,
            projector=projector or file.model.projector,
            draft=(given if goal.pinned.get("draft_model") else file.model).draft,
            draft_model=given.draft_model,
            adapters=given.adapters,
        )
        try:
            model = with_companions(model, goal.pinned, download=False)
            return file, planner.plan(model, goal.without_suggestions())
        except BadInput as error:
            return replace(file, error=str(error)), None

    rows = tuple(map(planned, files))
    contenders = [Contender(file, plan) for file, plan in rows if plan]
    return Shortlist(source, rows, _recommended(contenders)) if contenders else None


def weights_by_tier(plan: Plan) -> dict[str, int]:
    budget = plan.budget
    return {
        "vram": sum(tier.weights for tier in budget.gpus),
        "ram": budget.ram.weights + budget.ram.expert_cache,
        "disk": budget.experts_on_disk + budget.tables_on_disk,
    }


def _recommended(contenders: list[Contender]) -> Recommendation:
    """Bits do not rank different models, so keep to the default file's, or to the commonest."""
    kinds = [each.file.model and _dimensions(each.file.model) for each in contenders]
    defaults = (kind for kind, each in zip(kinds, contenders, strict=True) if each.file.is_default)
    main = next(defaults, Counter(kinds).most_common(1)[0][0])
    ours = [each for kind, each in zip(kinds, contenders, strict=True) if kind == main]
    found = recommend(ours)
    if not (others := [each.name for each in contenders if each not in ours]):
        return found
    aside = f"These hold another model, and were not considered: {', '.join(others)}."
    return replace(found, reason=f"{found.reason} {aside}")


def _dimensions(model: Model) -> tuple[object, ...]:
    sizes = map(Keys(model.shards[0]).number, ("embedding_length", "expert_count"))
    return model.architecture, main_blocks(model), *sizes

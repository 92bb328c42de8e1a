"""For a file that plans badly, find out what would run better on the same machine."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tightfit.families import all_families
from tightfit.goal import Goal
from tightfit.model.drafts import main_blocks
from tightfit.model.model import Model
from tightfit.model.precision import bits_per_weight, shrunk, size_without_drafts
from tightfit.plan.plan import Plan
from tightfit.plan.search import last_true
from tightfit.runtime.survey import Setup, Survey, plan_elsewhere, survey
from tightfit.units import GiB

_STEP = 0.05  # bits a weight
_FEWEST_BITS, _FEWEST_GOOD_BITS = 2.0, 3.0
_WORTH_A_DOWNLOAD = 1.3  # times as fast


@dataclass
class Planner:
    """Plans any file for one machine: that of `machine_file`, or this one as it was first found."""

    setup: Setup
    machine_file: Path | None = None
    found: Survey | None = None

    def plan(self, model: Model, goal: Goal) -> Plan:
        if self.machine_file:
            return plan_elsewhere(model, goal, self.setup, self.machine_file)
        self.found = self.found or survey(model, goal, self.setup)
        return replace(self.found, model=model).plan(goal)


def _plans_badly(plan: Plan) -> bool:
    """Whether it does not fit, or leaves dense weights to the CPU for want of VRAM."""
    return (
        not plan.fits or plan.is_forced or any(c.code == "dense-on-cpu" for c in plan.concessions)
    )


def advice(model: Model, plan: Plan, planner: Planner, goal: Goal, sizes: bool = True) -> list[str]:
    """Return what would run better, if the plan is bad. `sizes` includes a smaller file."""
    if not _plans_badly(plan):
        return []
    # Other flags may mean nothing to another engine.
    held = {name: getattr(plan.settings, name) for name in ("slots", "kv_unified")}
    held |= {"context": plan.settings.context} if plan.fits or "context" in goal.pinned else {}
    same = Goal(held, None if plan.fits else goal.total_context, goal.ram, goal.vram)
    offers = (family.offer(model, plan.machine, same) for family in all_families())
    smaller = _smaller_file(model, plan, planner, goal) if sizes else None
    return list(filter(None, (smaller, *offers)))


def _smaller_file(model: Model, plan: Plan, planner: Planner, goal: Goal) -> str | None:
    """Say how large a file of this model may be, which the planner has then tried."""
    if (bits := bits_per_weight(model)) <= _FEWEST_BITS:
        return None
    goal = replace(goal, force=False).without_suggestions()

    @cache
    def tried(steps: int) -> tuple[Model, Plan]:
        smaller = shrunk(model, steps * _STEP / bits)
        return smaller, planner.plan(smaller, goal)

    def largest(on_the_card: bool) -> int | None:
        def is_enough(steps: int) -> bool:
            other = tried(steps)[1]
            is_whole = not (on_the_card and _plans_badly(other))
            is_shortened = any(each.code == "context" for each in other.concessions)
            return other.fits and other.budget.fits and is_whole and not is_shortened

        fewest = round(_FEWEST_BITS / _STEP)
        return last_true(is_enough, fewest, int(bits / _STEP) - 1) if is_enough(fewest) else None

    has_card = any(tier.capacity for tier in plan.budget.gpus)
    steps = largest(on_the_card=True) if has_card else None
    if not (steps or (plan.fits and not plan.is_forced)):
        steps = largest(on_the_card=False)
    if steps and steps * _STEP < _FEWEST_GOOD_BITS and plan.nearest:
        return None  # other flags would do
    if steps and _is_better(tried(steps)[1], plan):
        return _describe(*tried(steps))
    if not steps and plan.budget.fits:
        other = "" if model.has_experts else ", or a MoE model,"
        return (
            f"Even at {_FEWEST_BITS:g} bits a weight, the dense weights would not fit the card "
            f"with this context. A smaller model{other} would run faster."
        )
    return None


def _is_better(ours: Plan, theirs: Plan) -> bool:
    if theirs.is_forced or not (ours.speed and theirs.speed):
        return True
    return ours.speed.at_start >= _WORTH_A_DOWNLOAD * theirs.speed.at_start


def _describe(model: Model, plan: Plan) -> str:
    size, bits, settings = size_without_drafts(model), bits_per_weight(model), plan.settings
    gibibytes, gigabytes = (math.floor(size / unit * 100) / 100 for unit in (GiB, 10**9))
    speed = plan.speed and f", and answer at about {plan.speed.at_full_context:.0f} tokens/s"
    kept_back = settings.cpu_moe_layers or settings.cpu_ffn_layers or settings.tensor_overrides
    if _plans_badly(plan) or settings.gpu_layers <= main_blocks(model) or not plan.budget.gpus:
        place = "this machine"
    else:
        place = "the card and RAM" if kept_back else "the card"
    harm = " So few bits harm a model badly." * (bits < _FEWEST_GOOD_BITS)
    return (
        f"A file of this model of up to {gibibytes:.2f} GiB ({gigabytes:.2f} GB, about {bits:.1f} "
        f"bits a weight) would fit {place} with {settings.context:,} tokens of {settings.kv_k} "
        f"KV cache{speed or ''}.{harm} `tightfit plan ORG/REPO` compares a repository's files."
    )

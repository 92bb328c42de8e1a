"""Turn the search's candidates into plans. Quality and the user's pins stay as they are."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.knob import Affects
from tightfit.parsers import ALL_LAYERS
from tightfit.plan.plan import Plan
from tightfit.runtime.survey import Survey
from tightfit.settings import KNOBS, Settings, affecting
from tightfit.units import MiB

Candidate = Mapping[str, Any]
# A candidate holds settings, and these, which leave the exact values to the planner:
MARGIN, POOL_SHARE, GPU_CACHE = "vram_margin", "pool_share", "gpu_cache"

CPU_SHARE = "gpu_cache_cpu_share"
QUALITY = affecting(Affects.QUALITY)
# What the planner works out for the cards.
PLACEMENT = tuple(name for name in affecting(Affects.PLACEMENT) if KNOBS[name].gpu_only)


def values_of(settings: Settings, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def with_quality_of(settings: Settings, goal: Goal, more: dict[str, Any]) -> Goal:
    pinned = {**goal.pinned, **values_of(settings, QUALITY), **more}
    return replace(goal, pinned=pinned, total_context=None)


def vram_used(plan: Plan) -> int:
    return sum(tier.used for tier in plan.budget.gpus)


def vram_left(plan: Plan) -> int:
    """On the fullest card, whatever --vram says."""
    tiers = list(zip(plan.machine.gpus, plan.budget.gpus, strict=True))
    in_use = [(gpu, tier) for gpu, tier in tiers if tier.used] or tiers
    return min(gpu.vram - gpu.vram_used - tier.used for gpu, tier in in_use)


class Candidates:
    def __init__(self, survey: Survey, goal: Goal, start: Plan) -> None:
        self.survey, self.goal, self.start = survey, goal, start
        self.places = bool(start.machine.gpus) and family_of(start).uses_cpu
        # The planner would trade these against the placement, so that no trial changed one thing.
        held = (name for name in affecting(Affects.SPEED) if start.family in KNOBS[name].engines)
        self._held = values_of(start.settings, tuple(held))
        self._plans: dict[str, Plan | None] = {}

    def plan(self, candidate: Candidate) -> Plan | None:
        """None if it does not fit. Remembered, since each load corrects the planner's figures."""
        if not candidate:
            return self.start
        if (key := repr(sorted(candidate.items()))) not in self._plans:
            self._plans[key] = None
            with suppress(BadInput):
                plan = self._plan(candidate)
                self._plans[key] = plan if plan.fits_like(self.start) else None
        return self._plans[key]

    def pins(self, candidate: Candidate) -> dict[str, Any]:
        """What to add to a goal for the plan to be this candidate's."""
        plan = self.plan(candidate)
        assert plan
        pins = {name: value for name, value in candidate.items() if hasattr(Settings, name)}
        if POOL_SHARE in candidate:
            pins["expert_cache"] = plan.settings.expert_cache
        if self.places:
            pins |= values_of(plan.settings, (*PLACEMENT, CPU_SHARE))
        return self._held | pins

    def vram_left(self, candidate: Candidate) -> int:
        """The margin that gives this placement again, whether or not a load corrects its sizes."""
        exact = self.exact_goal(candidate).without_suggestions()
        plans = self.plan(candidate), self.survey.plan(exact)
        return min(vram_left(plan) for plan in plans if plan)

    def exact_goal(self, candidate: Candidate) -> Goal:
        """Whether it fits the card is for the trial to show. --vram still holds."""
        goal = with_quality_of(self.start.settings, self.goal, self.pins(candidate))
        if not self.places:
            return goal
        return replace(goal, vram_margin=-max(gpu.vram for gpu in self.start.machine.gpus))

    def _plan(self, candidate: Candidate) -> Plan:
        pins = self._held | {n: value for n, value in candidate.items() if hasattr(Settings, n)}

        def planned(**more: Any) -> Plan:
            pins.update(more)
            goal = with_quality_of(self.start.settings, self.goal, pins).without_suggestions()
            return self.survey.plan(replace(goal, vram_margin=candidate.get(MARGIN)))

        if candidate.get(GPU_CACHE):
            spare = planned(cpu_moe_layers=ALL_LAYERS).budget.gpus[0].free
            pins["gpu_expert_cache"] = max(spare // MiB, 1) * MiB
        elif GPU_CACHE in candidate:
            pins["gpu_expert_cache"] = 0
        plan = planned()
        if (share := candidate.get(POOL_SHARE)) and plan.settings.paged:
            return planned(expert_cache=int(plan.settings.expert_cache * share) // MiB * MiB)
        return plan

"""Let settings start although the estimate is against them. The estimate may be wrong."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tightfit.goal import Goal
from tightfit.knob import Cost, Group
from tightfit.machine.machine import Gpu, Machine
from tightfit.plan.choice import SHORTEST_CONTEXT, choose, most_frugal
from tightfit.plan.placement import Placer
from tightfit.plan.plan import Budget
from tightfit.plan.rig import Rig, ram_capacity, vram_capacities
from tightfit.settings import KNOBS, Settings, costing, with_groups
from tightfit.units import MiB

# Windows can move this much of the desktop's own out of the card. A P2000's owner ran at full
# speed with an estimated 524 MiB of it.
_DESKTOP = 700 * MiB
_FILLING = {*costing(Cost.FFNS), *costing(Cost.PLACEMENT)}
# Pins that can keep a plan from fitting, in the order that changing them is suggested.
COSTLY_PINS = tuple(
    dict.fromkeys(
        tuple(sorted(with_groups([name], Group.DRAFTS, Group.KV_TYPE), key=[*KNOBS].index))
        for cost in Cost
        for name in costing(cost)
    )
)


class Fit(NamedTuple):
    placer: Placer
    settings: Settings


def desktop_gives_up(machine: Machine, gpu: Gpu) -> int:
    return min(gpu.vram_used, _DESKTOP) if machine.is_on_windows else 0


def is_within_margins(budget: Budget, machine: Machine, goal: Goal) -> bool:
    """Whether it fits without the planner's margins. The user's ceilings still hold."""
    if goal.vram_margin is None:  # or else the margin was measured
        cards = (
            replace(gpu, vram_used=gpu.vram_used - desktop_gives_up(machine, gpu))
            for gpu in machine.gpus
        )
        machine, goal = replace(machine, gpus=tuple(cards)), replace(goal, vram_margin=0)
    rooms = ram_capacity(machine, goal, margin=0), *vram_capacities(machine, goal)
    tiers = budget.ram, *budget.gpus
    return all(
        tier.used <= max(room, tier.capacity) for tier, room in zip(tiers, rooms, strict=True)
    )


def fitted(placer: Placer, requested: Settings, machine: Machine, goal: Goal) -> Fit | None:
    """Choose settings that fit. Where the pins may overrun, the placer gets just enough more."""
    if chosen := choose(placer, requested):
        return _keeping_offload(placer, chosen, requested, machine, goal) or Fit(placer, chosen)
    costly = {"context", *chain(*COSTLY_PINS)} - (
        set() if requested.prompt_cache else {"prompt_cache"}
    )
    if not (placer.pinned & costly or goal.force):
        return None
    ways = list(_closest(placer, requested))
    allowed = (way for way in ways if is_within_margins(way[1], machine, goal))
    if not (way := next(allowed, ways[0] if goal.force else None)):
        return None
    chosen = choose(wider := way[0].widened(way[1]), requested)
    return Fit(wider, chosen) if chosen else None


def _keeping_offload(
    placer: Placer, chosen: Settings, requested: Settings, machine: Machine, goal: Goal
) -> Fit | None:
    """Keep the card reading prompts where pins have filled it, as llama.cpp would."""
    if placer.place(chosen).op_offload == chosen.op_offload or not placer.pinned & _FILLING:
        return None
    offloading = placer.pinning("op_offload")
    if (smaller := choose(offloading, requested)) and smaller.context == chosen.context:
        return Fit(offloading, smaller)
    for settings in (replace(chosen, ubatch=requested.ubatch), chosen):
        wider = offloading.widened(budget := offloading.budget(settings))
        if is_within_margins(budget, machine, goal) and wider.fits(settings):
            return Fit(wider, settings)
    return None


def with_capacities_of(rig: Rig, budget: Budget) -> Budget:
    """Return a wider placer's budget with the planner's own limits, so that it shows the excess."""
    gpus = (replace(tier, capacity=size) for tier, size in zip(budget.gpus, rig.vram, strict=True))
    return replace(budget, ram=replace(budget.ram, capacity=rig.ram), gpus=tuple(gpus))


def _closest(placer: Placer, requested: Settings) -> Iterator[tuple[Placer, Budget]]:
    """The first reads prompts as llama.cpp does by default, where such flags were tried."""
    frugal, offloading = most_frugal(placer, requested), placer.pinning("op_offload")
    yield offloading, offloading.budget(replace(frugal, ubatch=requested.ubatch))
    yield placer, placer.budget(frugal)
    if "context" not in placer.pinned:
        yield placer, placer.budget(replace(frugal, context=min(frugal.context, SHORTEST_CONTEXT)))

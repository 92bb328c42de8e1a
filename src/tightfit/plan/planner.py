"""From a model, a machine and a goal to a plan."""

from dataclasses import replace

from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.model.shape import Shape
from tightfit.plan.budget import budget_for
from tightfit.plan.calibration import Calibration
from tightfit.plan.choice import (
    SHORTEST_CONTEXT,
    add_caches,
    add_side_slot,
    lengthen_context,
    longest_context,
    most_frugal,
    set_out,
    take_back,
)
from tightfit.plan.concessions import list_concessions
from tightfit.plan.defaults import embedding_goal
from tightfit.plan.devices import with_device_pins
from tightfit.plan.fastest import TRADED, Stopwatch, fastest, with_gpu_expert_cache
from tightfit.plan.layout import HOST, draft_device, layer_devices
from tightfit.plan.messages import explain_shortfall, notices
from tightfit.plan.nearest import nearest
from tightfit.plan.overrun import (
    fitted,
    is_within_margins,
    with_capacities_of,
)
from tightfit.plan.placement import Placer
from tightfit.plan.plan import Capabilities, Plan
from tightfit.plan.rig import Rig, as_loaded_by, pinnable, ram_capacity, vram_capacities
from tightfit.plan.speed import Timing
from tightfit.plan.turn import MIXES, USUAL_MIX
from tightfit.settings import Settings


def make_plan(
    shape: Shape,
    machine: Machine,
    goal: Goal,
    engine: Capabilities,
    calibration: Calibration | None = None,
) -> Plan:
    shape = as_loaded_by(shape, engine)
    asked, goal = goal, with_device_pins(embedding_goal(shape, goal), machine)
    capacities = ram_capacity(machine, goal), vram_capacities(machine, goal)
    calibration = calibration or Calibration()
    rig = Rig(shape, machine.gpus, *capacities, engine, calibration, pinnable(machine, goal))
    placer, requested = set_out(rig, machine, goal)
    frugal = most_frugal(placer, requested)
    longest = longest_context(placer, frugal, max(shape.trained_context, requested.context))
    if not (fit := fitted(placer, requested, machine, goal)):
        if "context" not in placer.pinned:
            frugal = replace(frugal, context=min(frugal.context, SHORTEST_CONTEXT))
        plan = Plan(machine, placer.place(frugal), placer.budget(frugal), longest_context=longest)
        plan = replace(plan, nearest=nearest(rig, machine, goal))
        return replace(plan, problem=explain_shortfall(plan, goal))
    plan = _completed(*fit, requested, machine, goal)
    plan = replace(plan, budget=with_capacities_of(rig, plan.budget), longest_context=longest)
    if not plan.budget.fits:
        is_forced = not is_within_margins(plan.budget, machine, goal)
        plan = replace(plan, nearest=nearest(rig, machine, goal), is_forced=is_forced)
    return replace(plan, notices=tuple(notices(shape, plan, asked, engine)))


def _completed(
    placer: Placer, chosen: Settings, requested: Settings, machine: Machine, goal: Goal
) -> Plan:
    """Make the settings that fit fast, and spend the memory that is left."""
    mix = goal.mix or USUAL_MIX
    watch = Stopwatch(placer, machine, MIXES[mix])
    if not chosen.pooling:
        chosen = take_back(placer, fastest(watch, chosen, requested), requested, settled=TRADED)
    concessions = tuple(list_concessions(placer, chosen, requested))
    for_extras = placer.within(placer.budget(chosen), goal.spare) if goal.spare else placer
    if not concessions:
        chosen = lengthen_context(for_extras, chosen)
    if goal.saves_conversations and not chosen.pooling:
        chosen = add_side_slot(for_extras, chosen)
    settings = with_gpu_expert_cache(watch, chosen)
    if not settings.paged and all(concession.tier != "ram" for concession in concessions):
        settings = add_caches(for_extras, settings)
    plan = Plan(machine, settings, budget_for(placer.rig, settings), concessions)
    if settings.pooling:
        return plan
    if settings.draft_tokens:
        shape, gpus = placer.rig.shape, machine.gpus
        home = draft_device(shape, settings, gpus, layer_devices(shape, settings, len(gpus)))
        plan = replace(plan, draft_gpu=None if home == HOST else gpus[home])
    timing = Timing(placer.rig, machine, settings, plan.budget)
    plan = replace(plan, speed=timing.decode(), prefill=timing.prefill(), mix=mix)
    return replace(plan, seconds_to_fill=timing.prompt_seconds(settings.context))

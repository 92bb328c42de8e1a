"""From a `.ninfer` model, a machine and a goal to a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.ninfer.budget import TRAINED_CONTEXT, Room
from tightfit.ninfer.concessions import LADDER, candidates, list_concessions
from tightfit.ninfer.defaults import requested_settings
from tightfit.ninfer.model import PUBLISHED, WEIGHTS_ID, NinferModel
from tightfit.ninfer.platform import NATIVE_WINDOWS, best_card, card_obstacle
from tightfit.plan.choice import SHORTEST_CONTEXT
from tightfit.plan.defaults import pinned_names
from tightfit.plan.messages import explain_shortfall, overrun_warning
from tightfit.plan.plan import Plan
from tightfit.plan.rig import ram_capacity, vram_capacities
from tightfit.plan.search import last_true
from tightfit.settings import Settings

_CONTEXT_STEP = 1024


def make_plan(model: NinferModel, machine: Machine, goal: Goal) -> Plan:
    requested, pinned, card = (
        requested_settings(model, goal),
        pinned_names(goal),
        best_card(machine.gpus),
    )
    machine = replace(machine, gpus=(card,) if card else ())
    # No margin: NInfer allocates everything as it starts, and says at once if that does not fit.
    goal = replace(goal, vram_margin=goal.vram_margin or 0)
    room = Room(model.weights, sum(vram_capacities(machine, goal)), ram_capacity(machine, goal))
    notices = tuple(_notices(model, machine))

    def plan_of(settings: Settings, **fields: Any) -> Plan:
        budget = room.budget(settings)
        budget = budget if card else replace(budget, gpus=())
        return Plan(machine, settings, budget, notices=notices, family="ninfer", **fields)

    if obstacle := card_obstacle(card):
        return plan_of(requested, problem=obstacle)
    ways = candidates(requested, pinned)
    longest = _longest_context(room, ways)
    if "context" not in pinned and longest < requested.context:
        ways = [replace(way, context=max(longest, SHORTEST_CONTEXT)) for way in ways]
    if (chosen := _first_that_fits(room, ways)) is None:
        nearest = (
            *_nearest(room, model, goal, requested),
            *([{"context": longest}] * bool(longest)),
        )
        plan = plan_of(ways[-1], longest_context=longest, nearest=nearest)
        if not goal.force:
            return replace(plan, problem=explain_shortfall(plan, goal))
        plan = replace(plan, is_forced=True)
        concessions = tuple(list_concessions(room, ways[-1], requested))
        return replace(plan, concessions=concessions, notices=(*overrun_warning(plan), *notices))
    concessions = tuple(list_concessions(room, chosen, requested))
    if not concessions and "context" not in pinned:
        chosen = replace(chosen, context=_longest_context(room, [chosen]))
    return plan_of(chosen, concessions=concessions, longest_context=longest)


def _first_that_fits(room: Room, ways: Sequence[Settings]) -> Settings | None:
    return next((way for way in ways if room.budget(way).fits), None)


def _longest_context(room: Room, ways: Sequence[Settings]) -> int:
    budgets = ((room.budget(way), way) for way in ways)
    _, frugal = min(budgets, key=lambda pair: (pair[0].ram_shortfall, pair[0].gpus[0].used))

    def fits(steps: int) -> bool:
        return room.budget(replace(frugal, context=steps * _CONTEXT_STEP)).fits

    return (last_true(fits, 1, TRAINED_CONTEXT // _CONTEXT_STEP) or 0) * _CONTEXT_STEP


def _nearest(
    room: Room, model: NinferModel, goal: Goal, requested: Settings
) -> list[dict[str, Any]]:
    """For each pin that is enough to change, its new value; else for all of them together."""

    def unpinned(names: Sequence[str]) -> dict[str, Any]:
        freer = replace(goal, pinned={k: v for k, v in goal.pinned.items() if k not in names})
        ways = candidates(requested_settings(model, freer), pinned_names(freer))
        chosen = _first_that_fits(room, ways) or requested
        return {k: getattr(chosen, k) for k in names if getattr(chosen, k) != getattr(requested, k)}

    groups = [*dict.fromkeys(tuple(step.values) for step in LADDER), ("slots",)]
    groups = [names for names in groups if any(name in goal.pinned for name in names)]
    changes = list(filter(None, map(unpinned, groups)))
    return changes or list(filter(None, [unpinned(sum(groups, ()))]))


def _notices(model: NinferModel, machine: Machine) -> Iterator[str]:
    if machine.os == "windows":
        yield NATIVE_WINDOWS
    if model.weights_id != WEIGHTS_ID:
        yield (
            f"This file's weights are {model.weights_id[:64]!r}, not {WEIGHTS_ID!r}. Upstream's "
            f"larger file has the same name; a 16 GB card needs {PUBLISHED}."
        )

"""The changes to the user's pins with which a plan would fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.plan.choice import choose, longest_context, most_frugal, set_out
from tightfit.plan.overrun import COSTLY_PINS, fitted
from tightfit.plan.rig import Rig
from tightfit.settings import Settings

Change = dict[str, Any]


def nearest(rig: Rig, machine: Machine, goal: Goal) -> tuple[Change, ...]:
    """Return each change that is enough on its own, and leaves the margins free."""
    if not goal.suggests:
        return ()

    def works(change: Change) -> bool:
        total = None if "context" in change else goal.total_context
        changed = replace(goal, pinned={**goal.pinned, **change}, total_context=total, force=False)
        try:
            fit = fitted(*set_out(rig, machine, changed), machine, changed)
        except BadInput:
            return False
        return fit is not None and fit.placer.rig == rig

    # Those that keep the card reading prompts, if there are any.
    ways = (tuple(filter(works, _changes(rig, machine, goal, each))) for each in (True, False))
    return next(filter(None, ways), ())


def _changes(rig: Rig, machine: Machine, goal: Goal, offloads: bool) -> Iterator[Change]:
    """For each pin, yield the value that the planner would give it."""
    placer, requested = set_out(rig, machine, goal)

    def unpinned(names: tuple[str, ...]) -> Change:
        return _unpinned(rig, machine, goal, requested, names, offloads)

    groups = [names for names in COSTLY_PINS if any(name in goal.pinned for name in names)]
    changes = list(filter(None, map(unpinned, groups)))
    yield from changes
    placer = placer.pinning("op_offload") if offloads else placer
    if longest := longest_context(placer, most_frugal(placer, requested), requested.context):
        yield {"context": longest}
    elif not changes and len(groups) > 1 and (change := unpinned(sum(groups, ()))):
        yield change


def _unpinned(
    rig: Rig,
    machine: Machine,
    goal: Goal,
    requested: Settings,
    names: tuple[str, ...],
    offloads: bool,
) -> Change:
    rest = {name: value for name, value in goal.pinned.items() if name not in names}
    try:
        placer, freer = set_out(rig, machine, replace(goal, pinned=rest))
    except BadInput:  # the remaining pins depended on it
        return {}
    placer = placer.pinning("op_offload") if offloads else placer
    if (chosen := choose(placer, freer)) is None:
        return {}
    placed = placer.place(chosen)
    return {
        name: getattr(placed, name)
        for name in names
        if getattr(placed, name) != getattr(requested, name)
    }

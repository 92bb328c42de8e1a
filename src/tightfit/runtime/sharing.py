"""How several models share one budget of RAM and VRAM.

A model's plan does not depend on which others are loaded, so its context and its speed are the same
at every load. Which models are loaded together is then only a matter of sums.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tightfit.errors import DoesNotFit
from tightfit.goal import Goal, Memory
from tightfit.plan.plan import Plan
from tightfit.plan.rig import capacity_of
from tightfit.runtime.loader import Loader
from tightfit.runtime.survey import Survey
from tightfit.units import MiB, format_size

VRAM_RETURN_SECONDS = 15.0  # a driver frees a process's memory some time after its end
_VRAM_SLACK = 128 * MiB
_POLL_SECONDS = 0.25
NOTHING = Memory(0, 0)
T = TypeVar("T")


def size_of(plan: Plan) -> Memory:
    cards = zip(plan.machine.gpus, plan.budget.gpus, strict=True)
    return Memory(plan.budget.ram.used, sum(tier.used for gpu, tier in cards if not gpu.remote))


def to_evict(need: Memory, free: Memory, loaded: Mapping[T, Memory]) -> list[T]:
    """Choose from the front of `loaded` until there is room, or choose all that help."""

    def shortfall(gone: Sequence[T]) -> Memory:
        return need - sum((loaded[each] for each in gone), free)

    chosen: list[T] = []
    for each in loaded:
        chosen += [each] if shortfall([*chosen, each]) != shortfall(chosen) else []
    for each in reversed(chosen):  # a large one may have made an earlier, small one needless
        if shortfall(rest := [other for other in chosen if other != each]) == shortfall(chosen):
            chosen = rest
    return chosen


def spare_for(need: Memory, others: Sequence[Memory], room: Memory) -> Memory:
    """Return a model's part of what is left by all those that could be loaded beside it.

    Any set of models whose needs fit together then fits with their spare parts too.
    """
    partners = [other for other in others if (need + other).fits(room)]
    left, parts = room - sum(partners, need), 1 + len(partners)
    return Memory(left.ram // parts, left.vram // parts)


class SharedMemory:
    """Its methods block. Embedding models are planned first, and their memory stays theirs."""

    def __init__(self, limits: Goal) -> None:
        self._limits, self.total = limits, NOTHING
        self.loaders: list[Loader] = []
        self._emptiest: dict[Loader, Survey] = {}  # the machine with the most memory free
        self._needs: dict[Loader, Memory] = {}  # without longer contexts and caches

    def add(self, loader: Loader, shares: bool) -> None:
        """Measure the machine for a model, before any is loaded. Raises if it cannot run."""
        alike = (
            found
            for found in self._emptiest.values()
            if found.suits(loader.model, loader.goal, loader.setup)
        )
        found = next(alike, None)
        self._note(loader, found.for_model(loader.model) if found else loader.survey())
        if shares:
            self._measure_need(loader)
        self.loaders.append(loader)

    def remove(self, loader: Loader) -> None:
        self.loaders.remove(loader)
        self._needs.pop(loader, None)

    def free(self, found: Survey) -> Memory:
        return capacity_of(found.machine, self._limits)

    def room_for(self, loader: Loader) -> Memory:
        """Return the budget, less what embedding models keep."""
        kept = (
            need for other, need in [*self._needs.items()] if other is not loader and other.stays
        )
        return self.total - sum(kept, NOTHING)

    def _measure_need(self, loader: Loader) -> None:
        """Raises DoesNotFit, or BadInput where the model's settings contradict each other."""
        room = self.room_for(loader)
        plan = loader.plan(self._emptiest[loader], room, NOTHING, as_before=False)
        if plan.problem:
            self._needs.pop(loader, None)
            kept = (self.total - room).ram
            aside = f" Embedding models keep another {format_size(kept)} of RAM." if kept else ""
            raise DoesNotFit(f"{plan.problem}{aside}")
        self._needs[loader] = size_of(plan)

    def allot(self, loader: Loader) -> Memory:
        """Give a model its share for its next start, and return what that will take."""
        self._emptiest[loader] = replace(self._emptiest[loader], model=loader.refresh())
        try:
            self._measure_need(loader)
        except DoesNotFit:  # more may be free by now
            self._note(loader, loader.survey())
            self._measure_need(loader)
        room, needs = self.room_for(loader), self._needs.items()
        others = [need for other, need in needs if other is not loader and not other.stays]
        spare = NOTHING if loader.stays else spare_for(self._needs[loader], others, room)
        loader.goal = replace(loader.goal, room=room, spare=spare)
        loader.expected = loader.plan(self._emptiest[loader], room, spare)
        return size_of(loader.expected)

    def survey(self, loader: Loader, cancelled: Callable[[], bool]) -> Survey:
        """Measure the machine, once the cards have taken back what ended engines had."""
        engines = [each.last for each in self.loaders if each.last and size_of(each.last.plan).vram]
        ended = [each.engine.stopped_at for each in engines if each.engine.stopped_at]
        deadline = max(ended) + VRAM_RETURN_SECONDS if ended else 0
        held = sum(size_of(each.plan).vram for each in engines if not each.engine.stopped)
        expected = self.free(self._emptiest[loader]).vram - held - _VRAM_SLACK
        while True:
            found = loader.survey()
            if self.free(found).vram >= expected or time.monotonic() > deadline or cancelled():
                self._note(loader, found)
                return found
            time.sleep(_POLL_SECONDS)

    def first_survey(self, loader: Loader) -> Survey:
        return self._emptiest[loader]

    def _note(self, loader: Loader, found: Survey) -> None:
        free, before = self.free(found), self._emptiest.get(loader)
        self.total = Memory(max(self.total.ram, free.ram), max(self.total.vram, free.vram))
        if before and not self.free(before).fits(free):
            found = replace(before, model=found.model)
        self._emptiest[loader] = found

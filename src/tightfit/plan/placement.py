"""Put the weights in the fastest memory that the caches and buffers leave free."""

from dataclasses import dataclass, replace

from tightfit.model.shape import Shape
from tightfit.plan.budget import budget_for, smallest_expert_cache
from tightfit.plan.plan import Budget
from tightfit.settings import Settings
from tightfit.units import MiB


@dataclass(frozen=True)
class Placer:
    shape: Shape
    ram: int
    pinned: frozenset[str]
    can_page: bool

    def budget(self, settings: Settings) -> Budget:
        return budget_for(self.shape, settings, self.ram)

    def placed_budget(self, settings: Settings) -> Budget:
        return self.budget(self.place(settings))

    def fits(self, settings: Settings) -> bool:
        return not self.placed_budget(settings).shortfall

    def place(self, settings: Settings) -> Settings:
        """If nothing fits, the placement that comes closest."""
        if settings.paged or self._resident(settings):
            return settings
        if settings.repack and "repack" in self.pinned:
            return settings
        mapped = replace(settings, repack=False)
        smallest = smallest_expert_cache(self.shape, settings)
        if self._resident(mapped) or not (smallest and self.can_page):
            return mapped
        spare = self.budget(replace(mapped, expert_cache=smallest)).ram.free
        return replace(mapped, expert_cache=smallest + max(spare, 0) // MiB * MiB)

    def _resident(self, settings: Settings) -> bool:
        budget = self.budget(settings)
        return not budget.shortfall and not budget.experts_on_disk

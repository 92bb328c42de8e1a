"""Put the weights in the fastest memory that the caches and buffers leave free."""

from dataclasses import replace

from tightfit.goal import Memory
from tightfit.plan.budget import budget_for
from tightfit.plan.expert_cache import smallest_expert_cache
from tightfit.plan.layout import HOST, draft_device, layout_of
from tightfit.plan.plan import Budget
from tightfit.plan.rig import Rig
from tightfit.plan.vram import fill_gpus, with_all_dense_layers
from tightfit.settings import Settings
from tightfit.units import MiB


def computes_on_cpu(rig: Rig, settings: Settings) -> bool:
    layout = layout_of(rig.shape, settings, rig.gpus)
    sees = settings.vision and not settings.vision_on_gpu
    drafts = settings.spec_type == "draft-simple" and (
        draft_device(rig.shape, settings, rig.gpus, layout.devices) == HOST
    )
    return bool(layout.dense[HOST] or layout.experts[HOST] or sees or drafts)


class Placer:
    """Takes settings whose placement is still open, and fills it in."""

    def __init__(self, rig: Rig, pinned: frozenset[str], can_page: bool) -> None:
        self.rig, self.pinned, self._can_page = rig, pinned, can_page
        self._placed: dict[Settings, tuple[Settings, Budget]] = {}

    def within(self, used: Budget, spare: Memory) -> "Placer":
        """Return a placer that has no more memory than is `used` and `spare`."""
        each = spare.vram // (len(used.gpus) or 1)
        vram = tuple(min(tier.capacity, tier.used + each) for tier in used.gpus)
        rig = replace(self.rig, ram=min(self.rig.ram, used.ram.used + spare.ram), vram=vram)
        return Placer(rig, self.pinned, self._can_page)

    def widened(self, needed: Budget) -> "Placer":
        """Return a placer that has at least the memory that is `needed`."""
        ram, *vram = (max(tier.capacity, tier.used) for tier in (needed.ram, *needed.gpus))
        return Placer(replace(self.rig, ram=ram, vram=tuple(vram)), self.pinned, self._can_page)

    def pinning(self, name: str) -> "Placer":
        return Placer(self.rig, self.pinned | {name}, self._can_page)

    def place(self, settings: Settings) -> Settings:
        """If nothing fits, the placement that comes closest."""
        return self._remembered(settings)[0]

    def budget(self, settings: Settings) -> Budget:
        return self._remembered(settings)[1]

    def fits(self, settings: Settings) -> bool:
        return self.budget(settings).fits

    def dense_spilled(self, settings: Settings) -> int:
        """Dense bytes that are in RAM only for want of VRAM."""
        if not self.rig.gpus:
            return 0
        unspilled = with_all_dense_layers(self.rig, settings, self.pinned)
        placed, least = (
            layout_of(self.rig.shape, each, self.rig.gpus).dense[HOST]
            for each in (self.place(settings), unspilled)
        )
        return max(placed - least, 0)  # experts' biases are dense, and follow the experts

    def displaced(self, settings: Settings) -> int:
        """Bytes of weights that are not in the machine's fastest memory."""
        if not self.rig.gpus:
            return self.budget(settings).experts_on_disk
        layout = layout_of(self.rig.shape, self.place(settings), self.rig.gpus)
        return layout.dense[HOST] + layout.experts[HOST]

    def _remembered(self, settings: Settings) -> tuple[Settings, Budget]:
        if settings not in self._placed:
            placed = self._in_ram(self._on_gpus(settings))
            self._placed[settings] = placed, budget_for(self.rig, placed)
        return self._placed[settings]

    def _on_gpus(self, settings: Settings) -> Settings:
        if not self.rig.gpus:
            return settings
        placed = fill_gpus(self.rig, settings, self.pinned)
        # With nothing for them to do, the engine runs without our library.
        return placed if computes_on_cpu(self.rig, placed) else replace(placed, kernels=False)

    def _in_ram(self, settings: Settings) -> Settings:
        """Weights that are repacked or uploaded are not mapped, which would hold them twice."""
        if settings.paged:
            return replace(settings, mmap=True)
        if settings.repack and ("repack" in self.pinned or self._resident(settings)):
            return settings
        # Memory of its own can have huge pages, from which our operators read faster.
        plain = replace(settings, repack=False, mmap=not (self.rig.gpus or settings.kernels))
        smallest = smallest_expert_cache(self.rig.shape, settings)
        if not smallest or self._resident(plain):
            return plain
        if not self._can_page or settings.gpu_expert_cache:
            return replace(plain, mmap=True)
        paged = replace(plain, mmap=True, expert_cache=smallest)
        spare = budget_for(self.rig, paged).ram.free
        return replace(paged, expert_cache=smallest + max(spare, 0) // MiB * MiB)

    def _resident(self, settings: Settings) -> bool:
        budget = budget_for(self.rig, settings)
        return not budget.ram_shortfall and not budget.experts_on_disk

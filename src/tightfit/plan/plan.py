"""What the planner takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tightfit.machine.machine import Gpu, Machine
from tightfit.settings import Settings

RAM = "RAM"  # its name among the devices
PINNED = "pinned"  # among a goal's ceilings, the RAM that may be pinned for a card
# From this build on, llama.cpp reserves logits only for the tokens that need them, builds the mask
# in f16, and reserves CUDA's attention scratch up front instead of taking it during a prompt.
LEAN_BUILD = 9501


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do. The defaults describe a current llama.cpp."""

    no_pager: str | None = None  # why it cannot take the pager
    lean_buffers: bool = True  # from LEAN_BUILD on
    mtp: bool = True
    skips_unused_mtp: bool = True
    gpu_expert_cache: bool = False
    gpu_cache_cpu_share: bool = False
    rpc: bool = False
    family: str = "llama.cpp"
    no_kernels: str | None = None  # why it cannot take our operators
    tables_on_demand: bool = True  # it leaves very large embedding tables on disk
    takes_device_list: bool = True  # or else it uses one GPU, or all in its own order
    lacks: frozenset[str] = frozenset()  # knobs of its family that only a llama-server takes


@dataclass(frozen=True)
class Tier:
    """One device's memory, in bytes. The parts after `capacity` do not overlap."""

    capacity: int
    weights: int = 0
    expert_cache: int = 0
    kv: int = 0
    state: int = 0
    compute: int = 0
    draft: int = 0
    adapters: int = 0
    vision: int = 0
    repack: int = 0
    checkpoints: int = 0
    prompt_cache: int = 0
    other: int = 0

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _PARTS}

    @property
    def used(self) -> int:
        return sum(self.parts.values())

    @property
    def free(self) -> int:
        return self.capacity - self.used


_PARTS = [part.name for part in fields(Tier)[1:]]


@dataclass(frozen=True)
class Budget:
    ram: Tier
    gpus: tuple[Tier, ...] = ()
    experts_on_disk: int = 0
    measured: bool = False  # the caches and buffers are those of an earlier load
    reservation: int | None = None  # the VRAM that NInfer sets aside after its weights
    tables_on_disk: int = 0  # embeddings that the engine reads a row at a time

    @property
    def ram_shortfall(self) -> int:
        return max(-self.ram.free, 0)

    @property
    def vram_shortfall(self) -> int:
        return sum(max(-gpu.free, 0) for gpu in self.gpus)

    @property
    def fits(self) -> bool:
        return not (self.ram_shortfall or self.vram_shortfall)


@dataclass(frozen=True)
class Concession:
    """Something given up in order to fit."""

    code: str
    message: str
    tier: str  # "ram" or "vram"
    needs: int  # the bytes in that tier that would win it back
    flags: str = ""  # which ask for it; the planner might spend those bytes on something dearer


@dataclass(frozen=True)
class Speed:
    """Tokens per second, estimated from bandwidths and arithmetic."""

    at_start: float
    at_full_context: float
    assumed: tuple[str, ...]  # the bandwidths that were not known


@dataclass(frozen=True)
class Plan:
    machine: Machine
    settings: Settings
    budget: Budget
    concessions: tuple[Concession, ...] = ()
    notices: tuple[str, ...] = ()
    speed: Speed | None = None  # of decoding
    prefill: Speed | None = None
    seconds_to_fill: float | None = None  # to read the whole context
    mix: str | None = None  # the kind of turn that it was made for
    longest_context: int = 0  # with every concession, up to the trained one
    problem: str | None = None  # why it does not fit, and the way out
    nearest: tuple[Mapping[str, Any], ...] = field(default=())  # changes to pins that would fit
    family: str = "llama.cpp"
    is_forced: bool = False
    draft_gpu: Gpu | None = None  # where drafts are made, unless on the CPU

    @property
    def fits(self) -> bool:
        """Whether it may start. Its budget says whether that is within the planner's margins."""
        return self.problem is None

    def fits_like(self, other: "Plan") -> bool:
        """Whether it fits, and takes no more of the margins than `other`, which the user chose."""
        ours, theirs = self.budget, other.budget
        return self.fits and (
            ours.fits
            or (
                other.fits
                and ours.ram_shortfall <= theirs.ram_shortfall
                and ours.vram_shortfall <= theirs.vram_shortfall
            )
        )

    def for_the_engine(self) -> tuple[Settings, tuple[Gpu, ...]]:
        """Without the GPUs that hold nothing, on which the engine would still take memory."""
        shares = [*self.settings.tensor_split, *[0] * len(self.machine.gpus)]
        used = [
            (gpu, share)
            for gpu, tier, share in zip(self.machine.gpus, self.budget.gpus, shares, strict=False)
            if tier.used or (share and self.settings.gpu_layers)
        ]
        split = tuple(share for _, share in used) if len(used) > 1 else ()
        settings = replace(self.settings, tensor_split=split)
        if settings.side_slot:  # to the engine it is a slot like any other
            settings = replace(
                settings, slots=settings.engine_slots, kv_unified=True, side_slot=False
            )
        return settings, tuple(gpu for gpu, _ in used)

    @property
    def tiers(self) -> dict[str, Tier]:
        """By the engine's name for each GPU, and then RAM."""
        devices = (gpu.device for gpu in self.machine.gpus)
        return {**dict(zip(devices, self.budget.gpus, strict=True)), RAM: self.budget.ram}

"""A model, a machine and an engine taken together, and how much of each memory they may use."""

import math
from dataclasses import dataclass, field, replace

from tightfit.goal import Goal, Memory
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.shape import Shape
from tightfit.plan.calibration import Calibration
from tightfit.plan.plan import PINNED, RAM, Capabilities
from tightfit.units import GiB, MiB

# Left free for the desktop's ups and downs and the allocator's luck. Windows does not fail when
# a card is overfull: it spills into RAM, and prompts take ten times as long.
_VRAM_MARGIN = 256 * MiB
# With less than this, a second card holds little but its driver and buffers.
_LEAST_USEFUL = 512 * MiB


@dataclass(frozen=True)
class Rig:
    shape: Shape
    gpus: tuple[Gpu, ...]
    ram: int
    vram: tuple[int, ...]
    engine: Capabilities = field(default_factory=Capabilities)
    calibration: Calibration = field(default_factory=Calibration)
    pinnable: float = math.inf  # the RAM that a card can read without a copy

    @property
    def first_card(self) -> int | None:
        """The first of this machine's GPUs that may be used."""
        local = [index for index, gpu in enumerate(self.gpus) if not gpu.remote]
        return next((index for index in local if self.vram[index]), local[0] if local else None)


def capacity_of(machine: Machine, goal: Goal) -> Memory:
    cards = zip(machine.gpus, vram_capacities(machine, goal), strict=True)
    return Memory(ram_capacity(machine, goal), sum(size for gpu, size in cards if not gpu.remote))


def pinnable(machine: Machine, goal: Goal) -> float:
    """Windows lets its cards pin half of the RAM. WSL2's lower limit is not known."""
    most = machine.ram // 2 if machine.is_on_windows else math.inf
    return min(most, goal.ceilings.get(PINNED, most))


def ram_capacity(machine: Machine, goal: Goal, margin: int | None = None) -> int:
    """What is available less a margin for the rest of the system, under the user's ceiling."""
    if margin is None:
        margin = min(max(machine.ram_available // 20, 256 * MiB), GiB)
    usable = max(machine.ram_available - margin, 0)
    room = goal.room.ram if goal.room else usable
    return min(usable, room, goal.ram or usable, goal.ceilings.get(RAM, usable))


def vram_capacities(machine: Machine, goal: Goal) -> tuple[int, ...]:
    """The ceiling is for all cards together. It goes to as few as it can, the freest first."""
    margin = _VRAM_MARGIN if goal.vram_margin is None else goal.vram_margin
    sizes = [max(gpu.vram - gpu.vram_used - margin, 0) for gpu in machine.gpus]
    local = [index for index, gpu in enumerate(machine.gpus) if not gpu.remote]
    left = sum(sizes) if goal.vram is None else goal.vram
    left = min(left, goal.room.vram) if goal.room else left
    for rank, index in enumerate(sorted(local, key=lambda index: -sizes[index])):
        share = min(sizes[index], left)
        sizes[index] = share if rank == 0 or share >= _LEAST_USEFUL else 0
        left -= share
    return tuple(
        min(size, goal.ceilings.get(gpu.device, size))
        for size, gpu in zip(sizes, machine.gpus, strict=True)
    )


def as_loaded_by(shape: Shape, engine: Capabilities) -> Shape:
    if not engine.tables_on_demand:
        shape = replace(shape, inputs=shape.inputs + shape.tables, tables=())
    if shape.draft_model:
        shape = replace(shape, draft_model=as_loaded_by(shape.draft_model, engine))
    return replace(shape, drafts_always_loaded=not engine.skips_unused_mtp)

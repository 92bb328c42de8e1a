"""A model, a machine and an engine taken together, and how much of each memory they may use."""

from dataclasses import dataclass, field

from tightfit.machine.machine import Gpu, Machine
from tightfit.model.shape import Shape
from tightfit.plan.calibration import Calibration
from tightfit.plan.plan import RAM, Capabilities
from tightfit.settings import Goal
from tightfit.units import GiB, MiB

# Left free for the desktop's ups and downs and the allocator's luck. Windows does not fail when
# a card is overfull: it spills into RAM, and prompts take ten times as long.
_VRAM_MARGIN = 256 * MiB


@dataclass(frozen=True)
class Rig:
    shape: Shape
    gpus: tuple[Gpu, ...]
    ram: int
    vram: tuple[int, ...]
    engine: Capabilities = field(default_factory=Capabilities)
    calibration: Calibration = field(default_factory=Calibration)


def ram_capacity(machine: Machine, goal: Goal) -> int:
    """What is available less a margin for the rest of the system, under the user's ceiling."""
    margin = min(max(machine.ram_available // 20, 256 * MiB), GiB)
    usable = max(machine.ram_available - margin, 0)
    return min(usable, goal.ram or usable, goal.ceilings.get(RAM, usable))


def vram_capacities(machine: Machine, goal: Goal) -> tuple[int, ...]:
    """The ceiling is for this machine's cards together, and is shared out by their free memory."""
    usable = [max(gpu.vram - gpu.vram_used - _VRAM_MARGIN, 0) for gpu in machine.gpus]
    local = sum(size for size, gpu in zip(usable, machine.gpus, strict=True) if not gpu.remote)
    allowed = local if goal.vram is None else min(goal.vram, local)
    return tuple(
        min(
            size if gpu.remote else size * allowed // (local or 1),
            goal.ceilings.get(gpu.device, size),
        )
        for size, gpu in zip(usable, machine.gpus, strict=True)
    )

"""What the user asks of the planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tightfit.settings import Settings


@dataclass(frozen=True)
class Memory:
    """Bytes of RAM, and of VRAM on all of this machine's cards."""

    ram: int
    vram: int

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.ram + other.ram, self.vram + other.vram)

    def __sub__(self, other: "Memory") -> "Memory":
        """Never below zero."""
        return Memory(max(self.ram - other.ram, 0), max(self.vram - other.vram, 0))

    def fits(self, room: "Memory") -> bool:
        return self.ram <= room.ram and self.vram <= room.vram


@dataclass(frozen=True)
class Goal:
    """What the user asked for. The planner chooses everything else."""

    pinned: Mapping[str, Any] = field(default_factory=dict)  # by Settings field
    total_context: int | None = None  # llama.cpp's -c; 0 is the model's trained context
    ram: int | None = None
    vram: int | None = None
    pager: bool = True
    mix: str | None = None  # the kind of turn to make fast
    force: bool = False  # to start although the estimate says that it does not fit
    saves_conversations: bool = False  # and so gains from a side slot
    ceilings: Mapping[str, int] = field(default_factory=dict)  # by device, after it ran out
    vram_margin: int | None = None  # instead of the planner's; negative to go past its estimate
    # Beside other models: the most that it may take, and the most of that for extras, which are a
    # longer context than was asked for, more checkpoints and a prompt cache.
    room: Memory | None = None
    spare: Memory | None = None
    suggests: bool = True  # changes that would fit, each of which takes another plan

    @property
    def changed(self) -> set[str]:
        """The pins that an engine has to act on, because they differ from the defaults."""
        return {name for name, value in self.pinned.items() if value != getattr(Settings, name)}

    def without_suggestions(self) -> "Goal":
        """Return this goal for a plan whose messages nobody reads."""
        return replace(self, suggests=False)

"""What the planner takes and gives."""

from dataclasses import dataclass, fields

from tightfit.settings import Settings


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do."""

    no_pager: str | None = None  # why it cannot take the pager


@dataclass(frozen=True)
class Tier:
    """One kind of memory, in bytes. The parts after `capacity` do not overlap."""

    capacity: int
    weights: int = 0
    expert_cache: int = 0
    kv: int = 0
    state: int = 0
    compute: int = 0
    draft: int = 0
    vision: int = 0
    repack: int = 0
    checkpoints: int = 0
    prompt_cache: int = 0
    other: int = 0

    @property
    def parts(self) -> dict[str, int]:
        return {part.name: getattr(self, part.name) for part in fields(self)[1:]}

    @property
    def used(self) -> int:
        return sum(self.parts.values())

    @property
    def free(self) -> int:
        return self.capacity - self.used


@dataclass(frozen=True)
class Budget:
    ram: Tier
    experts_on_disk: int = 0

    @property
    def shortfall(self) -> int:
        return max(-self.ram.free, 0)


@dataclass(frozen=True)
class Concession:
    """Something given up in order to fit."""

    code: str
    message: str
    tier: str
    needs: int  # the bytes in that tier that would win it back


@dataclass(frozen=True)
class Plan:
    settings: Settings
    budget: Budget
    concessions: tuple[Concession, ...] = ()
    notices: tuple[str, ...] = ()
    problem: str | None = None  # why it does not fit, and the way out

    @property
    def fits(self) -> bool:
        return self.problem is None

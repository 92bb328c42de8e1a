"""All that can be true of a setting. Each field of `Settings` declares its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, Flag, IntEnum, auto
from typing import Any

EVERY_FAMILY = ("llama.cpp", "ninfer")


class Affects(Flag):
    NOTHING = 0
    KV_STATE = auto()  # a state that was saved with another value must not be restored
    BUFFERS = auto()  # the sizes of the engine's caches and compute buffers
    PLACEMENT = auto()  # where the weights lie; a profile holds only under the same pins
    QUALITY = auto()  # the planner may trade it for memory, and `tune` must not
    SPEED = auto()  # the planner trades it against the placement, and `tune` tries it alone
    TURN = auto()  # the best value depends on the kind of turn


class Group(Enum):
    """Knobs that are about one thing."""

    LAYERS = auto()  # any of these turns off llama.cpp's own fitting
    KV_TYPE = auto()
    DRAFTS = auto()
    VISION = auto()
    THREADS = auto()
    BATCH = auto()
    RAM_CACHES = auto()
    STRETCH = auto()  # of the context, past the trained one


class Cost(IntEnum):
    """What a pinned value spends memory on. When no plan fits, pins are given up in this order."""

    FFNS = auto()
    PLACEMENT = auto()
    RAM = auto()
    COMPUTE = auto()
    EXTRAS = auto()
    PICTURES = auto()
    DRAFTS = auto()
    KV_TYPE = auto()
    SLOTS = auto()


class Passed(Enum):
    """When llama-server gets the knob's own flag."""

    IF_CHANGED = auto()
    ALWAYS = auto()  # its default differs from ours, or is chosen as it starts
    IF_KNOWN = auto()  # always, unless the build lacks the flag, and so the feature
    BY_REQUEST = auto()  # the gateway adds it to each request, so only --emit writes its flag
    NEVER = auto()  # tightfit applies it, or works out other flags from it


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Param:
    """Where the embedded engine takes a value: a path into xllamacpp's CommonParams."""

    path: str
    convert: Callable[[Any], Any] = _same
    # Without its bit in `user_sampling_config`, a value in the model's metadata would win.
    bit: int | None = None


INDIRECT = Param("")  # tightfit applies it, or the driver works out parameters from it


@dataclass(frozen=True)
class Knob:
    flags: tuple[str, ...]  # llama.cpp's spellings, if it has any; none if only the planner sets it
    off_flags: tuple[str, ...]
    help: str
    parse: Callable[[str], Any] | None  # None for a switch; it returns None for "planner's choice"
    metavar: str = "N"
    aliases: tuple[str, ...] = ()  # spellings that are taken, but that no message suggests
    write: Callable[[Any], str] = str  # the inverse of `parse`
    unusable: tuple[str, ...] = ()  # values that llama.cpp takes and that are left out here
    repeats: bool = False  # its value is a tuple, and each further flag adds to it
    is_listed: bool = True  # one flag takes all of that tuple, with commas between its items
    is_file: bool = False  # its value is a path, which a script gives from its own folder
    is_private: bool = False  # it holds the user's paths or words, which shared results must not
    engines: tuple[str, ...] = ("llama.cpp",)  # the families that take it
    passed: Passed = Passed.IF_CHANGED
    embedded: Param | None = None  # None if the embedded engine cannot take it
    is_request_field: bool = False  # a request sets it for itself, under the setting's name
    gpu_only: bool = False  # it means nothing where no GPU is used
    affects: Affects = Affects.NOTHING
    group: Group | None = None
    cost: Cost | None = None

    @property
    def spellings(self) -> tuple[str, ...]:
        return (*self.flags, *self.aliases)

    def switch(self, is_on: bool) -> str:
        """Return the flag that turns it on or off."""
        return (self.flags if is_on else self.off_flags or self.flags)[-1]

    def texts(self, value: Any) -> list[str]:
        """Return what follows the flag, for each time that it has to be given."""
        parts = [value] if self.is_listed else [(item,) for item in value]
        return [self.write(part) for part in parts]


def declare(default: Any, flags: str, help: str, parse: Any = None, **facts: Any) -> Any:
    """Return a dataclass field with its Knob. In `flags`, those after a slash turn it off."""
    on, _, off = flags.partition("/")
    knob = Knob(tuple(on.split()), tuple(off.split()), help, parse, **facts)
    return field(default=default, metadata={"knob": knob})

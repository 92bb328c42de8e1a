"""What the search asks for, and what it is told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Candidate = Mapping[str, Any]  # the search combines these, and never looks inside

# Spilling into RAM makes prompts about ten times slower. A busy machine costs far less.
COLLAPSE = 2.5
_RECOVERY, _HICCUP_SECONDS = 1.5, 1


@dataclass(frozen=True)
class Point:
    depth: int
    prefill_tps: float
    prompt: int = 0  # the tokens that were timed; 0 for all since the point before


@dataclass(frozen=True)
class TrialOutcome:
    prefill_tps: float = 0
    decode_tps: float = 0
    spread: float | None = None  # among its own parts, as a share of their mean
    vram_used: int | None = None
    failure: str | None = None  # a crash or a hang
    depth: int = 0  # how far a deep trial filled the context
    curve: tuple[Point, ...] = ()  # and its prompt speed on the way
    stretched: bool = False  # it reached that depth without really filling it


# Its second argument asks for a deep trial. None means that the time ran out.
TrialFunction = Callable[[Candidate, bool], TrialOutcome | None]


@dataclass(frozen=True)
class Rung:
    """A placement, with the plan's estimates for it."""

    change: Candidate
    vram: int
    token_seconds: float


@dataclass(frozen=True)
class Axis:
    """Each path leads away from the start, and is followed for as long as it gains."""

    name: str
    paths: Sequence[Sequence[Candidate]]


@dataclass(frozen=True)
class Space:
    start: Rung
    ladder: Sequence[Rung] = ()  # from the emptiest to the fullest
    capacity: int = 0  # the VRAM that the plan counts on
    axes: Sequence[Axis] = ()
    # Whether the first can run, and a trial could tell it from the second.
    allows: Callable[[Candidate, Candidate], bool] = lambda candidate, best: True


def has_collapsed(curve: Sequence[Point]) -> bool:
    """Whether prompt speed fell by more than attention can explain, and has not come back.

    At worst a token's time is all attention, and so grows in step with the depth.
    """
    start, most_work, fallen_to = 0, 0.0, None
    for point in curve:
        start = point.depth - point.prompt if point.prompt else start
        work = point.prefill_tps * (start + point.depth)
        seconds = (point.depth - start) / point.prefill_tps
        if work * COLLAPSE < most_work and seconds > _HICCUP_SECONDS:
            fallen_to = point.prefill_tps
        elif fallen_to and point.prefill_tps > _RECOVERY * fallen_to:
            fallen_to = None
        start, most_work = point.depth, max(most_work, work)
    return fallen_to is not None

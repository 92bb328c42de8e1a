"""Tell an engine that hangs from one that is slow.

Progress is a token, a batch of a prompt, a node of our library or a finished call. Without any, an
engine that uses neither CPU nor disk is given up soon. One that does may be reading a slow batch,
compiling kernels, or spinning on a dead GPU, and only its pace can tell those apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tightfit.engine.failures import EngineFailure
from tightfit.settings import Settings
from tightfit.units import format_duration

STILL_SECONDS = 45.0
GRACE_SECONDS = 10.0  # between reporting a stall and ending the engine
_STILL_SECONDS_ON_DEVICE = 300.0  # the CPU may rest while a GPU or a worker computes a batch
_SLOWER = 10  # than its pace, before a busy engine counts as hung
# The least that a busy engine gets. A driver compiles kernels when they are first used.
_FOR_A_TOKEN, _FOR_A_BATCH, _AT_FIRST = 300.0, 600.0, 1800.0
_SHALLOW = 512  # tokens of depth whose attention costs at most as much as the rest of a token


class Patience(NamedTuple):
    """The seconds without progress that are allowed to a busy engine, and to a still one."""

    busy: float = 0
    still: float = 0


FOR_A_SLOT = Patience(_FOR_A_BATCH, STILL_SECONDS)  # a save or a restore


class _Pace(NamedTuple):
    seconds: float  # for each token
    depth: int

    def at(self, depth: int) -> float:
        """At worst, all of a token's time is attention."""
        return self.seconds * max((depth + _SHALLOW) / (self.depth + _SHALLOW), 1)


@dataclass(eq=False)
class Work:
    patience: Patience
    computes: bool  # else another of the engine's threads answers it, even while that one hangs
    age: float = 0


class Watchdog:
    def __init__(self, settings: Settings, uses_device: bool) -> None:
        self._settings = settings
        self._still_in_a_batch = _STILL_SECONDS_ON_DEVICE if uses_device else STILL_SECONDS
        self._prompt: _Pace | None = None
        self._answer: _Pace | None = None
        self._open: set[Work] = set()
        # It counts work that was cancelled too, since the engine first finishes its batch.
        self._patience = Patience()
        # These pause between requests, so that clients who give up early still add up to a hang.
        self._silent = self._still = 0.0
        self._overdue = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._open) or self.is_stalled

    @property
    def is_stalled(self) -> bool:
        return self._overdue > 0

    def for_a_prompt(self, length: int) -> Patience:
        tokens = min(length, self._settings.batch)
        if not self._prompt:
            return Patience(max(_SLOWER * tokens, _AT_FIRST), self._still_in_a_batch)
        return Patience(
            max(_SLOWER * tokens * self._prompt.at(length), _FOR_A_BATCH), self._still_in_a_batch
        )

    def for_a_token(self, depth: int) -> Patience:
        busy = max(_SLOWER * self._answer.at(depth), _FOR_A_TOKEN) if self._answer else _AT_FIRST
        return Patience(busy, STILL_SECONDS)

    def for_a_whole_answer(self, length: int) -> Patience:
        context = self._settings.context
        writing = _SLOWER * context * (self._answer.at(context) if self._answer else 1)
        return Patience(self.for_a_prompt(length).busy + writing, self._still_in_a_batch)

    @contextmanager
    def expecting(self, patience: Patience | None) -> Iterator[Work]:
        """Without `patience`, it is a call that computes nothing, such as tokenising."""
        self._open.add(work := Work(patience or FOR_A_SLOT, patience is not None))
        self._patience = _longest([self._patience, work.patience])
        try:
            yield work
        finally:
            self._open.remove(work)
        if not self._silent:
            self._still = self._overdue = 0

    def note_progress(self) -> None:
        self._silent = self._still = self._overdue = 0
        self._patience = _longest([work.patience for work in self._open])

    def note_timings(self, timings: dict[str, Any]) -> None:
        depth = timings.get("cache_n", 0) + timings["prompt_n"]
        if timings["prompt_n"] > 0:
            self._prompt = _Pace(timings["prompt_ms"] / 1000 / timings["prompt_n"], depth)
        if timings["predicted_n"] > 1:
            self._answer = _Pace(timings["predicted_ms"] / 1000 / timings["predicted_n"], depth)

    def tick(self, elapsed: float, is_busy: bool) -> EngineFailure | None:
        """Return the verdict once the engine is to be ended. A stall outlasts its requests."""
        if not self.has_work:
            return None
        for work in self._open:
            work.age += elapsed
        if any(work.computes for work in self._open):
            self._silent += elapsed
        self._still = 0 if is_busy else self._still + elapsed
        silent = max([self._silent, *(work.age for work in self._open if not work.computes)])
        is_still = self._still > self._patience.still
        self._overdue = self._overdue + elapsed if is_still or silent > self._patience.busy else 0
        if self._overdue <= GRACE_SECONDS:
            return None
        how = "and used neither the CPU nor the disk" if is_still else "far beyond its pace"
        waited = format_duration(max(silent, self._still))
        return EngineFailure(
            "hung",
            f"The engine hung: it made no progress for {waited}, {how}.\n"
            "If that happens again, check the GPU's driver and the model's disk.",
        )


def _longest(patiences: list[Patience]) -> Patience:
    return Patience(*(max(each) for each in zip(Patience(), *patiences, strict=True)))

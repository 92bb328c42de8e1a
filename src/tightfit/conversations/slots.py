"""The engine's slots: what each holds, and whose turn it is."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from tightfit.conversations.conversation import Saved, continues
from tightfit.conversations.prompt import Prompt
from tightfit.conversations.tokens import Tokens, common_prefix


@dataclass(frozen=True)
class Unsaved:
    """A request that has run. Its answer's tokens are known only once it is saved."""

    prompt: Prompt
    prompt_length: int | None  # by the engine's count; None if it ended before saying
    length: int  # with the answer; a guess in that case
    seconds: float  # of work since its conversation was last saved

    def is_continued_by(self, prompt: Tokens) -> bool:
        return continues(len(self.prompt.tokens or ()), self.common(prompt))

    def common(self, prompt: Tokens) -> int:
        return common_prefix(self.prompt.tokens, prompt) if self.prompt.tokens else 0

    def reusable(self, prompt: Tokens) -> int:
        if self.prompt.tokens and self.prompt_length and self.is_continued_by(prompt):
            return self.common(prompt) + self.prompt_length - len(self.prompt.tokens)
        return self.common(prompt)


@dataclass
class Slot:
    """What it holds is a belief, which only steers choices. The engine compares for itself."""

    id: int
    held: Saved | Unsaved | None = None
    busy: bool = False
    soon_free: bool = False  # busy only with a save
    idle_since: float = 0.0
    rest_until: float = 0.0  # no save before then, unless the state would be lost

    def is_continued_by(self, prompt: Tokens | None) -> bool:
        return bool(self.held and prompt and self.held.is_continued_by(prompt))

    def reusable(self, prompt: Tokens | None) -> int:
        return self.held.reusable(prompt) if self.held and prompt else 0


@dataclass(frozen=True, eq=False)
class Claim:
    """What a request waits for."""

    tokens: Tokens | None = None  # by which the best slot is chosen
    slot: int | None = None  # or else that one
    every: bool = False  # or else all of them
    share: float = 0  # the most that it may fill of a context that the slots share


class Slots:
    def __init__(self, count: int) -> None:
        self.all = [Slot(id) for id in range(count)]
        self._line: list[Claim] = []
        self._granted: set[Claim] = set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def take(self, claim: Claim) -> AsyncIterator[list[Slot]]:
        self._line.append(claim)
        try:
            while not (chosen := self._grant(claim)):
                await self._changed.wait()
        finally:
            self._line.remove(claim)
            self._wake()
        self._granted.add(claim)
        with self.holding(chosen):
            try:
                yield chosen
            finally:
                self._granted.remove(claim)

    @contextmanager
    def holding(self, slots: list[Slot], briefly: bool = False) -> Iterator[None]:
        """A brief hold is for a save, which does not count as a use."""
        for slot in slots:
            slot.busy, slot.soon_free = True, briefly
        try:
            yield
        finally:
            for slot in slots:
                slot.busy = False
                slot.idle_since = slot.idle_since if briefly else time.monotonic()
            self._wake()

    def best_for(self, tokens: Tokens | None, free: list[Slot]) -> list[Slot]:
        """Return the best of the free slots, or none if a better one is only being saved."""
        return [slot for slot in self._best(tokens, free) if not slot.busy]

    def _best(self, tokens: Tokens | None, free: list[Slot]) -> list[Slot]:
        """The conversation's own slot, else an empty one, else the one idle for longest."""

        def merit(slot: Slot) -> tuple[int, bool, bool, float]:
            own = slot.reusable(tokens) if slot.is_continued_by(tokens) else 0
            return own, not slot.busy, slot.held is None, -slot.idle_since

        candidates = [*free, *(slot for slot in self.all if slot.busy and slot.soon_free)]
        return [max(candidates, key=merit)] if candidates else []

    def _grant(self, claim: Claim) -> list[Slot]:
        """First come, first served. Only a claim that waits for one busy slot is passed."""
        if not (free := [slot for slot in self.all if not slot.busy]):
            return []
        for earlier in self._line[: self._line.index(claim)]:
            if earlier.every or not all(slot.busy for slot in self._wanted(earlier, free)):
                return []
        has_room = not self._granted or sum(c.share for c in (claim, *self._granted)) <= 1
        wanted = self._wanted(claim, free)
        return wanted if has_room and not any(slot.busy for slot in wanted) else []

    def _wanted(self, claim: Claim, free: list[Slot]) -> list[Slot]:
        if claim.every:
            return self.all
        return self._best(claim.tokens, free) if claim.slot is None else [self.all[claim.slot]]

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

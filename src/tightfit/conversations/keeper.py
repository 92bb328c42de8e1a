"""Get a slot ready for a prompt: save what it would push out, and bring in what it can use."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tightfit.conversations.conversation import Saved
from tightfit.conversations.costs import Speeds
from tightfit.conversations.prompt import FEWEST_TOKENS, Prompt, opening_length
from tightfit.conversations.saver import Saver
from tightfit.conversations.slots import Slot, Unsaved
from tightfit.conversations.tokens import Tokens
from tightfit.conversations.transfer import Transfer, uninterrupted
from tightfit.engine.client import EngineLost, EngineRefusal

_LEAST_GAIN = FEWEST_TOKENS // 2
_LONG_OPENING = 1024


@dataclass(frozen=True)
class Prepared:
    restored: bool = False
    promised: int = 0  # tokens that the store should have spared the engine


class Keeper:
    """For one engine. The caller holds the slot that it passes in."""

    def __init__(self, transfer: Transfer, warn: Callable[[str], None]) -> None:
        self._transfer, self._store, self._warn = transfer, transfer.store, warn
        self.saver = Saver(transfer, warn)
        self._speeds = Speeds()
        self._kept_promises = self._broken_promises = 0

    async def prepare(self, slot: Slot, prompt: Prompt) -> Prepared:
        tokens = prompt.tokens
        if slot.is_continued_by(tokens) and prompt.keep:
            await self.saver.save_if_overdue(slot, prompt)
        else:
            await self.saver.save(slot)
            slot.rest_until = 0
        if self.saver.given_up or not (prompt.keep and tokens):
            return Prepared()
        if len(tokens) - slot.reusable(tokens) < _LEAST_GAIN:
            return Prepared()
        return await self._restore_best(slot, tokens)

    async def save_opening(self, slot: Slot, prompt: Prompt) -> None:
        """A model that cannot rewind needs a state that ends where a shared system prompt does."""
        tokens, held = prompt.tokens, slot.reusable(prompt.tokens)
        if self.saver.given_up or self._transfer.rewinds or not (prompt.keep and tokens):
            return
        if len(tokens) - held < _LONG_OPENING or (held and slot.is_continued_by(tokens)):
            return
        length = await opening_length(self._transfer.engine, prompt)
        if length - held < _LONG_OPENING or len(tokens) >= self._transfer.settings.context:
            return
        await self.saver.save(slot)
        slot.held = Unsaved(Prompt("System prompt", tokens[:length]), None, length, 0)
        with suppress(EngineRefusal):
            await self._transfer.engine.prefill(tokens[:length].tolist(), slot.id)
            await self.saver.save(slot, shared=True)
            slot.rest_until = 0

    def note_answer(self, prepared: Prepared, timings: dict[str, Any]) -> None:
        """Some builds report a restore and reuse nothing, so only `cache_n` counts."""
        self._speeds.note_prompt(timings["prompt_n"], timings["prompt_ms"] / 1000)
        if prepared.promised < FEWEST_TOKENS or self.saver.given_up:
            return
        if timings["cache_n"] >= prepared.promised // 2:
            self._kept_promises += prepared.restored
            return
        self._broken_promises += 1
        if self._broken_promises > max(self._kept_promises, 1):
            self.saver.give_up("This engine does not reuse this model's saved states")

    async def _restore_best(self, slot: Slot, tokens: Tokens) -> Prepared:
        def spared(saved: Saved) -> float:
            gain = saved.reusable(tokens) - slot.reusable(tokens)
            return self._speeds.seconds_spared(gain, saved.size) if gain >= _LEAST_GAIN else 0

        on_their_way = list(self.saver.filings.values())
        found = await self._usable(tokens)
        if max(map(spared, on_their_way), default=0) > max([0, *map(spared, found)]):
            await self.saver.finish_filing()
            found = await self._usable(tokens)
        for saved in sorted(found, key=spared, reverse=True):
            if spared(saved) > 0:
                await self.saver.save(slot)
                if await uninterrupted(self._restore(slot, saved)):
                    return Prepared(True, saved.reusable(tokens))
        if slot.is_continued_by(tokens) or not self._transfer.settings.checkpoints:
            return Prepared()
        # Older builds leave the checkpoints out, without which an edited turn reuses nothing.
        lost = (each for each in found if each.lacks_checkpoints and each.is_continued_by(tokens))
        return Prepared(promised=max((each.common(tokens) for each in lost), default=0))

    async def _usable(self, tokens: Tokens) -> list[Saved]:
        try:
            found = await asyncio.to_thread(self._store.starting_like, self._transfer.model, tokens)
        except OSError as error:
            self._warn(self._store.explain(error))
            return []
        return [saved for saved in found if self._transfer.can_read(saved.conversation)]

    async def _restore(self, slot: Slot, saved: Saved) -> bool:
        conversation, started = saved.conversation, time.monotonic()
        await asyncio.to_thread(self._store.mark_used, conversation)  # before anything evicts it
        try:
            intact = await asyncio.to_thread(self._transfer.is_intact, conversation)
        except OSError as error:  # which may pass, as when a virus scanner has it open
            self._warn(self._store.explain(error))
            return False
        if not intact:
            await self._drop(saved, "is missing or damaged")
            return False
        slot.held = None
        try:
            accepted = await self._transfer.read(slot.id, conversation)
        except EngineLost as lost:
            # Else each replay would end another engine.
            if lost.failure and lost.failure.code in ("engine-aborted", "unknown"):
                await self._drop(saved, "made the engine abort")
            raise
        if accepted:
            slot.held = saved
            self._speeds.note_restore(saved.size, time.monotonic() - started)
        elif not self._transfer.settings.kv_unified:  # where the other slots may leave no room
            await self._drop(saved, "was refused by the engine")
        return accepted

    async def _drop(self, saved: Saved, fault: str) -> None:
        if await asyncio.to_thread(self._store.drop_state, saved):
            id = saved.conversation.id
            self._warn(f"The saved state of conversation {id} {fault}. Computing it again.")

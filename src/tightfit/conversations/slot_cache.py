"""Get a slot ready for a prompt: save what it would push out, and bring in what it can use."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tightfit.conversations.conversation import Saved
from tightfit.conversations.costs import TransferSpeeds
from tightfit.conversations.pace import Pace
from tightfit.conversations.prompt import FEWEST_TOKENS, Prompt, document_length, opening_length
from tightfit.conversations.reading import Stop
from tightfit.conversations.saver import SlotSaver
from tightfit.conversations.slots import Slot
from tightfit.conversations.tokens import Tokens
from tightfit.conversations.transfer import StateTransfer, uninterrupted
from tightfit.engine.client import EngineLost

_LEAST_GAIN = FEWEST_TOKENS // 2
_LONG_OPENING = 1024
_LONG_GAP = 256
_CHECKPOINTS_FOR_A_STOP = 6  # with fewer, those of the prompt's end push it out
_WINDOW_ONLY = (
    "With --swa-full, conversations are not saved: the engine would save only the last window, "
    "and answer wrongly after going back in it. Leave the flag out to have them saved."
)


@dataclass(frozen=True)
class Prepared:
    restored: bool = False
    expected_reuse: int = 0  # tokens that the store should have spared the engine
    stops: tuple[Stop, ...] = ()


class SlotCache:
    """For one engine. The caller holds the slot that it passes in."""

    def __init__(self, transfer: StateTransfer, warn: Callable[[str], None]) -> None:
        self._transfer, self._store, self._warn = transfer, transfer.store, warn
        self.saver = SlotSaver(transfer, warn)
        self._speeds = TransferSpeeds()
        self._kept_promises = self._broken_promises = 0
        if transfer.settings.swa_full and transfer.has_windows:
            self.saver.given_up = _WINDOW_ONLY
            warn(_WINDOW_ONLY)

    async def prepare(self, slot: Slot, prompt: Prompt, room: int) -> Prepared:
        """`room` is what other slots leave of the context."""
        tokens, is_own = prompt.tokens, prompt.keep and slot.belongs_to(prompt)
        if is_own:
            await self.saver.save_if_due(slot, prompt)
        else:
            await self.saver.save(slot)
            slot.pace = Pace()
        slot.stored_ids = frozenset()
        if self.saver.given_up or not (prompt.keep and tokens):
            return Prepared()
        on_their_way, found = list(self.saver.filings.values()), await self._usable(tokens)
        slot.stored_ids = frozenset(
            each.conversation.id
            for each in found
            if each.leads_to(tokens, prompt.lineage) or each.is_reworded_by(tokens, prompt.lineage)
        )
        unchanged = slot.held.common(tokens) if is_own and slot.held else 0
        is_revised, prepared = is_own and not slot.is_continued_by(tokens), Prepared()
        if len(tokens) - slot.reusable(tokens) >= _LEAST_GAIN:
            prepared = await self._restore_best(slot, tokens, room, found, on_their_way)
        if self._transfer.rewinds or len(tokens) >= self._transfer.settings.context:
            return prepared
        stops = await self._opening(slot, prompt)
        if is_revised and not prompt.has_media:
            stops += self._change(
                max([slot.reusable(tokens), *(s.position for s in stops)]), unchanged
            )
        return replace(prepared, stops=stops)

    async def earlier_with_tools(self, prompt: Prompt) -> Saved | None:
        await self.saver.finish_filing()
        with suppress(OSError):  # which the search for a state reports
            find = self._store.earlier_with_tools
            return await asyncio.to_thread(find, self._transfer.model, prompt.lineage)
        return None

    def checkpoints_in(self, slot: Slot) -> frozenset[int] | None:
        news = self._transfer.engine.process.log.slots[slot.id]
        return None if self._transfer.rewinds else news.checkpoints

    def note_answer(self, prepared: Prepared, timings: dict[str, Any]) -> None:
        """Some builds report a restore and reuse nothing, so only `cache_n` counts."""
        self._speeds.note_prompt(timings["prompt_n"], timings["prompt_ms"] / 1000)
        if prepared.expected_reuse < FEWEST_TOKENS or self.saver.given_up:
            return
        if timings["cache_n"] >= prepared.expected_reuse // 2:
            self._kept_promises += prepared.restored
            return
        self._broken_promises += 1
        if self._broken_promises > max(self._kept_promises, 1):
            self.saver.give_up("This engine does not reuse this model's saved states")

    async def _opening(self, slot: Slot, prompt: Prompt) -> tuple[Stop, ...]:
        """A model that cannot rewind needs a state that ends where a shared opening does."""
        held = slot.reusable(prompt.tokens)
        if len(prompt.tokens or ()) - held < _LONG_OPENING or (held and slot.belongs_to(prompt)):
            return ()
        stops: tuple[Stop, ...] = ()
        for title, measure in ("System prompt", opening_length), ("Document", document_length):
            if (length := await measure(self._transfer.engine, prompt)) - held >= _LONG_OPENING:
                stops, held = (*stops, Stop(length, title)), length
        return stops

    def _change(self, held: int, unchanged: int) -> tuple[Stop, ...]:
        """An agent that clears one old result will clear the next, which comes a little later."""
        has_room = self._transfer.settings.checkpoints >= _CHECKPOINTS_FOR_A_STOP
        return (Stop(unchanged),) if has_room and unchanged - held >= _LONG_GAP else ()

    async def _restore_best(
        self, slot: Slot, tokens: Tokens, room: int, found: list[Saved], on_their_way: list[Saved]
    ) -> Prepared:
        def spared(saved: Saved) -> float:
            gain = saved.reusable(tokens) - slot.reusable(tokens)
            is_of_use = gain >= _LEAST_GAIN and saved.length <= room
            return self._speeds.seconds_spared(gain, saved.size) if is_of_use else 0

        best = max([*found, *on_their_way], key=spared, default=None)
        if (
            best
            and spared(best) > 0
            and any(best is s or best.is_replaced_by(s) for s in on_their_way)
        ):
            await self.saver.finish_filing()
            found = await self._usable(tokens)
        for saved in sorted(found, key=spared, reverse=True):
            if spared(saved) > 0 and await uninterrupted(self._restore(slot, saved, tokens)):
                return Prepared(True, slot.reusable(tokens))
        if slot.is_continued_by(tokens) or not self._transfer.settings.checkpoints:
            return Prepared()
        # Older builds leave the checkpoints out, without which an edited turn reuses nothing.
        lost = (each for each in found if each.lacks_checkpoints and each.is_continued_by(tokens))
        return Prepared(expected_reuse=max((each.common(tokens) for each in lost), default=0))

    async def _usable(self, tokens: Tokens) -> list[Saved]:
        try:
            found = await asyncio.to_thread(
                self._store.states_starting_like, self._transfer.model, tokens
            )
        except OSError as error:
            self._warn(self._store.explain(error))
            return []
        return [saved for saved in found if self._transfer.can_read(saved.conversation)]

    async def _restore(self, slot: Slot, saved: Saved, tokens: Tokens) -> bool:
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
        slot.held, position = None, saved.reusable(tokens)
        try:
            slot.held = await self._transfer.read(slot.id, saved, position)
        except EngineLost as lost:
            # Else each replay would end another engine.
            if lost.failure and lost.failure.code in ("engine-aborted", "unknown"):
                await self._drop(saved, "made the engine abort")
            raise
        if slot.held:
            # A state that it only starts from says nothing of when its own is due.
            is_own = saved.is_continued_by(tokens)
            slot.pace.note_on_disk(max(position, slot.pace.saved_length), saved.size * is_own)
            self._speeds.note_restore(saved.size, time.monotonic() - started)
        elif not self._transfer.settings.shares_context:  # where the other slots may leave no room
            await self._drop(saved, "was refused by the engine")
        return slot.held is not None

    async def _drop(self, saved: Saved, fault: str) -> None:
        if await asyncio.to_thread(self._store.drop_state, saved):
            id = saved.conversation.id
            self._warn(f"The saved state of conversation {id} {fault}. Computing it again.")

"""Give a request a slot that holds as much of its prompt as can be had, and note what it leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from tightfit.conversations.earlier_tools import may_lack_tools, with_tools_of
from tightfit.conversations.prompt import FEWEST_TOKENS, Prompt
from tightfit.conversations.reading import Reading
from tightfit.conversations.slot_cache import Prepared, SlotCache
from tightfit.conversations.slots import Claim, Slot, Slots, Unsaved
from tightfit.engine.api import Json
from tightfit.engine.client import EngineClient, EngineLost, EngineRefusal
from tightfit.server.activity import RequestRecord
from tightfit.server.apis.call import Call, output_limit
from tightfit.server.refusal import Refusal
from tightfit.settings import Settings

_PROGRESS_SECONDS = 0.5
_DRAFT_ROOM = 64
_LONG_ANSWER = 8192  # tokens that are kept free for an answer without a limit
_USUAL_ANSWER = 2048  # and those for which an idle conversation has to leave
Generate = Callable[[Json], AsyncGenerator[Any]]
_LONGEST = 4096  # tokens of a prompt
_LONGEST_PASSING = 1024  # with its answer. It is read again sooner than its save is worth.
# On a GPU the side slot is as slow as the main conversation is deep, so a stale one makes way.
_RECENT_SECONDS = 300


class SlotPool:
    """The slots of one engine. Without a slot cache, nothing is saved."""

    def __init__(
        self, engine: EngineClient, settings: Settings, slot_cache: SlotCache | None
    ) -> None:
        self._engine, self._settings, self.slot_cache = engine, settings, slot_cache
        self._news = engine.process.log.slots
        self._slots = Slots(settings.slots, has_side_slot=bool(slot_cache) and settings.side_slot)
        self._idle_saves = slot_cache and asyncio.create_task(
            slot_cache.saver.save_idle_slots(self._slots)
        )

    @asynccontextmanager
    async def use(
        self, call: Call, prompt: Prompt, entry: RequestRecord
    ) -> AsyncIterator[Generate]:
        """Yield the function that sends the request to its slot."""
        length = entry.prompt_tokens or 0
        if self._settings.side_slot and call.answers > 1:  # the engine would use the side slot
            raise Refusal(400, f"{call.answers} answers at once need as many slots. Give -np.")
        if call.needs_many_slots:
            async with self.use_all():
                entry.note_sent()
                yield partial(self._in_any_slots, call, length)
            return
        self._note_purges()
        async with self._slots.take(self._claim(call, prompt)) as (slot,):
            entry.state = "restoring"
            slot, prepared = await self._prepare(slot, call, prompt)
            saver, entry.restored = (
                self.slot_cache.saver if self.slot_cache else None,
                prepared.restored,
            )
            reading = Reading(self._engine, slot, prompt, saver, prepared.stops)
            async with self._noting_what_is_left(slot, call, prompt, entry, reading):
                yield lambda request: reading.generate(call.path, request, length)
            if self.slot_cache and call.timings:
                self.slot_cache.note_answer(prepared, call.timings)

    async def earlier_tools(self, prompt: Prompt) -> tuple[Json, Prompt]:
        """Return the fields that give a chat its last turn's tools, and the prompt with those."""
        slots = self._slots.with_side
        if not may_lack_tools(prompt) or any(s.is_continued_by(prompt.tokens) for s in slots):
            return {}, prompt
        earlier = next((slot.held for slot in slots if slot.belongs_to(prompt)), None)
        if self.slot_cache and not (earlier and earlier.tools):
            earlier = await self.slot_cache.earlier_with_tools(prompt)
        if not (earlier and earlier.tools):
            return {}, prompt
        return await with_tools_of(earlier, self._engine, prompt, self._settings.context)

    @asynccontextmanager
    async def use_all(self) -> AsyncIterator[None]:
        async with self._slots.take(Claim(every=True)):
            if self.slot_cache:
                for slot in self._slots.with_side:
                    await self.slot_cache.saver.save(slot, even_passing=True)
            for slot in self._slots.with_side:
                slot.held, slot.is_empty = None, False
            yield

    async def close(self, saving: bool) -> bool:
        """Finish the open saves, and with `saving` make the rest. False if the engine ended."""
        if not (self.slot_cache and self._idle_saves):
            return True
        try:
            async with self.use_all() if saving else nullcontext():
                return True
        except EngineLost:
            return False
        finally:
            self._idle_saves.cancel()
            await self.slot_cache.saver.finish_filing()

    def _claim(self, call: Call, prompt: Prompt) -> Claim:
        wanted = call.request.get("id_slot")
        slot = wanted % self._settings.slots if type(wanted) is int and wanted >= 0 else None
        return Claim(prompt, slot, share=self._share(call, prompt))

    def _share(self, call: Call, prompt: Prompt) -> float:
        """When a shared context is overfull, the engine fails every request in it."""
        settings = self._settings
        if not settings.kv_unified:
            return 0
        limit = output_limit(call.request, settings.max_tokens)
        limit = min(_LONG_ANSWER, settings.context // 2) if limit is None else limit
        if prompt.has_media or not prompt.tokens or call.path == "/infill":
            return 1
        return (len(prompt.tokens) + limit + _DRAFT_ROOM) / settings.context

    def _in_any_slots(self, call: Call, length: int, request: Json) -> AsyncGenerator[Any]:
        one_by_one = {"id_slot": 0} if self._settings.side_slot else {}  # each may fill the context
        return self._engine.generate(call.path, request | one_by_one, None, length)

    async def _prepare(self, slot: Slot, call: Call, prompt: Prompt) -> tuple[Slot, Prepared]:
        """Return the slot that the request is to run in, which may be the side slot."""
        if not self.slot_cache:
            return slot, Prepared()
        self._note_purges()
        context, side = self._settings.context, self._slots.side
        limit = output_limit(call.request, self._settings.max_tokens)
        answer = min(_USUAL_ANSWER, context // 8, context if limit is None else limit)
        need, room = len(prompt.tokens or ()) + answer + _DRAFT_ROOM, context
        if side and is_side_request(prompt, slot) and slot.length + need <= context:
            await self.slot_cache.saver.save_before_waiting(slot)
            slot, room = side, context - slot.length
        elif side:  # its cells would lie among those of the main slot, and slow that down
            await self._vacate(side, even_passing=side.belongs_to(prompt))
        elif self._settings.kv_unified:
            room = await self._make_room(slot, need, self._share(call, prompt))
        slot.is_empty = False
        return slot, await self.slot_cache.prepare(slot, prompt, room)

    async def _make_room(self, slot: Slot, need: int, share: float) -> int:
        """Empty idle slots of a shared context, oldest first. Return the tokens that are free."""
        room = round(self._settings.context * (1 - self._slots.share_taken + share))
        others = [s for s in self._slots.all if s is not slot and (s.soon_free or not s.busy)]
        need = room if share == 1 else need  # its length is not known
        for other in sorted(others, key=lambda each: (each.held is not None, each.idle_since)):
            is_tight = need + sum(each.length for each in others) > room
            if (is_tight or not other.held) and not other.busy:
                with self._slots.holding([other], briefly=True):
                    await self._vacate(other)
        return room - sum(each.length for each in others)

    async def _vacate(self, slot: Slot, even_passing: bool = False) -> None:
        assert self.slot_cache
        if not slot.is_empty:
            await self.slot_cache.saver.save(slot, even_passing=even_passing)
            slot.held = None
            await self._engine.erase_slot(slot.id)
            slot.is_empty = True

    def _note_purges(self) -> None:
        for slot in self._slots.with_side:
            if (news := self._news[slot.id]).was_purged:
                slot.held, news.was_purged, news.checkpoints = None, False, frozenset()

    @asynccontextmanager
    async def _noting_what_is_left(
        self, slot: Slot, call: Call, prompt: Prompt, entry: RequestRecord, reading: Reading
    ) -> AsyncIterator[None]:
        unsaved_since = time.monotonic()
        if isinstance(slot.held, Unsaved) and slot.belongs_to(prompt):
            unsaved_since -= slot.held.seconds
        refused, self._news[slot.id].position = False, None
        entry.note_sent()
        progress = asyncio.create_task(self._follow_progress(slot, entry, reading))
        try:
            yield
        except EngineRefusal as refusal:
            refused = True
            if refusal.status >= 500 or call.timings:  # else it never reached the slot
                slot.held = None
            raise
        finally:
            progress.cancel()
            if not refused:
                slot.answered = time.monotonic()
                left = _unsaved(prompt, call.timings, slot.answered - unsaved_since)
                slot.held = replace(
                    left,
                    checkpoints=self.slot_cache.checkpoints_in(slot) if self.slot_cache else None,
                    passing=slot is self._slots.side and is_passing(prompt, left.length),
                )

    async def _follow_progress(self, slot: Slot, entry: RequestRecord, reading: Reading) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            entry.note_position(self._news[slot.id].position, reading.reused)


def _unsaved(prompt: Prompt, timings: Json, seconds: float) -> Unsaved:
    prompt = replace(prompt, chat=None)
    if not timings:
        return Unsaved(prompt, None, len(prompt.tokens or ()), seconds)
    asked = timings["cache_n"] + timings["prompt_n"]
    # A template's own system prompt does not make a passing question worth a save.
    is_slight = not prompt.tokens and timings["predicted_n"] < FEWEST_TOKENS
    prompt = replace(prompt, keep=prompt.keep and not is_slight)
    return Unsaved(prompt, asked, asked + timings["predicted_n"], seconds)


def is_side_request(prompt: Prompt, main: Slot) -> bool:
    """Whether it is short beside a conversation that is under way, and no part of that."""
    tokens, held, root = prompt.tokens, main.held, prompt.lineage.root
    if not held or prompt.has_media or not (tokens or prompt.is_short):
        return False
    if main.belongs_to(prompt) or time.monotonic() - main.answered > _RECENT_SECONDS:
        return False
    length = len(tokens) if tokens else FEWEST_TOKENS // 2
    is_edit = root == held.root if root else bool(tokens and 2 * held.common(tokens) > length)
    return not is_edit and length <= min(_LONGEST, main.length // 2)


def is_passing(prompt: Prompt, length: int) -> bool:
    """Whether a side request looks like one for a title, which has no second turn."""
    return not prompt.lineage.earlier and length < _LONGEST_PASSING

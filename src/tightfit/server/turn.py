"""One request for tokens: its prompt, its slot, the engine's answer, and what is noted of it."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import httpx2

from tightfit.conversations.keeper import Prepared
from tightfit.conversations.prompt import (
    FEWEST_TOKENS,
    Prompt,
    chat_prompt,
    raw_prompt,
    rough_length,
)
from tightfit.conversations.slots import Slot, Unsaved
from tightfit.server.activity import Entry
from tightfit.server.apis.call import Call
from tightfit.server.apis.thinking import leaving_room
from tightfit.server.host import Interrupted
from tightfit.server.reply import Reply
from tightfit.server.responses import Refusal
from tightfit.server.session import Session

_PROGRESS_SECONDS = 0.5
_TOOL_FIELDS = ("tools", "tool_choice")
_NO_TOOL_CALLS = (
    "A request's tools were left out: the model's chat template shows no tool calls, so the engine "
    "could not parse one. Give --chat-template-file a template that does."
)


class Turn:
    def __init__(self, call: Call, entry: Entry, session: Session, reply: Reply) -> None:
        self._call, self._entry, self._session, self._reply = call, entry, session, reply
        self._request = call.request

    async def run(self) -> None:
        session, request = self._session, self._request
        if request.get("tools") and not session.parses_tool_calls:
            session.warn(_NO_TOOL_CALLS)
            request = {name: request[name] for name in request if name not in _TOOL_FIELDS}
        prompt, length = await self._prompt(request)
        self._entry.prompt_tokens = length or None
        if self._call.is_chat:
            room = session.settings.context - length
            self._request = leaving_room(request, room, session.settings.max_tokens)
        if self._call.needs_many_slots:
            async with session.every_slot():
                return await self._answer()
        async with session.slots.take(lambda free: self._choose(free, prompt)) as (slot,):
            progress = asyncio.create_task(self._follow_progress(slot))
            try:
                await self._answer_in(slot, prompt)
            finally:
                progress.cancel()

    async def _prompt(self, request: dict[str, Any]) -> tuple[Prompt, int]:
        """With its length, which is 0 if that is too small to matter or not known."""
        client = self._session.client
        if not self._session.engine.api.route("/tokenize"):
            return Prompt(), await rough_length(client, request)
        prompt = await (chat_prompt if self._call.is_chat else raw_prompt)(client, request)
        return prompt, len(prompt.tokens or ())

    def _choose(self, free: list[Slot], prompt: Prompt) -> list[Slot]:
        wanted = self._request.get("id_slot")
        if type(wanted) is int and wanted >= 0:
            return [slot for slot in free if slot.id == wanted % self._session.settings.slots]
        return self._session.slots.best_for(prompt.tokens, free)

    async def _answer_in(self, slot: Slot, prompt: Prompt) -> None:
        keeper, prepared = self._session.keeper, Prepared()
        self._session.engine.log.positions.pop(slot.id, None)
        if keeper:
            self._entry.state = "restoring"
            await self._session.save_idle_neighbours()
            prepared = await keeper.prepare(slot, prompt)
            self._entry.state, self._entry.restored = "reading", prepared.restored
            await keeper.save_opening(slot, prompt)
        unsaved_since = time.monotonic()
        if isinstance(slot.held, Unsaved) and slot.is_continued_by(prompt.tokens):
            unsaved_since -= slot.held.seconds
        self._request = self._request | {"id_slot": slot.id}
        refused = False
        try:
            await self._answer()
        except Refusal as refusal:
            refused = True
            if refusal.status >= 500 or self._call.timings:  # else it never reached the slot
                slot.held = None
            raise
        finally:
            if not refused:
                slot.held = self._left_in_slot(prompt, time.monotonic() - unsaved_since)
        if keeper and self._call.timings:
            keeper.note_answer(prepared, self._call.timings)

    def _left_in_slot(self, prompt: Prompt, seconds: float) -> Unsaved:
        prompt, timings = replace(prompt, chat=None), self._call.timings
        if not timings:
            return Unsaved(prompt, None, len(prompt.tokens or ()), seconds)
        asked = timings["cache_n"] + timings["prompt_n"]
        # A template's own system prompt does not make a passing question worth a save.
        is_slight = not prompt.tokens and timings["predicted_n"] < FEWEST_TOKENS
        prompt = replace(prompt, keep=prompt.keep and not is_slight)
        return Unsaved(prompt, asked, asked + timings["predicted_n"], seconds)

    async def _answer(self) -> None:
        call, reply = self._call, self._reply
        self._entry.state = "reading"
        self._entry.note_sent()
        try:
            async with aclosing(self._chunks()) as chunks:
                async for chunk in chunks:
                    events = call.take(chunk)
                    if call.streams:
                        reply.write(events)
                    if "prompt_progress" not in chunk:
                        self._entry.note_answer(call.timings, call.reasoning_tokens)
        except httpx2.TransportError as error:
            if isinstance(error, httpx2.ConnectError):
                raise
            raise Interrupted from error
        reply.write(call.finish(), last=True)

    async def _chunks(self) -> AsyncGenerator[Any]:
        exchange = self._session.engine.api.exchange(self._request)
        failures = self._session.engine.failures
        stream = self._session.client.stream("POST", self._call.path, json=exchange.request)
        async with stream as response:
            if response.is_error:
                raise self._refusal(response.status_code, await response.aread(), failures)
            if "event-stream" not in response.headers.get("content-type", ""):
                yield json.loads(await response.aread())
                return
            async for event in httpx2.EventSource(response, max_event_size=None):
                if event.data.startswith("{"):
                    if "error" in (chunk := json.loads(event.data)):
                        raise self._refusal(500, chunk, failures)
                    for ready in exchange.take(chunk):
                        yield ready
        for ready in await asyncio.to_thread(exchange.finish) if exchange.held else ():
            yield ready

    def _refusal(self, status: int, body: bytes | dict[str, Any], failures_before: int) -> Refusal:
        refusal = Refusal.from_engine(status, body)
        refusal.message = self._session.engine.explain(refusal.message, failures_before)
        return refusal

    async def _follow_progress(self, slot: Slot) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            self._entry.note_position(self._session.engine.log.positions.get(slot.id))

"""A prompt's way into its slot. A long one is read in several calls, with a save after each."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from tightfit.conversations.prompt import Prompt
from tightfit.conversations.saver import SlotSaver
from tightfit.conversations.slots import Slot, Unsaved
from tightfit.engine.api import Json
from tightfit.engine.client import EngineClient, EngineRefusal

_TICK_SECONDS = 0.25


class Stop(NamedTuple):
    """A place in a prompt at which the engine is to make a checkpoint."""

    position: int
    title: str = ""  # of a state of its own, if other conversations are to start from it


class Reading:
    """The caller holds the slot. Without a saver, the prompt is read in one call."""

    def __init__(
        self,
        engine: EngineClient,
        slot: Slot,
        prompt: Prompt,
        saver: SlotSaver | None = None,
        stops: Sequence[Stop] = (),
    ) -> None:
        self._engine, self._slot, self._prompt = engine, slot, prompt
        self._saver, self._stops = saver, stops
        self._news = engine.process.log.slots[slot.id]
        self._reused: int | None = None  # by the first call, once there is a second
        self._earlier_seconds = 0.0

    @property
    def reused(self) -> int | None:
        """The tokens that the slot held before this request, once the engine has told."""
        return self._news.start if self._reused is None else self._reused

    async def generate(self, route: str, request: Json, length: int) -> AsyncGenerator[Any]:
        """Yield the engine's chunks, with the counts that a single call would have given."""
        for stop in self._stops:
            with suppress(EngineRefusal):  # the request itself will say why
                await self._read_to(stop)
        async with aclosing(self._call(route, request, length)) as chunks:
            async for chunk in chunks:
                if self._reused is not None:
                    _recount(chunk, self._reused, self._earlier_seconds)
                yield chunk

    async def _read_to(self, stop: Stop) -> None:
        assert self._prompt.tokens
        assert self._saver
        tokens = self._prompt.tokens[: stop.position]
        request = {"prompt": tokens.tolist(), "n_predict": 0, "stream": True}
        *_, last = [chunk async for chunk in self._call("/completion", request, len(tokens))]
        self._note_call(last["timings"].get("cache_n", 0), last["timings"]["prompt_ms"] / 1000)
        read = Prompt(stop.title, tokens) if stop.title else self._prompt
        self._slot.held = Unsaved(read, None, len(tokens), 0)
        if stop.title:
            await self._saver.save(self._slot, shared=True)

    async def _call(self, route: str, request: Json, length: int) -> AsyncGenerator[Any]:
        """An engine keeps what it has read for a client that leaves, and goes on from there."""
        saver = self._saver if self._saver and self._saver.can_save_part(self._prompt) else None
        while True:
            self._news.start = self._news.position = None
            began, chunks = (
                time.monotonic(),
                self._engine.generate(route, request, self._slot.id, length),
            )
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as pause, aclosing(chunks):
                    alarm = saver and asyncio.create_task(self._pause(saver, pause, length))
                    try:
                        async for chunk in chunks:
                            if alarm and "prompt_progress" not in chunk:
                                alarm.cancel()
                            yield chunk
                        return
                    finally:
                        if alarm:
                            alarm.cancel()
            assert saver
            self._slot.held = Unsaved(self._prompt, None, self._news.position or length, 0)
            is_saved = await saver.save(self._slot)  # which waits for the end of the batch
            self._note_call(self._news.start or 0, time.monotonic() - began)
            saver = saver if is_saved else None

    async def _pause(self, saver: SlotSaver, pause: asyncio.Timeout, length: int) -> None:
        began = time.monotonic()
        while not saver.is_part_due(self._news.position, length, time.monotonic() - began):
            await asyncio.sleep(_TICK_SECONDS)
        pause.reschedule(0)

    def _note_call(self, reused: int, seconds: float) -> None:
        self._reused = reused if self._reused is None else self._reused
        self._earlier_seconds += seconds


def _recount(chunk: Json, reused: int, earlier_seconds: float) -> None:
    """What the earlier calls computed was not reused."""
    if progress := chunk.get("prompt_progress"):
        progress["cache"] = min(progress["cache"], reused)
        progress["time_ms"] += round(1000 * earlier_seconds)
    if details := (chunk.get("usage") or {}).get("prompt_tokens_details"):
        details["cached_tokens"] = min(details["cached_tokens"], reused)
    if (timings := chunk.get("timings") or {}).get("cache_n", 0) > reused:
        count = timings["prompt_n"] + timings["cache_n"] - reused
        ms = timings["prompt_ms"] + 1000 * earlier_seconds
        timings |= {"cache_n": reused, "prompt_n": count, "prompt_ms": ms}
        timings |= {"prompt_per_token_ms": ms / count, "prompt_per_second": 1000 * count / ms}

"""All that the gateway asks of a running engine."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import httpx2

from tightfit.engine.api import Json
from tightfit.engine.failures import EngineFailure
from tightfit.engine.process import Engine

Headers = Sequence[tuple[bytes, bytes]]


class EngineRefusal(Exception):
    """The engine answered with an error. Its message may quote the request."""

    def __init__(self, status: int, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details or {}


class EngineLost(Exception):
    """The connection to the engine broke."""

    def __init__(self, failure: EngineFailure | None, replayable: bool) -> None:
        """`failure` is None if the engine still runs."""
        super().__init__(str(failure or "The engine dropped the request."))
        self.failure, self.replayable = failure, replayable and failure is not None


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: bytes  # still in its content encoding


class SavedSlot(NamedTuple):
    tokens: int
    size: int


class EngineClient:
    """Its calls raise EngineRefusal and EngineLost. Cancelling one makes the engine drop it."""

    def __init__(self, process: Engine) -> None:
        self.process, self._http = process, process.async_client()

    def has(self, route: str) -> bool:
        return self.process.api.route(route) is not None

    async def describe(self, route: str) -> Json:
        """Return `/props` or `/v1/models`, or nothing if the engine lacks it."""
        if not self.has(route):
            return {}
        async with self._call("GET", route, replayable=True) as response:
            return dict(json.loads(await response.aread()))

    async def apply_template(self, chat: Json) -> str:
        return str((await self._post("/apply-template", chat))["prompt"])

    async def tokenize(self, content: object, add_special: bool = True) -> list[int]:
        answer = await self._post("/tokenize", {"content": content, "add_special": add_special})
        return list(answer["tokens"])

    async def count_tokens(self, text: str) -> int:
        """Count a text as a user's message. Engines that show no tokens can do this too."""
        question = {"model": "any", "messages": [{"role": "user", "content": text}]}
        return int((await self._post("/v1/messages/count_tokens", question))["input_tokens"])

    async def generate(self, route: str, request: Json, slot: int | None) -> AsyncGenerator[Any]:
        """Yield a stream's chunks, or else the whole answer. With no slot, the engine chooses."""
        request = request if slot is None else request | {"id_slot": slot}
        exchange, failures = self.process.api.exchange(request), self.process.failures
        async with self._call("POST", route, json=exchange.request) as response:
            if "event-stream" not in response.headers.get("content-type", ""):
                yield json.loads(await response.aread())
                return
            async for event in httpx2.EventSource(response, max_event_size=None):
                if not event.data.startswith("{"):
                    continue
                if "error" in (chunk := json.loads(event.data)):
                    raise self._refusal(500, event.data.encode(), failures)
                for ready in exchange.take(chunk):
                    yield ready
        for ready in await asyncio.to_thread(exchange.finish) if exchange.held else ():
            yield ready

    async def prefill(self, tokens: list[int], slot: int) -> None:
        await self._post("/completion", {"prompt": tokens, "n_predict": 0, "id_slot": slot})

    async def save_slot(self, slot: int, filename: str) -> SavedSlot:
        answer = await self._act_on_slot(slot, "save", filename)
        return SavedSlot(answer["n_saved"], answer["n_written"])

    async def restore_slot(self, slot: int, filename: str) -> None:
        # Restoring leaves the draft model's cache alone, with another conversation in it.
        await self._act_on_slot(slot, "erase")
        await self._act_on_slot(slot, "restore", filename)

    async def forward(self, method: str, url: httpx2.URL, body: bytes, headers: Headers) -> Answer:
        """Pass on a request that needs no translation."""
        async with self._call(method, url, content=body, headers=headers) as response:
            whole = b"".join([chunk async for chunk in response.aiter_raw()])
        return Answer(response.status_code, response.headers.raw, whole)

    async def _act_on_slot(self, slot: int, action: str, filename: str | None = None) -> Any:
        # These hold nothing of the request that they make room for, so it may be tried again.
        return await self._post(f"/slots/{slot}?action={action}", {"filename": filename}, True)

    async def _post(self, route: str, request: Json, replayable: bool = False) -> Any:
        async with self._call("POST", route, replayable, json=request) as response:
            return json.loads(await response.aread())

    @asynccontextmanager
    async def _call(
        self, method: str, url: str | httpx2.URL, replayable: bool = False, **options: Any
    ) -> AsyncIterator[httpx2.Response]:
        """A request that has reached an engine may be what ended it, and is not replayed."""
        failures = self.process.failures
        if not self.process.alive:  # and its port may be another program's by now
            raise await self._lost(replayable=True)
        try:
            async with self._http.stream(method, url, **options) as response:
                if response.is_error:
                    raise self._refusal(response.status_code, await response.aread(), failures)
                yield response
        except httpx2.TransportError as error:
            raise await self._lost(replayable or isinstance(error, httpx2.ConnectError)) from error

    async def _lost(self, replayable: bool) -> EngineLost:
        failure = await asyncio.to_thread(self.process.failure)
        return EngineLost(None if self.process.alive else failure, replayable)

    def _refusal(self, status: int, body: bytes, failures_before: int) -> EngineRefusal:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            error = json.loads(body)["error"]
            code = error.get("code")  # llama.cpp's is a status, and NInfer's a name
            message = self.process.explain(error["message"], failures_before)
            return EngineRefusal(code if type(code) is int else status, message, error)
        return EngineRefusal(status, f"The engine answered with status {status}.")

"""How much the gateway takes in. Beyond that it refuses at once."""

import asyncio
import json
import math
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request

from tightfit.server.refusal import Refusal
from tightfit.units import MiB, format_size

MOST_WAITING = 64
MOST_BRIEF = 4096  # a front end sends all the pieces of a document to be embedded at once
MOST_NESTING = 128
LARGEST_BODY = 64 * MiB  # 200,000 tokens are about 1 MiB, and a photo about 5
ALL_BODIES = 256 * MiB
_UPLOAD_PAUSE_SECONDS = 60
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class Admission:
    def __init__(self) -> None:
        self._requests: Counter[bool] = Counter()  # by whether they are brief
        self._bytes = 0

    @asynccontextmanager
    async def body_of(self, request: Request, slots: int, brief: bool) -> AsyncIterator[bytes]:
        """The request keeps its place for as long as the context lasts."""
        most = MOST_BRIEF if brief else MOST_WAITING
        if self._requests[brief] >= max(slots, 1) + most:
            raise Refusal(429, f"{most:,} requests are waiting already. Try again later.")
        self._check(stated := int(request.headers.get("content-length", 0)), stated)
        self._requests[brief] += 1
        chunks, size = request.stream(), 0
        try:
            parts = bytearray()
            while chunk := await _next_chunk(chunks):
                self._check(size + len(chunk), len(chunk))
                parts += chunk
                size, self._bytes = size + len(chunk), self._bytes + len(chunk)
            body, parts = bytes(parts), bytearray()
            yield body
        finally:
            self._requests[brief] -= 1
            self._bytes -= size

    def _check(self, size: int, added: int) -> None:
        if size > LARGEST_BODY:
            raise Refusal(
                413, f"A request may have {format_size(LARGEST_BODY)}. Send smaller pictures."
            )
        if self._bytes + added > ALL_BODIES:
            raise Refusal(
                429, f"Open requests hold {format_size(ALL_BODIES)} already. Try again later."
            )


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(_UPLOAD_PAUSE_SECONDS):
            return await anext(chunks, b"")
    except TimeoutError:
        raise Refusal(408, "The request's body stopped arriving. Send it again.") from None


def parse_object(body: bytes) -> dict[str, Any]:
    too_deep = Refusal(400, f"The JSON is nested more than {MOST_NESTING} deep. Flatten it.")
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except UnicodeDecodeError:
        raise Refusal(400, "The body is not UTF-8. Send JSON in that encoding.") from None
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise Refusal(400, "The body must be a JSON object.")
    if text.count("[") + text.count("{") > MOST_NESTING and _is_too_deep(value):
        raise too_deep  # the engine would overflow its stack
    if _ESCAPED_SURROGATE.search(body):  # JavaScript leaves half of an emoji when it cuts a text
        value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return dict(value)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]!r} is not a finite number")
    return number


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MOST_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [c for some in children for c in some if isinstance(c, dict | list)]  # type: ignore[attr-defined]
    return bool(level)

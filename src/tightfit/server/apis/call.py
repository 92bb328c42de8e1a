"""A client's request as the engine takes it, and the way back for the answer."""

import json
from abc import ABC, abstractmethod
from typing import Any

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


class Call(ABC):
    is_chat = False

    def __init__(self, path: str, request: Json, streams: bool) -> None:
        self.path, self.request = path, request  # for the engine
        self.model = model_of(request)
        self.streams = streams  # to the client
        self.timings: Json = {}
        self.reasoning_tokens: int | None = None

    @property
    def needs_many_slots(self) -> bool:
        counts = (self.request.get(name) for name in ("n", "n_cmpl"))
        return any(isinstance(count, int) and count > 1 for count in counts)

    @abstractmethod
    def take(self, chunk: Any) -> bytes:
        """One of the engine's events, or its whole answer. Returns the events of a stream."""

    @abstractmethod
    def finish(self) -> bytes:
        """The end of the stream, or the whole answer."""

    def filler(self) -> bytes:
        """What may be sent at any time, to show that the request is alive."""
        return b": waiting\n\n" if self.streams else b" "

    def _note_timings(self, chunk: Any) -> None:
        if not isinstance(chunk, dict) or "prompt_progress" in chunk:
            return
        if "prompt_n" in (timings := chunk.get("timings") or {}):
            self.timings = {"cache_n": 0, **timings}


def model_of(request: Json) -> str | None:
    return name if isinstance(name := request.get("model"), str) and name else None


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def event(data: Json, named: bool = False) -> bytes:
    name = f"event: {data['type']}\n".encode() if named else b""
    return name + b"data: " + encode(data) + b"\n\n"

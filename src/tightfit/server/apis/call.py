"""A client's request as the engine takes it, and the way back for the answer."""

import json
from abc import ABC, abstractmethod
from typing import Any

from tightfit.server.refusal import Refusal

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")
# The engine reads these as 32 bits, and drops the rest. More than those hold means no limit.
_UPPER_BOUNDS = (*_LIMITS, "thinking_budget_tokens", "top_k", "n_keep", "n_discard")
_COUNTS = (
    *("n", "n_cmpl", "n_probs", "logprobs", "top_logprobs", "min_keep", "n_indent", "mirostat"),
    *("repeat_last_n", "dry_allowed_length", "dry_penalty_last_n", "n_cache_reuse", "id_slot"),
)
_INT32 = 2**31 - 1


class Call(ABC):
    is_chat = False
    question_length = 0  # characters at the prompt's end that follow a document
    keep_alive: float | None = None  # seconds for which the client wants the model kept

    def __init__(self, path: str, request: Json, streams: bool) -> None:
        self.path, self.request = path, _within_32_bits(request)  # for the engine
        self.model = model_of(request)
        self.streams = streams  # to the client
        self.fetched: Json | None = None  # the request with the pictures that it only names
        self.left_out: list[str] = []  # a sentence for each thing that no model could be given
        self.timings: Json = {}
        self.reasoning_tokens: int | None = None

    @property
    def answers(self) -> int:
        counts = (self.request.get(name) for name in ("n", "n_cmpl"))
        return max((count for count in counts if isinstance(count, int)), default=1)

    @property
    def needs_many_slots(self) -> bool:
        return self.answers > 1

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


def output_limit(request: Json, default: int | None) -> int | None:
    """Return the most tokens that the answer may have, or None for no limit."""
    given = next((request[name] for name in _LIMITS if request.get(name) is not None), -1)
    return int(given) if type(given) in (int, float) and given >= 0 else default


def _within_32_bits(request: Json) -> Json:
    for name in (*_UPPER_BOUNDS, *_COUNTS):
        if type(value := request.get(name, 0)) in (int, float) and abs(value) > _INT32:
            if value < 0 or name in _COUNTS:
                raise Refusal(400, f"`{name}` must be between -1 and {_INT32:,}.")
            request = request | {name: _INT32}
    return request


def model_of(request: Json) -> str | None:
    return name if isinstance(name := request.get("model"), str) and name else None


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def event(data: Json, named: bool = False) -> bytes:
    name = f"event: {data['type']}\n".encode() if named else b""
    return name + b"data: " + encode(data) + b"\n\n"

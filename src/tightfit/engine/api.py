"""How a running engine is spoken to and understood. tightfit's own terms are llama.cpp's."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import httpx2

from tightfit.engine.failures import EngineFailure, diagnose
from tightfit.templates.rules import Rules

Json = dict[str, Any]
_OWN_FAULT = re.compile(
    r"^(Compute error|Invalid input batch|Context size has been exceeded|Unable to|unknown error"
    r"|Failed to parse input|The model produced|Invalid diff|Unexpected empty grammar stack"
    r"|failed to (process|decode|encode|get|eval|remove|launch)|vk::|std::)"
    r"|decode\(\) failed|alloc|out of memory|Device ?Lost"
)
_ROUTES_WITHOUT_V1 = (
    "/chat/completions/input_tokens",
    "/responses/input_tokens",
    "/audio/transcriptions",
)


def chunks_of(response: httpx2.Response) -> Iterator[Json]:
    """Yield the JSON objects of a stream of server-sent events, without its `[DONE]`."""
    response.headers["content-type"] = "text/event-stream"  # which some servers leave out
    for event in httpx2.EventSource(response, max_event_size=None):
        if event.data.startswith("{"):
            yield json.loads(event.data)


class Exchange:
    """One request for tokens as the engine takes it, and its answer as llama.cpp would give it."""

    def __init__(self, request: Json) -> None:
        self.request = request
        self.held: list[Json] = []  # chunks that are not ready to be passed on

    def take(self, chunk: Json) -> list[Json]:
        return [chunk]

    def finish(self) -> list[Json]:
        """The held chunks, once the engine has sent its last. It may block if there are any."""
        return self.held


class TimingLog(Protocol):
    """A file in which an engine logs the timings that its answers lack."""

    path: Path

    def next_timings(self, timeout: float) -> Json:
        """Wait for the next finished request, and return its timings under llama.cpp's names."""

    def close(self) -> None: ...


class Api:
    """llama.cpp's, which needs no translation."""

    name = "llama.cpp"
    request_log: TimingLog | None = None
    rules: Rules | None = None  # of its chat template, where they cannot be probed

    def route(self, path: str) -> str | None:
        """What the engine has for one of llama.cpp's routes."""
        return f"/v1{path}" if path in _ROUTES_WITHOUT_V1 else path

    def exchange(self, request: Json) -> Exchange:
        return Exchange(request)

    def counting(self, chat: Json) -> tuple[str, Json]:
        """Return the route and the request that give a fitted chat's `input_tokens`."""
        return "/v1/chat/completions/input_tokens", chat

    def addressed(self, request: Json) -> Json | None:
        """The request with the `model` that the engine insists on; None if it takes any."""
        return None

    def blames_request(self, message: str) -> bool:
        """Whether a 500 that came instead of an answer should have been a 400.

        llama.cpp answers 500 to most of what it cannot read, and has few faults of its own.
        """
        return not _OWN_FAULT.search(message)

    def explain(self, message: str) -> str:
        """A request's error, with the way out where there is one to add."""
        if "is too large to process" in message:
            return f"{message.partition('. ')[0]}. Split it into shorter ones."
        if message.startswith("Context size has been exceeded"):
            return (
                f"{message} Long answers filled the context that the slots share. Send the "
                "request again with max_tokens, or start tightfit with -no-kvu."
            )
        return message

    def diagnose(self, log: Sequence[str], exit_status: int | None) -> EngineFailure:
        return diagnose(log, exit_status)

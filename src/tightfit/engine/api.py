"""How a running engine is spoken to and understood. tightfit's own terms are llama.cpp's."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import httpx2

from tightfit.engine.failures import EngineFailure, diagnose
from tightfit.engine.ninfer.request_log import RequestLog

Json = dict[str, Any]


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


class Api:
    """llama.cpp's, which needs no translation."""

    name = "llama.cpp"
    request_log: RequestLog | None = None

    def route(self, path: str) -> str | None:
        """What the engine has for one of llama.cpp's routes."""
        return path

    def exchange(self, request: Json) -> Exchange:
        return Exchange(request)

    def addressed(self, request: Json) -> Json | None:
        """The request with the `model` that the engine insists on; None if it takes any."""
        return None

    def explain(self, message: str) -> str:
        """A request's error, with the way out where there is one to add."""
        return message

    def diagnose(self, log: Sequence[str], exit_status: int | None) -> EngineFailure:
        return diagnose(log, exit_status)

"""A server that is measured: an engine that we started, or whatever answers at a URL."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from operator import index
from typing import Any

import httpx2

from tightfit.engine.api import chunks_of
from tightfit.errors import EngineError, TightfitError
from tightfit.measure.answer import ChatAnswer
from tightfit.measure.sample import Sample

Json = dict[str, Any]
_QUICK_SECONDS = 30
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, httpx2.DecodingError)


class Refused(EngineError):
    def __init__(self, status: int, body: Any) -> None:
        error = body.get("error", body) if isinstance(body, dict) else body
        said = error.get("message", error) if isinstance(error, dict) else error
        super().__init__(f"The server refused the request ({status}): {str(said)[:300]}")
        self.status = status


class Garbled(EngineError):
    pass


@dataclass
class Target:
    http: httpx2.Client
    model: str
    lost: Callable[[httpx2.TransportError], TightfitError]
    context: int | None = None
    is_ours: bool = False  # and so has seen no earlier run's prompts
    logged_timings: Callable[[], Mapping[str, Any]] | None = None  # where answers have none
    _refused: list[Json] = field(default_factory=list, init=False)

    @cached_property
    def takes_tokens(self) -> bool:
        """llama.cpp's own routes do, which makes a prompt's length exact."""
        with suppress(Garbled), self._asking():
            return self.http.get("/props", timeout=_QUICK_SECONDS).is_success and bool(
                self.tokenize("a")
            )
        return False

    def tokenize(self, text: str) -> list[int]:
        with self._asking():
            request = {"model": self.model, "content": text}
            return list(map(index, self.http.post("/tokenize", json=request).json()["tokens"]))

    def act_on_slot(self, slot: int, action: str, filename: str | None) -> None:
        """Saves, restores or erases it."""
        with self._asking():
            answer = self.http.post(f"/slots/{slot}?action={action}", json={"filename": filename})
        if not answer.is_success:
            raise Refused(answer.status_code, _json_or_text(answer.content))

    def complete(
        self, prompt: list[int], generate: int, seed: int, reuse: bool, slot: int | None = None
    ) -> Sample:
        request = {"prompt": prompt, "n_predict": generate, "seed": seed, "cache_prompt": reuse}
        request |= {} if slot is None else {"id_slot": slot}
        started, first, timings = time.perf_counter(), None, None
        with self._asking():
            for event in self._stream("/completion", request | {"ignore_eos": True}):
                first, timings = first or time.perf_counter(), event.get("timings", timings)
            if not (first and timings):
                raise EngineError("The server's answer broke off before its timings.")
            return Sample.of_timings(timings, first - started)

    def chat(self, text: str, generate: int, **extras: Any) -> tuple[Sample, str]:
        """`extras` are fields beyond OpenAI's. A server that refuses them is asked without."""
        request: Json = {"messages": [{"role": "user", "content": text}], "max_tokens": generate}
        request |= {name: extras.pop(name) for name in ("seed", "temperature") if name in extras}
        request["stream_options"] = {"include_usage": True}
        if extras and extras not in self._refused:
            try:
                return self._chat(request | extras)
            except Refused as refusal:
                if refusal.status not in (400, 422):
                    raise
            self._refused.append(extras)
        return self._chat(request)

    def _chat(self, request: Json) -> tuple[Sample, str]:
        answer = ChatAnswer()
        with self._asking():
            for event in self._stream("/v1/chat/completions", request):
                answer.take(event)
            return answer.sample(
                self.logged_timings() if self.logged_timings else None
            ), answer.content

    def _stream(self, route: str, request: Json) -> Iterator[Json]:
        request = {"model": self.model, "stream": True, **request}
        with self.http.stream("POST", route, json=request) as response:
            if not response.is_success:
                raise Refused(response.status_code, _json_or_text(response.read()))
            for event in chunks_of(response):
                if event.get("error"):
                    raise Refused(500, event)
                yield event

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            raise self.lost(error) from error
        except _MISSHAPEN as error:
            raise Garbled(
                f"The server's answer is not as its API has it: {error!r:.200}"
            ) from error


def _json_or_text(body: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(body)
    return body.decode(errors="replace")

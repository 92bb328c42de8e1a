"""A streamed chat answer, timed by the engine if it tells, and else by our own clock."""

import time
from collections.abc import Mapping
from typing import Any

from tightfit.errors import EngineError
from tightfit.measure.sample import Sample

_FASTEST_TOKEN_SECONDS = 1e-4  # anything faster was held back, and sent in one piece


class ChatAnswer:
    def __init__(self) -> None:
        self.content, self._started, self._arrivals = "", time.perf_counter(), list[float]()
        self._thoughts, self._has_ended = 0, False
        self._usage: Mapping[str, Any] = {}
        self._timings: Mapping[str, Any] = {}

    def take(self, event: Mapping[str, Any]) -> None:
        self._usage = event.get("usage") or self._usage
        self._timings = event.get("timings") or self._timings
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            thinks = bool(delta.get("reasoning_content") or delta.get("reasoning"))
            self.content += delta.get("content") or ""
            self._thoughts += thinks
            self._has_ended |= bool(choice.get("finish_reason"))
            if thinks or delta.get("content"):
                self._arrivals.append(time.perf_counter())

    def sample(self, logged: Mapping[str, Any] | None = None) -> Sample:
        usage, arrivals = self._usage, self._arrivals or [time.perf_counter()]
        if not (self._has_ended or usage):
            raise EngineError(
                "The server's answer broke off, or is no stream of OpenAI's chat API."
            )
        waited, span = arrivals[0] - self._started, arrivals[-1] - arrivals[0]
        details = usage.get("completion_tokens_details") or {}
        thoughts = int(details.get("reasoning_tokens") or self._thoughts)
        if "prompt_n" in (timings := logged or self._timings):
            return Sample.of_timings(timings, waited, thoughts)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        generated = int(usage.get("completion_tokens") or len(self._arrivals))
        streamed = span >= _FASTEST_TOKEN_SECONDS * (generated - 1)
        return Sample(
            prompt_tokens=int((usage.get("prompt_tokens") or 0) - (cached or 0)),
            cached_tokens=None if cached is None else int(cached),
            prefill_seconds=waited if streamed else 0,
            generated_tokens=generated,
            decode_seconds=span if streamed else 0,
            first_token_seconds=waited,
            reasoning_tokens=thoughts,
            clock="client",
        )

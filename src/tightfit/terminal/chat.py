"""A conversation with a live engine."""

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx2

from tightfit.engine.api import chunks_of
from tightfit.engine.process import Engine
from tightfit.errors import BadInput, EngineError, TightfitError
from tightfit.runtime.thinking import thinking_budget


@dataclass(frozen=True)
class Piece:
    text: str
    thinking: bool


@dataclass
class Chat:
    engine: Engine
    context: int
    max_tokens: int | None = None
    messages: list[dict[str, str]] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)  # of the last answer, from the engine
    finish_reason: str | None = None

    @property
    def is_full(self) -> bool:
        return self._room <= 1

    @property
    def _room(self) -> int:
        counts = (self.timings.get(key, 0) for key in ("cache_n", "prompt_n", "predicted_n"))
        return self.context - int(sum(counts))

    def ask(self, prompt: str) -> Generator[Piece]:
        """Stream the answer. The turn joins the history once any of it has arrived."""
        question = {"role": "user", "content": prompt}
        answer = {"role": "assistant", "content": ""}
        history = [*self.messages, question]
        room = self._room if self.messages else self.context
        budget = thinking_budget(min(self.max_tokens or room, room))
        request = {"messages": history, "stream": True, "thinking_budget_tokens": budget}
        self.timings, self.finish_reason = {}, None
        for event in self._events(request):
            self.timings = event.get("timings", self.timings)
            for choice in event.get("choices", ()):
                self.finish_reason = choice.get("finish_reason")
                for part in ("reasoning_content", "content"):
                    if text := choice["delta"].get(part):
                        answer[part] = answer.get(part, "") + text
                        self.messages = [*history, answer]
                        yield Piece(text, thinking=part != "content")

    def _events(self, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        exchange, failures = self.engine.api.exchange(request), self.engine.failures
        try:
            with (
                self.engine.client() as client,
                client.stream("POST", "/v1/chat/completions", json=exchange.request) as response,
            ):
                if response.is_error:
                    raise self._refusal(json.loads(response.read())["error"], failures)
                for event in chunks_of(response):
                    if "error" in event:
                        raise self._refusal(event["error"], failures)
                    yield from exchange.take(event)
        except httpx2.TransportError as error:
            raise self.engine.failure() from error
        yield from exchange.finish()

    def _refusal(self, error: dict[str, Any], failures_before: int) -> TightfitError:
        if error.get("type") == "exceed_context_size_error":
            return BadInput(
                f"The conversation has {error['n_prompt_tokens']:,} tokens and the context holds "
                f"{error['n_ctx']:,}. Shorten it, or start with a larger --context."
            )
        if error.get("code") == "context_length_exceeded":
            return BadInput(
                f"The conversation does not fit in {self.context:,} tokens: {error['message']}. "
                "Shorten it, or start with a larger --context."
            )
        return EngineError(self.engine.explain(error["message"], failures_before))

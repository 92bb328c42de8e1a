"""A conversation with a gateway, and the file in which the last one waits for `--continue`."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2

from tightfit import file_ops
from tightfit.conversations.prompt import QUESTION_LENGTH
from tightfit.engine.api import Json, chunks_of
from tightfit.errors import BadInput, EngineError, TightfitError
from tightfit.server.refusal import RESTARTING
from tightfit.stored import read_json, write_json
from tightfit.terminal.attachments import Attachments
from tightfit.terminal.connection import Connection, no_vision

FORMAT = 1


@dataclass(frozen=True)
class Piece:
    text: str
    thinking: bool


@dataclass
class History:
    system: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)


class LastChat:
    """Each model has one. Without a folder, none is kept."""

    def __init__(self, folder: Path | None, model: Path, say: Callable[[str], None]) -> None:
        name = hashlib.sha256(os.fsencode(model.resolve())).hexdigest()[:32]
        self._path, self._say = folder / f"{name}.json" if folder else None, say

    def read(self) -> History:
        if not (self._path and self._path.exists()):
            raise BadInput("No chat with this model is saved. Leave out --continue to start one.")
        return read_json(self._path, History, FORMAT, "a chat")

    def write(self, history: History) -> None:
        if not self._path:
            return
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if history.messages:
                write_json(self._path, {"format": FORMAT, **vars(history)})
            else:
                file_ops.remove(self._path)
        except OSError as error:
            self._say(f"The chat was not saved for --continue: {error.strerror} ({self._path}).")


@dataclass
class Chat:
    connection: Connection
    last: LastChat
    history: History
    attachments: Attachments  # for the next question
    timings: dict[str, float] = field(default_factory=dict)  # of the last answer, from the engine
    finish_reason: str | None = None

    @property
    def is_full(self) -> bool:
        counts = (self.timings.get(key, 0) for key in ("cache_n", "prompt_n", "predicted_n"))
        return 0 < self.connection.context <= sum(counts) + 1

    def clear(self) -> None:
        self.attachments = Attachments()
        if self.history.messages:
            self.history.messages = []
            self.last.write(self.history)

    def require_vision(self) -> None:
        if not self.connection.reads_images:
            raise no_vision(self.connection.model)

    def ask(self, prompt: str) -> Generator[Piece]:
        """Stream the answer. The turn joins the history once any of it has arrived."""
        if self.attachments.images:
            self.require_vision()
        history, answer = self.history, {"role": "assistant", "content": ""}
        asked = [*history.messages, self.attachments.before(prompt)]
        system = [{"role": "system", "content": history.system}] if history.system else []
        request = {"model": self.connection.model, "messages": system + asked, "stream": True}
        if self.attachments.documents and prompt:
            request[QUESTION_LENGTH] = len(prompt)
        self.timings, self.finish_reason, answered = {}, None, [*asked, answer]
        try:
            for event in self._events(request | self.connection.fields):
                self.timings = event.get("timings") or self.timings
                for choice in event.get("choices", ()):
                    self.finish_reason = choice.get("finish_reason")
                    for part in ("reasoning_content", "content"):
                        if text := choice["delta"].get(part):
                            answer[part] = answer.get(part, "") + text
                            history.messages, self.attachments = answered, Attachments()
                            yield Piece(text, thinking=part != "content")
        finally:
            if history.messages is answered:
                self.last.write(history)

    def _events(self, request: Json) -> Iterator[Json]:
        try:
            with (
                self.connection.client() as client,
                client.stream("POST", "/v1/chat/completions", json=request) as response,
            ):
                if response.is_error:
                    response.read()
                    raise self._refusal(response.json()["error"])
                for event in chunks_of(response):
                    if "error" in event:
                        raise self._refusal(event["error"])
                    yield event
        except httpx2.TransportError as error:
            raise EngineError(
                f"The connection to the server at {self.connection.url} broke. "
                "Look at what it printed, and ask again."
            ) from error

    def _refusal(self, error: Json) -> TightfitError:
        if "n_prompt_tokens" in error and "n_ctx" in error:
            who = "start" if self.connection.is_own else "start the server"
            return BadInput(
                f"The conversation has {'about ' * ('(about ' in error['message'])}"
                f"{error['n_prompt_tokens']:,} tokens and the context holds {error['n_ctx']:,}. "
                f"Shorten it, or {who} with a larger --context."
            )
        kind = BadInput if error.get("code") in (400, 413) else EngineError
        return kind(error["message"].removesuffix(RESTARTING))

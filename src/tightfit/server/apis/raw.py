"""The routes that take a bare prompt, whose answers pass through unchanged."""

from typing import Any

from tightfit.conversations.prompt import is_one_text
from tightfit.server.apis.call import DONE, Call, Json, encode, event


class RawCall(Call):
    def __init__(self, route: str, body: Json) -> None:
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and is_one_text(prompt[0]):
            body = body | {"prompt": prompt[0]}  # as LangChain sends it
        super().__init__(route, body, body.get("stream") is True)
        self._whole: Any = None

    @property
    def needs_many_slots(self) -> bool:
        prompt = self.request.get("prompt")
        return super().needs_many_slots or (isinstance(prompt, list) and not is_one_text(prompt))

    def take(self, chunk: Any) -> bytes:
        self._note_timings(chunk)
        self._whole = chunk
        return event(chunk) if self.streams else b""

    def finish(self) -> bytes:
        if self.streams:
            return DONE if self.path == "/v1/completions" else b""
        return encode(self._whole)

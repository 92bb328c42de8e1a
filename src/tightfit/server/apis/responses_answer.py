"""A chat completion, as an answer of OpenAI's Responses API."""

import time
from itertools import count

from tightfit.server.apis.blocks import BlockCall
from tightfit.server.apis.call import Json
from tightfit.server.apis.responses_request import responses_to_chat
from tightfit.server.apis.transcript import Part

_ECHOED = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "instructions": None}
_STREAMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "tool": "response.function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool": "fc"}


class ResponsesCall(BlockCall):
    def __init__(self, route: str, body: Json) -> None:
        super().__init__(responses_to_chat(body))
        self._echoed = {name: body.get(name, default) for name, default in _ECHOED.items()}
        self._numbers, self._announced = count(), False
        self._wants_timings = body.get("timings_per_token") is True
        self.head = {"created": int(time.time()), "model": body.get("model", "")}

    def filler(self) -> bytes:
        """Some clients' timers count only events."""
        return self._encoded(self._first_events()) if self.streams else super().filler()

    def _events(self, chunk: Json, growth: list[tuple[Part, str]]) -> bytes:
        if not (progress := chunk.get("prompt_progress")):
            return super()._events(chunk, growth)
        *created, in_progress = self._first_events()
        return self._encoded([*created, in_progress | {"prompt_progress": progress}])

    def _document(self) -> Json:
        cut_off = self.choice.finish_reason == "length"
        return self._response("incomplete" if cut_off else "completed") | {
            "output": [self._item(part, done=True) for part in self.choice.parts],
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.reused_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens or 0},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
            "timings": self.timings,
        }

    def _first_events(self) -> list[Json]:
        response = self._response("in_progress")
        names = ("in_progress",) if self._announced else ("created", "in_progress")
        self._announced = True
        return [{"type": f"response.{name}", "response": response} for name in names]

    def _opening(self, part: Part) -> list[Json]:
        events = [self._about(part, "response.output_item.added", item=self._item(part, False))]
        if part.kind != "tool":
            events += [self._about(part, "response.content_part.added", part=_content(part, ""))]
        return events

    def _growing(self, part: Part, text: str) -> Json:
        timings = {"timings": self.timings} if self._wants_timings and self.timings else {}
        return self._about(part, f"{_STREAMS[part.kind]}.delta", delta=text, logprobs=[], **timings)

    def _closing(self, part: Part) -> list[Json]:
        done = f"{_STREAMS[part.kind]}.done"
        if part.kind == "tool":
            events = [self._about(part, done, arguments=part.text, name=part.name)]
        else:
            events = [
                self._about(part, done, text=part.text, logprobs=[]),
                self._about(part, "response.content_part.done", part=_content(part, part.text)),
            ]
        return [
            *events,
            self._about(part, "response.output_item.done", item=self._item(part, True)),
        ]

    def _last_events(self) -> list[Json]:
        response = self._document()
        last = {"type": f"response.{response['status']}", "response": response}
        return [last | {"timings": self.timings}]

    def _encoded(self, events: list[Json]) -> bytes:
        return super()._encoded([e | {"sequence_number": next(self._numbers)} for e in events])

    def _response(self, status: str) -> Json:
        return {
            **{"id": f"resp_{self.id}", "object": "response", "status": status, "error": None},
            **{"created_at": self.head.get("created"), "model": self.head.get("model")},
            **{"output": [], **self._echoed},
        }

    def _about(self, subject: Part, kind: str, /, **fields: object) -> Json:
        place = {"item_id": self._id_of(subject), "output_index": subject.index, "content_index": 0}
        return {"type": kind, **place, **fields}

    def _id_of(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.id}{part.index}"

    def _item(self, part: Part, done: bool) -> Json:
        item: Json = {"id": self._id_of(part), "status": "completed" if done else "in_progress"}
        if part.kind == "tool":
            call = {"call_id": part.id, "name": part.name, "arguments": part.text if done else ""}
            return item | {"type": "function_call", **call}
        item["content"] = [_content(part, part.text)] if done else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

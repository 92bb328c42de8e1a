"""OpenAI's chat completions."""

from tightfit.conversations.prompt import QUESTION_LENGTH
from tightfit.server.apis.call import DONE, Json, encode, event
from tightfit.server.apis.transcript import Choice, Part, TranscribedCall
from tightfit.server.refusal import Refusal
from tightfit.templates.content import without


class ChatCall(TranscribedCall):
    def __init__(self, route: str, body: Json) -> None:
        super().__init__(without(body, QUESTION_LENGTH))
        self.question_length = body.get(QUESTION_LENGTH, 0)
        if type(self.question_length) is not int or self.question_length < 0:
            raise Refusal(400, f"`{QUESTION_LENGTH}` must be a number of characters.")
        self._wants_timings = body.get("timings_per_token") is True

    def finish(self) -> bytes:
        if self.streams:
            return DONE
        choices = [_choice(index, choice) for index, choice in sorted(self.choices.items())]
        counts = {"usage": self._usage(), "timings": self.timings}
        return encode(self.head | {"object": "chat.completion", "choices": choices, **counts})

    def _events(self, chunk: Json, growth: list[tuple[Part, str]]) -> bytes:
        is_last = all(each["finish_reason"] for each in chunk["choices"])
        if (
            "prompt_progress" not in chunk
            and chunk.pop("timings", None)
            and (is_last or self._wants_timings)
        ):
            chunk["timings"] = self.timings
        return event(chunk | {"usage": self._usage()} if "usage" in chunk else chunk)

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.input_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.reused_tokens},
        }
        if self.reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage


def _choice(index: int, choice: Choice) -> Json:
    calls = [tool_call(p.id, p.name, p.text) for p in choice.parts if p.kind == "tool"]
    extras = {"reasoning_content": choice.joined("reasoning"), "tool_calls": calls}
    message = {"role": "assistant", "content": choice.joined("text")}
    return {
        "index": index,
        "message": message | {name: value for name, value in extras.items() if value},
        "finish_reason": choice.finish_reason,
        **({"logprobs": choice.logprobs} if choice.logprobs else {}),
    }


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Every template takes a string."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts

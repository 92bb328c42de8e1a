"""Ollama's API: its requests as the engine's, and its answers as lines of JSON."""

import json
import math
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any, Literal, Required, TypedDict

import msgspec

from tightfit.server.apis.call import Call, Json, encode
from tightfit.server.apis.chat import content_of, image_part, tool_call
from tightfit.server.apis.embeddings import Dimensions, EmbeddingCall, Input, as_json
from tightfit.server.apis.framing import Framing
from tightfit.server.apis.transcript import Part, TranscribedCall
from tightfit.server.apis.validation import check
from tightfit.server.refusal import Refusal
from tightfit.templates.content import text_part

_SAME_OPTIONS = (
    *("seed", "top_k", "top_p", "min_p", "typical_p", "temperature", "stop", "repeat_last_n"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)
_OPTIONS = {name: name for name in _SAME_OPTIONS} | {"num_keep": "n_keep"}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|ms|s|m|h)")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PICTURE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 starts


class _Options(TypedDict, total=False):
    num_predict: int | None
    num_ctx: int | None


class _Request(TypedDict, total=False):
    model: str | None
    stream: bool | None
    options: _Options | None
    keep_alive: float | str | None
    format: Literal["", "json"] | Json | None
    think: bool | str | None
    logprobs: bool | None
    top_logprobs: int | None


class _Function(TypedDict, total=False):
    name: Required[str]
    arguments: Json | str | None


class _ToolCall(TypedDict, total=False):
    id: str | None
    function: Required[_Function]


class _Message(TypedDict, total=False):
    role: Required[str]
    content: str | None
    thinking: str | None
    images: list[str] | None
    tool_calls: list[_ToolCall] | None
    tool_name: str | None
    tool_call_id: str | None


class _Chat(_Request, total=False):
    messages: list[_Message] | None
    tools: list[Json] | None


class _Generate(_Request, total=False):
    prompt: str | None
    suffix: str | None
    system: str | None
    images: list[str] | None
    raw: bool | None


class _Embed(_Request, total=False):
    input: str | list[str] | None
    prompt: str | None
    truncate: bool | None
    dimensions: Dimensions | None


class _JsonLines(Framing):
    stream_type = b"application/x-ndjson"

    def error_body(self, refusal: Refusal) -> Json:
        return {"error": refusal.message}

    def error_event(self, refusal: Refusal) -> bytes:
        return encode(self.error_body(refusal)) + b"\n"


OLLAMA = _JsonLines()


def parse(route: str, body: Json) -> Call | None:
    """None for a request without a prompt, which only loads or unloads its model."""
    if route == "/api/chat":
        check(body, _Chat)
        messages = body.get("messages")
        return _ChatCall(body, _messages(messages), is_chat_route=True) if messages else None
    check(body, _Generate)
    for name in ("template", "context"):
        if body.get(name):
            raise Refusal(400, f"tightfit does not take `{name}`. Use /api/chat, or `raw`.")
    if not (body.get("prompt") or body.get("images") or body.get("suffix")):
        return None
    if body.get("raw") or body.get("suffix"):
        return _RawCall(body)
    said = {"role": "user", "content": body.get("prompt"), "images": body.get("images")}
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    return _ChatCall(body, _messages([*system, said]), is_chat_route=False)


def keep_alive_of(body: Json) -> float | None:
    """Seconds, from a number or from a duration as Go writes it. Below zero means for ever."""
    if (given := body.get("keep_alive")) in (None, ""):
        return None
    text = str(given).strip()
    with suppress(ValueError):
        return math.inf if not (seconds := float(text)) >= 0 else seconds
    if not text.lstrip("+-") or _DURATION.sub("", text.lstrip("+-")):
        raise Refusal(400, f"keep_alive {text[:50]!r} is not a length of time. Write it like 5m.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))
    return math.inf if text.startswith("-") and seconds else seconds


def unread_options(body: Json) -> list[str]:
    """Return the options that say how to load a model, which the plan decides here."""
    given = (name for name, value in (body.get("options") or {}).items() if value is not None)
    unread = (name for name in given if name not in (*_OPTIONS, "num_predict", "num_ctx"))
    return sorted({name if re.fullmatch(r"\w{1,30}", name, re.A) else "others" for name in unread})


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class AnswerLines:
    """The lines of one answer."""

    def __init__(self, body: Json, is_chat_route: bool) -> None:
        self.model, self._is_chat_route = body.get("model") or "", is_chat_route
        self._started = time.monotonic()

    def line(self, text: str = "", thinking: str = "", calls: Any = (), **more: Any) -> bytes:
        extras = {
            name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value
        }
        message = {"message": {"role": "assistant", "content": text, **extras}}
        said = message if self._is_chat_route else {"response": text, **extras}
        head = {"model": self.model, "created_at": timestamp(time.time())}
        given = {name: value for name, value in more.items() if value is not None}
        return encode({**head, **said, "done": False, **given}) + b"\n"

    def ending(self, timings: Json, is_cut_off: bool) -> Json:
        total = round(1e9 * (time.monotonic() - self._started))
        reading, writing = (round(1e6 * timings.get(f"{n}_ms", 0)) for n in ("prompt", "predicted"))
        return {
            "done": True,
            "done_reason": "length" if is_cut_off else "stop",
            "total_duration": total,
            "load_duration": max(total - reading - writing, 0),
            "prompt_eval_count": timings.get("cache_n", 0) + timings.get("prompt_n", 0),
            "prompt_eval_duration": reading,
            "eval_count": timings.get("predicted_n", 0),
            "eval_duration": writing,
            "timings": timings,
        }


class _ChatCall(TranscribedCall):
    def __init__(self, body: Json, messages: list[Json], is_chat_route: bool) -> None:
        chat = _sampling(body) | {"messages": messages}
        chat |= {
            name: body[name] for name in ("tools", "logprobs", "top_logprobs") if body.get(name)
        }
        if schema := _schema(body):
            chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if (think := body.get("think")) is not None:
            chat["enable_thinking" if isinstance(think, bool) else "reasoning_effort"] = think
        super().__init__(chat)
        self.keep_alive, self._lines = keep_alive_of(body), AnswerLines(body, is_chat_route)

    def filler(self) -> bytes:
        return self._lines.line() if self.streams else b" "

    def finish(self) -> bytes:
        """A tool call goes out whole, since its arguments are an object."""
        choice = self.choices[0]
        ending = self._lines.ending(self.timings, choice.finish_reason == "length")
        calls = self._calls()
        if self.streams:
            return (self._lines.line(calls=calls) if calls else b"") + self._lines.line(**ending)
        ending["logprobs"] = (choice.logprobs or {}).get("content")
        return self._lines.line(choice.joined("text"), choice.joined("reasoning"), calls, **ending)

    def _events(self, chunk: Json, growth: list[tuple[Part, str]]) -> bytes:
        text, thinking = (
            "".join(new for part, new in growth if part.kind == kind)
            for kind in ("text", "reasoning")
        )
        logprobs = (self.choices[0].logprobs or {}).get("content") if chunk["choices"] else None
        return self._lines.line(text, thinking, logprobs=logprobs) if text or thinking else b""

    def _calls(self) -> list[Json]:
        calls: list[Json] = []
        for part in (each for each in self.choices[0].parts if each.kind == "tool"):
            with suppress(ValueError):  # it was cut off, which `done_reason` tells
                arguments = json.loads(part.text or "{}")
                function = {"index": len(calls), "name": part.name, "arguments": arguments}
                calls.append({"id": part.id, "function": function})
        return calls


class _RawCall(Call):
    """A prompt that no template is applied to, or a gap in code to fill."""

    def __init__(self, body: Json) -> None:
        if body.get("images"):
            raise Refusal(400, "Pictures need the model's template. Leave out `raw` and `suffix`.")
        request, prompt = _sampling(body), body.get("prompt") or ""
        if schema := _schema(body):
            request["json_schema"] = schema
        if body.get("logprobs"):
            request["n_probs"] = body.get("top_logprobs") or 1
        if suffix := body.get("suffix"):
            request |= {"input_prefix": prompt, "input_suffix": suffix}
        else:
            request["prompt"] = prompt
        super().__init__("/infill" if suffix else "/completion", request, request["stream"])
        self.keep_alive, self._lines = keep_alive_of(body), AnswerLines(body, is_chat_route=False)
        self._last: Json = {}

    def filler(self) -> bytes:
        return self._lines.line() if self.streams else b" "

    def take(self, chunk: Any) -> bytes:
        self._note_timings(chunk)
        self._last = chunk
        return self._line() if self.streams and not chunk.get("stop") else b""

    def finish(self) -> bytes:
        return self._line(
            **self._lines.ending(self.timings, self._last.get("stop_type") == "limit")
        )

    def _line(self, **more: Any) -> bytes:
        logprobs = self._last.get("completion_probabilities")
        return self._lines.line(self._last.get("content", ""), logprobs=logprobs, **more)


class EmbedCall(EmbeddingCall):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.truncates, self.keep_alive = body.get("truncate") is not False, keep_alive_of(body)
        self._started = time.monotonic()

    def answer(self, model: str) -> bytes:
        total = round(1e9 * (time.monotonic() - self._started))
        counts = {"total_duration": total, "prompt_eval_count": self.tokens}
        vectors = [as_json(each) for each in self.vectors]
        return msgspec.json.encode({"model": self.model or model, "embeddings": vectors, **counts})

    def _read(self, body: Json) -> list[Input]:
        check(body, _Embed)
        given = body.get("input") or body.get("prompt") or []
        return [given] if isinstance(given, str) else list(given)


class OlderEmbedCall(EmbedCall):
    """`/api/embeddings`, which takes one `prompt`."""

    def answer(self, model: str) -> bytes:
        return msgspec.json.encode({"embedding": as_json(self.vectors[0]) if self.vectors else []})


def _sampling(body: Json) -> Json:
    options = {
        name: value for name, value in (body.get("options") or {}).items() if value is not None
    }
    request = {target: options[name] for name, target in _OPTIONS.items() if name in options}
    if options.get("num_predict", -1) > 0:  # Ollama has three words for no limit
        request["max_tokens"] = options["num_predict"]
    return request | {"model": body.get("model"), "stream": body.get("stream") is not False}


def _schema(body: Json) -> Json | None:
    return {"type": "object"} if body.get("format") == "json" else body.get("format") or None


def _messages(given: list[Json]) -> list[Json]:
    """Ollama's calls may have no ids. Ours are numbered, so each turn renders the earlier alike."""
    messages, numbers = [], count(1)
    unanswered: list[Json] = []
    for each in given:
        pictures = [
            image_part(data if data.startswith("data:") else _data_url(data))
            for data in each.get("images") or ()
        ]
        message = {"role": each["role"].lower()}
        message["content"] = content_of([*pictures, text_part(each.get("content") or "")])
        if each.get("thinking"):
            message["reasoning_content"] = each["thinking"]
        if calls := each.get("tool_calls"):
            message["tool_calls"] = [_call(call, f"call{next(numbers):05}") for call in calls]
            unanswered = list(message["tool_calls"])
        if message["role"] == "tool":
            message |= _answered(each, unanswered)
        messages.append(message)
    return messages


def _data_url(data: str) -> str:
    return f"data:image/{_PICTURE_TYPES.get(data[:4], 'png')};base64,{''.join(data.split())}"


def _call(call: Json, default_id: str) -> Json:
    arguments = call["function"].get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return tool_call(call.get("id") or default_id, call["function"]["name"], text)


def _answered(result: Json, unanswered: list[Json]) -> Json:
    """Match a result to its call: by id, else by name, else by order."""
    id, name = result.get("tool_call_id"), result.get("tool_name")
    if not unanswered:
        return {key: value for key, value in (("tool_call_id", id), ("name", name)) if value}
    call = min(unanswered, key=lambda call: (call["id"] != id, call["function"]["name"] != name))
    unanswered.remove(call)
    return {"tool_call_id": call["id"], "name": call["function"]["name"]}

"""Chat completions in llama.cpp's terms, to and from NInfer's."""

import time
from collections.abc import Sequence
from dataclasses import replace

from tightfit.engine.api import Api, Exchange, Json
from tightfit.engine.failures import EngineFailure
from tightfit.ninfer.counting import as_messages
from tightfit.ninfer.failures import diagnose
from tightfit.ninfer.request_log import RequestLog, timings_from
from tightfit.settings import Settings
from tightfit.templates.rules import ROLES, Rules

_ROUTES = (
    *("/v1/models", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/chat/completions/input_tokens", "/v1/responses/input_tokens"),
    "/v1/messages/count_tokens",
)
_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")
_ONLY_LLAMA_CPP = ("timings_per_token", "id_slot", "cache_prompt", "verbose", "response_fields")
# NInfer renders no prompt to probe. It has Qwen's template built in, behind a stricter route.
_RULES = Rules(
    first_roles=frozenset({"system"}),
    several_first=False,
    later_roles=frozenset(),
    any_role=False,
    without_question=frozenset(),
    text_arguments=False,
    any_json_arguments=False,
    missing_ids=False,
    longest_name=64,
    media_roles=frozenset({"user"}),
    list_roles=ROLES - {"tool"},
    efforts=frozenset({"none", "low", "medium", "xhigh"}),
    json_formats=False,
)
_PICTURES_AND_VIDEOS = frozenset({"image_url", "video_url"})
_LOG_SECONDS = 2
_WAYS_OUT = {
    "slice range out of bounds": "NInfer v1.5 can fail so when a prompt is repeated exactly and it "
    "drafts two tokens or more. Change the prompt, or start with --spec-draft-n-max 1.",
}


class NinferApi(Api):
    name = "NInfer"
    request_log: RequestLog

    def __init__(self, alias: str, settings: Settings) -> None:
        self._alias, self._settings, self.request_log = alias, settings, RequestLog()
        self.rules = replace(_RULES, media=_PICTURES_AND_VIDEOS) if settings.vision else _RULES

    def route(self, path: str) -> str | None:
        return next((route for route in _ROUTES if route in (path, f"/v1{path}")), None)

    def exchange(self, request: Json) -> Exchange:
        chat = {name: value for name, value in request.items() if name not in _ONLY_LLAMA_CPP}
        limit = next((n for n in [chat.pop(name, None) for name in _LIMITS] if n is not None), -1)
        # Left to itself, NInfer ends an answer at 8,192 tokens.
        unlimited = self._settings.max_tokens or self._settings.context
        chat["max_tokens"] = unlimited if limit == -1 else limit
        if chat.get("seed") == -1:  # llama.cpp's word for a random one
            del chat["seed"]
        options = chat.get("stream_options")
        wants_usage = isinstance(options, dict) and options.get("include_usage") is True
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
        return _TimedExchange(self.addressed(_thinking(chat)), self.request_log, wants_usage)

    def counting(self, chat: Json) -> tuple[str, Json]:
        return "/v1/messages/count_tokens", self.addressed(as_messages(chat))

    def addressed(self, request: Json) -> Json:
        return request | {"model": self._alias}

    def blames_request(self, message: str) -> bool:
        return False

    def explain(self, message: str) -> str:
        return "\n".join([message, *(way for sign, way in _WAYS_OUT.items() if sign in message)])

    def diagnose(self, log: Sequence[str], exit_status: int | None) -> EngineFailure:
        return diagnose(log, exit_status)


def _thinking(chat: Json) -> Json:
    """NInfer takes these at the top level, and refuses an effort that comes with thinking off."""
    arguments = dict(chat.pop("chat_template_kwargs", None) or {})
    enabled, effort = (arguments.pop(k, None) for k in ("enable_thinking", "reasoning_effort"))
    budget = chat.pop("thinking_budget_tokens", 0)
    fields: Json = {"enable_thinking": enabled, "chat_template_kwargs": arguments or None}
    if enabled is not False:
        fields["reasoning_effort"] = effort
        fields["reasoning_budget"] = budget if budget > 0 else None
    return chat | {name: value for name, value in fields.items() if value is not None}


class _TimedExchange(Exchange):
    """The first chunk waits for the first token, and the last for the request's timings."""

    def __init__(self, request: Json, log: RequestLog, wants_usage: bool) -> None:
        super().__init__(request)
        self._log, self._wants_usage = log, wants_usage
        self._usage: Json = {}
        self._sent, self._first_token = time.monotonic(), 0.0

    def take(self, chunk: Json) -> list[Json]:
        self._usage = chunk.pop("usage", None) or self._usage
        if not chunk["choices"]:
            self.held += [chunk | {"usage": self._usage}] * self._wants_usage
            return []
        self.held.append(chunk)
        choice = chunk["choices"][0]
        has_tokens = any(text for name, text in choice["delta"].items() if name != "role")
        if choice["finish_reason"] or not has_tokens:
            return []
        self._first_token = self._first_token or time.monotonic()
        ready, self.held = self.held, []
        return ready

    def finish(self) -> list[Json]:
        if not self._usage:
            return self.held
        prompt, completion = self._usage["prompt_tokens"], self._usage["completion_tokens"]
        now = time.monotonic()
        first = self._first_token or now
        by_the_clock = timings_from(0, prompt, first - self._sent, completion, now - first)
        timings = self._log.timings_of(prompt, completion, _LOG_SECONDS) or by_the_clock
        return [chunk | {"timings": timings} for chunk in self.held]

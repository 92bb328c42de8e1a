"""A request's prompt as tokens, for matching it against saved conversations."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tightfit.conversations.lineage import Lineage, lineage_of
from tightfit.conversations.tokens import Tokens, as_tokens, common_prefix
from tightfit.engine.client import EngineClient, EngineRefusal
from tightfit.templates.content import text_part, with_parts

FEWEST_TOKENS = 64  # fewer are computed about as fast as a state is written and read
# A request's field: the characters at the end of its last message that follow a document.
QUESTION_LENGTH = "question_length"
_TITLE_CHARACTERS = 100
_WORTH_COUNTING = 1024  # characters


@dataclass(frozen=True)
class Prompt:
    title: str = ""
    tokens: Tokens | None = None  # None if it is too short to look for, or not one prompt
    has_media: bool = False
    keep: bool = True  # whether its state may be saved and restored
    chat: dict[str, Any] | None = None  # the request that the tokens came from
    lineage: Lineage = field(default_factory=Lineage)
    tools: list[Any] | None = None  # those that the model may call
    is_short: bool = False
    question_length: int = 0


async def chat_prompt(engine: EngineClient, request: dict[str, Any], always: bool) -> Prompt:
    """A short prompt is tokenised only with `always`."""
    messages = [with_parts(message, _as_text) for message in request["messages"]]
    has_media = messages != request["messages"]
    chat = request | {"messages": messages}
    is_short = not request.get("tools") and sum(len(_text(m)) for m in messages) < FEWEST_TOKENS
    tokens = None if is_short and not always else await chat_tokens(engine, chat)
    tools = None if request.get("tool_choice") == "none" else request.get("tools")
    keep, lineage = _wants_cache(request), lineage_of(messages)
    return Prompt(title_of(request), tokens, has_media, keep, chat, lineage, tools, is_short)


async def rough_length(engine: EngineClient, request: dict[str, Any]) -> int:
    """From an engine that shows no tokens. It counts the text, without the template or pictures."""
    tools = [json.dumps(request["tools"], ensure_ascii=False)] if request.get("tools") else []
    text = "\n".join([*map(_text, request["messages"]), *tools])
    with suppress(EngineRefusal):
        return await engine.count_tokens(text) if len(text) >= _WORTH_COUNTING else 0
    return 0


async def raw_prompt(engine: EngineClient, request: dict[str, Any], always: bool) -> Prompt:
    prompt, tokens = request.get("prompt"), None
    if not is_one_text(prompt):
        return Prompt(title_of(request), keep=False)
    assert prompt
    if isinstance(prompt, list) and all(type(each) is int for each in prompt):
        with suppress(OverflowError):
            tokens = as_tokens(prompt)
    elif always or isinstance(prompt, list) or len(prompt) >= FEWEST_TOKENS:
        with suppress(EngineRefusal):
            tokens = as_tokens(await engine.tokenize(prompt))
    is_short = len(prompt) < FEWEST_TOKENS
    return Prompt(title_of(request), tokens, keep=_wants_cache(request), is_short=is_short)


def is_one_text(prompt: object) -> bool:
    """The engine takes a list with a token in it as one prompt, and any other as several."""
    if isinstance(prompt, list):
        return any(type(each) is int for each in prompt)
    return isinstance(prompt, str) and bool(prompt)


async def opening_length(engine: EngineClient, prompt: Prompt) -> int:
    """The tokens of the system prompt and the tools, which other conversations may share."""
    if not (prompt.chat and prompt.tokens):
        return 0
    messages = prompt.chat["messages"]
    first = next((i for i, each in enumerate(messages) if each.get("role") == "user"), 0)
    other = [*messages[:first], {"role": "user", "content": "\ue000"}]
    tokens = await chat_tokens(engine, prompt.chat | {"messages": other})
    return common_prefix(prompt.tokens, tokens) if tokens else 0


async def document_length(engine: EngineClient, prompt: Prompt) -> int:
    """Count the tokens before the question, which other questions on the document will share."""
    if not (prompt.question_length and prompt.chat and prompt.tokens) or prompt.has_media:
        return 0
    *earlier, last = prompt.chat["messages"]
    other = last | {"content": _text(last)[: -prompt.question_length] + "\ue000"}
    tokens = await chat_tokens(engine, prompt.chat | {"messages": [*earlier, other]})
    return common_prefix(prompt.tokens, tokens) if tokens else 0


def title_of(request: dict[str, Any]) -> str:
    """The start of the last thing that the user said."""
    text = request.get("prompt")
    if isinstance(messages := request.get("messages"), list):
        said = (m for m in reversed(messages) if isinstance(m, dict) and m.get("role") == "user")
        text = _text(next(said, {}))
        text = text.rpartition("</system-reminder>")[2].strip() or text  # Claude Code's own notes
    start = " ".join(text[: 10 * _TITLE_CHARACTERS].split()) if isinstance(text, str) else ""
    return "".join(each for each in start if each.isprintable())[:_TITLE_CHARACTERS]


def _wants_cache(request: dict[str, Any]) -> bool:
    return request.get("cache_prompt") is not False


def _text(message: dict[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return " ".join(text for text in texts if isinstance(text, str))


def _as_text(part: dict[str, Any]) -> dict[str, Any]:
    """Only the engine knows a picture's tokens. Its digest matches just when they would."""
    if part["type"] == "text":
        return part
    return text_part(hashlib.sha256(json.dumps(part).encode()).hexdigest())


async def chat_tokens(engine: EngineClient, chat: dict[str, Any]) -> Tokens | None:
    """None for a request that the engine refuses. It will say why when it is asked to answer."""
    with suppress(EngineRefusal):
        return as_tokens(await engine.tokenize(await engine.apply_template(chat)))
    return None

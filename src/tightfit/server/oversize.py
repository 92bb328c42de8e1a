"""Refuse a prompt that is far too long before the engine spends memory on it.

The engine takes about 125 bytes for each byte that it tokenises, which no plan has room for.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tightfit.engine.api import Json
from tightfit.engine.client import EngineClient, EngineRefusal
from tightfit.server.pictures import MEDIA_PARTS
from tightfit.server.refusal import Refusal
from tightfit.units import KiB, MiB, format_size

_USUAL_BYTES_PER_TOKEN, MOST_BYTES_PER_TOKEN = 6, 24
_PIECE = 16 * KiB  # characters
_MEDIA = (*MEDIA_PARTS, "source", "multimodal_data")


def largest_text(context: int) -> int:
    return max(MOST_BYTES_PER_TOKEN * context, MiB)


def check_size(request: Json, context: int) -> None:
    if (size := sum(map(_size, _leaves(request, _MEDIA)))) > largest_text(context):
        raise Refusal(
            413,
            f"The request has {format_size(size)} of text. With a context of {context:,} tokens it "
            f"may have {format_size(largest_text(context))}. Shorten it, or raise --context.",
        )


async def check_prompt(engine: EngineClient, request: Json, context: int) -> None:
    """Count a long prompt piece by piece, and stop as soon as it is past the context."""
    texts = _texts(request)
    size = sum(map(_size, texts))
    if size > max(_USUAL_BYTES_PER_TOKEN * context, _PIECE) and engine.has("/tokenize"):
        text, count = "\n".join(texts), -len(texts)
        for start in range(0, len(text), _PIECE):
            with suppress(EngineRefusal):
                # A cut may split a token.
                count += len(await engine.tokenize(text[start : start + _PIECE], False)) - 2
            if count > context:
                raise _too_long(count * len(text) // min(start + _PIECE, len(text)), context)
    check_size(request, context)


def _too_long(tokens: int, context: int) -> Refusal:
    """In the engine's words and fields, by which clients know it."""
    return Refusal(
        400,
        f"request (about {tokens} tokens) exceeds the available context size ({context} tokens). "
        "Shorten it, or raise --context.",
        {"type": "exceed_context_size_error", "n_prompt_tokens": tokens, "n_ctx": context},
    )


def _texts(request: Json) -> list[str]:
    """Return only what is sure to be in the prompt. A template may cut the earlier answers."""
    said: list[Any] = [request.get("prompt")]
    for message in messages if isinstance(messages := request.get("messages"), list) else ():
        is_kept = isinstance(message, dict) and message.get("role") != "assistant"
        content = message.get("content") if is_kept else None
        parts = content if isinstance(content, list) else [{"text": content}]
        said += [part.get("text") for part in parts if isinstance(part, dict)]
    return [text for text in said if isinstance(text, str)]


def _leaves(value: Any, skipped: tuple[str, ...]) -> Iterator[Any]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from () if name in skipped else _leaves(each, skipped)
    elif isinstance(value, list) and value and type(value[0]) is int:
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, skipped)
    else:
        yield value


def _size(leaf: Any) -> int:
    if isinstance(leaf, str):
        return len(leaf) if leaf.isascii() else len(leaf.encode())
    return 4 * len(leaf) if isinstance(leaf, list) else 4

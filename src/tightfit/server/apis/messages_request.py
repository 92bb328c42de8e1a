"""A request to Anthropic's Messages API, as a chat completion's."""

import json
import re
from collections.abc import Iterator
from typing import Any, Required, TypedDict

from tightfit.server.apis.call import Json
from tightfit.server.apis.chat import content_of, function_tool, image_part, text_part, tool_call
from tightfit.server.apis.validation import Typed, check, check_each
from tightfit.server.refusal import Refusal

_TRANSLATED = ("system", "tools", "tool_choice", "stop_sequences", "metadata", "output_config")
_SAYS_HOW_TO_THINK = ("thinking", "enable_thinking", "chat_template_kwargs", "reasoning_effort")
# Claude Code starts its system prompt with this, which would make every request a new conversation.
_CHANGING_STAMP = re.compile(r"^x-anthropic-billing-header:(\s*\w+=[^;\s]*;)*\s*")


class _Text(TypedDict):
    text: str


class _Message(TypedDict):
    role: str
    content: str | list[Typed] | None


class _Tool(TypedDict):
    name: str


class _Output(TypedDict, total=False):
    format: Json | None


class _Request(TypedDict, total=False):
    messages: Required[list[_Message]]
    system: str | list[_Text] | None
    tools: list[Json] | None
    tool_choice: Typed | None
    output_config: _Output | None
    output_format: Json | None


class _Media(TypedDict):
    source: Typed


class _Thinking(TypedDict):
    thinking: str


class _ToolUse(TypedDict):
    id: str
    name: str
    input: Any


class _ToolResult(TypedDict, total=False):
    tool_use_id: Required[str]
    content: str | list[Typed] | None


class _Url(TypedDict):
    url: str


class _Data(TypedDict):
    data: str


class _Encoded(_Data):
    media_type: str


_BLOCKS: dict[str, Any] = {
    "text": _Text,
    "image": _Media,
    "document": _Media,
    "thinking": _Thinking,
}
_BLOCKS |= {"tool_use": _ToolUse, "tool_result": _ToolResult}


def messages_to_chat(body: Json) -> Json:
    check(body, _Request)
    for index, message in enumerate(body["messages"]):
        check_each(message["content"], _BLOCKS, f"messages[{index}].content")
    chat = {name: value for name, value in body.items() if name not in _TRANSLATED}
    chat["messages"] = [each for message in body["messages"] for each in _messages(message)]
    if system := [_CHANGING_STAMP.sub("", b["text"]) for b in _blocks(body.get("system"))]:
        chat["messages"].insert(0, {"role": "system", "content": "\n".join(system)})
    # Tools without a schema are those that Anthropic's own servers run.
    if tools := [tool for tool in body.get("tools") or () if "input_schema" in tool]:
        check(tools, list[_Tool], "tools")
        chat["tools"] = [
            function_tool(tool["name"], tool.get("description"), tool["input_schema"])
            for tool in tools
        ]
        chat |= _tool_choice(body.get("tool_choice") or {"type": "auto"})
    if stops := body.get("stop_sequences"):
        chat |= {"stop": stops, "verbose": True, "response_fields": ["stopping_word"]}
    config = body.get("output_config") or {}
    if schema := (config.get("format") or body.get("output_format") or {}).get("schema"):
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if not any(body.get(name) is not None for name in _SAYS_HOW_TO_THINK):
        chat["enable_thinking"] = False  # these clients expect the text in the first block
    elif effort := config.get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _tool_choice(choice: Json) -> Json:
    named = {"type": "function", "function": {"name": choice.get("name")}}
    fields: Json = {"tool_choice": {"any": "required", "tool": named}.get(choice["type"], "auto")}
    if choice["type"] == "none":
        fields["tool_choice"] = "none"
    if choice.get("disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    return fields


def _messages(message: Json) -> Iterator[Json]:
    blocks = _blocks(message["content"])

    def of_type(kind: str) -> list[Json]:
        return [block for block in blocks if block["type"] == kind]

    for result in of_type("tool_result"):
        check_each(result.get("content"), _BLOCKS, "tool_result.content")
        content = content_of(_parts(_blocks(result.get("content"))))
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": content}
    extras = {
        "reasoning_content": "".join(block["thinking"] for block in of_type("thinking")),
        "tool_calls": [
            tool_call(use["id"], use["name"], json.dumps(use["input"], ensure_ascii=False))
            for use in of_type("tool_use")
        ],
    }
    parts, extras = _parts(blocks), {name: value for name, value in extras.items() if value}
    if parts or extras:
        yield {"role": message["role"], "content": content_of(parts), **extras}


def _blocks(content: Any) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else list(content or ())


def _parts(blocks: list[Json]) -> list[Json]:
    return [_part(block) for block in blocks if block["type"] in ("text", "image", "document")]


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return text_part(block["text"])
    source = block["source"]
    if source["type"] == "text":
        check(source, _Data, "source")
        return text_part(source["data"])
    if block["type"] == "document" or source["type"] == "file":
        raise Refusal(400, "The engine cannot read files or PDFs. Send their text, or pictures.")
    if source["type"] == "url":
        check(source, _Url, "source")
        return image_part(source["url"])
    check(source, _Encoded, "source")
    return image_part(f"data:{source['media_type']};base64,{source['data']}")

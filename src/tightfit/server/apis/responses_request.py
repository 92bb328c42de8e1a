"""A request to OpenAI's Responses API, as a chat completion's."""

from typing import Any, Required, TypedDict

from tightfit.server.apis.call import Json
from tightfit.server.apis.chat import content_of, function_tool, image_part, text_part, tool_call
from tightfit.server.apis.validation import Typed, check, check_each
from tightfit.server.refusal import Refusal

_TRANSLATED = ("input", "instructions", "tools", "tool_choice", "text", "max_output_tokens")
_STATELESS = "tightfit stores no responses. Send the whole conversation as `input`."


class _Item(TypedDict, total=False):
    type: str


class _TextOptions(TypedDict, total=False):
    format: Typed | None


class _Request(TypedDict, total=False):
    input: Required[str | list[_Item]]
    instructions: str | None
    tools: list[Typed] | None
    text: _TextOptions | None


class _Function(TypedDict):
    name: str


class _Text(TypedDict):
    text: str


class _Refusal(TypedDict):
    refusal: str


class _Message(TypedDict):
    role: str
    content: str | list[Typed]


class _Reasoning(TypedDict, total=False):
    content: list[_Text] | None


class _FunctionCall(TypedDict):
    call_id: str
    name: str
    arguments: Any


class _FunctionOutput(TypedDict):
    call_id: str
    output: str | list[Typed]


_ITEMS: dict[str, Any] = {"message": _Message, "reasoning": _Reasoning}
_ITEMS |= {"function_call": _FunctionCall, "function_call_output": _FunctionOutput}


def responses_to_chat(body: Json) -> Json:
    check(body, _Request)
    check_each(body.get("tools"), {"function": _Function}, "tools")
    if body.get("previous_response_id") or body.get("conversation"):
        raise Refusal(400, _STATELESS)
    chat = {name: value for name, value in body.items() if name not in _TRANSLATED}
    chat.pop("top_logprobs", None)
    items = body["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    items = [{"type": "message"} | item for item in items]
    check_each(items, _ITEMS, "input")
    if instructions := body.get("instructions"):
        items.insert(0, {"type": "message", "role": "system", "content": instructions})
    chat["messages"] = []
    for item in items:
        _append(chat["messages"], _message(item))
    # The engine can call no other kind.
    if tools := [tool for tool in body.get("tools") or () if tool["type"] == "function"]:
        chat["tools"] = [
            function_tool(tool["name"], tool.get("description"), tool.get("parameters"))
            for tool in tools
        ]
        choice: Any = body.get("tool_choice") or "auto"
        named = isinstance(choice, dict) and "name" in choice
        chat["tool_choice"] = {"function": {"name": choice["name"]}} if named else choice
    if (limit := body.get("max_output_tokens")) is not None:
        chat["max_tokens"] = limit
    if form := (body.get("text") or {}).get("format"):
        chat["response_format"] = {"type": form["type"], "json_schema": form}
    return chat


def _message(item: Json) -> Json:
    match item["type"]:
        case "message":
            role = "system" if item["role"] == "developer" else item["role"]
            return {"role": role, "content": _content(item["content"])}
        case "reasoning":
            text = "".join(part["text"] for part in item.get("content") or ())
            return {"role": "assistant", "content": "", "reasoning_content": text}
        case "function_call":
            call = tool_call(item["call_id"], item["name"], item["arguments"])
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            content = _content(item["output"])
            return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
        case "item_reference":
            raise Refusal(400, _STATELESS)
        case other:
            raise Refusal(400, f"The engine cannot take an input of type {other!r}. Leave it out.")


def _append(messages: list[Json], message: Json) -> None:
    """A turn's items make one message, and many templates take only one system message."""
    if (
        not messages
        or messages[-1]["role"] != message["role"]
        or message["role"] in ("user", "tool")
        or any(isinstance(each["content"], list) for each in (messages[-1], message))
    ):
        messages.append(message)
        return
    last = messages[-1]
    for name in ("content", "reasoning_content", "tool_calls"):
        if last.get(name) and message.get(name):
            last[name] += message[name] if name == "tool_calls" else "\n\n" + message[name]
        elif message.get(name):
            last[name] = message[name]


def _content(content: Any) -> str | list[Json]:
    return content if isinstance(content, str) else content_of([_part(each) for each in content])


def _part(part: Json) -> Json:
    if part["type"] == "input_image" and part.get("image_url"):
        return image_part(part["image_url"])
    if part["type"] in ("input_image", "input_file"):
        raise Refusal(400, "The engine cannot read files. Send their text, or an `image_url`.")
    refuses = part["type"] == "refusal"
    check(part, _Refusal if refuses else _Text, "content")
    return text_part(part["refusal" if refuses else "text"])

"""NInfer counts no chat completion, so a fitted one is put in the terms of its Messages route."""

import json

from tightfit.engine.api import Json
from tightfit.templates.content import parts_of, text_of


def as_messages(chat: Json) -> Json:
    """Return the Messages request that has the same prompt as a fitted chat."""
    request: Json = {"messages": []}
    follows_result = False
    for message in chat["messages"]:
        is_result = message["role"] == "tool"
        if message["role"] == "system":
            request["system"] = text_of(message["content"])
        elif is_result and follows_result:
            request["messages"][-1]["content"] += _blocks(message)
        else:
            role = "user" if is_result else message["role"]
            request["messages"].append({"role": role, "content": _blocks(message) or ""})
        follows_result = is_result
    if tools := [tool["function"] for tool in chat.get("tools") or () if "function" in tool]:
        request["tools"] = [
            {name: tool[name] for name in ("name", "description") if name in tool}
            | {"input_schema": tool.get("parameters") or {"type": "object"}}
            for tool in tools
        ]
    arguments = chat.get("chat_template_kwargs") or {}
    if arguments.get("enable_thinking") is False:
        request["thinking"] = {"type": "disabled"}
    elif effort := arguments.get("reasoning_effort"):
        request["output_config"] = {"effort": effort}
    return request


def _blocks(message: Json) -> list[Json]:
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return [{"type": "tool_result", **result}]
    thought = message.get("reasoning_content")
    return [
        *([{"type": "thinking", "thinking": thought, "signature": ""}] if thought else ()),
        *map(_block, parts_of(message["content"])),
        *map(_tool_use, message.get("tool_calls", ())),
    ]


def _block(part: Json) -> Json:
    if part["type"] != "image_url":
        return part
    url = part["image_url"]["url"]
    head, _, data = url.removeprefix("data:").partition(";base64,")
    source = {"type": "base64", "media_type": head, "data": data}
    return {"type": "image", "source": source if data else {"type": "url", "url": url}}


def _tool_use(call: Json) -> Json:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}

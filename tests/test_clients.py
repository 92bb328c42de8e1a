"""The official clients against Granite. They validate every answer strictly."""

import json

import anthropic
import openai
import pydantic
import pytest

from support.command import serving, tightfit
from support.talk import TOOL_TEMPLATE

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris? Use the tool."}]
FORECAST = "Snow, 17 degrees below zero."
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_weather", "description": "The weather in a city."}
both_ways = pytest.mark.parametrize("stream", [False, True])


class Capital(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server(granite):
    with serving(
        granite, "--context", "2k", "--temp", "0", "-n", "80", "--chat-template-file", TOOL_TEMPLATE
    ) as up:
        yield up


@pytest.fixture
def gpt(server):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


@pytest.fixture
def claude(server):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, **options)


def chat(client, stream, **request):
    if not stream:
        return client.chat.completions.parse(model="any", **request)
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="any", stream_options=usage, **request) as events:
        return events.get_final_completion()


def respond(client, stream, **request):
    if not stream:
        return client.responses.parse(model="any", **request)
    with client.responses.stream(model="any", **request) as events:
        texts = [each.delta for each in events if each.type == "response.output_text.delta"]
        assert "".join(texts) == events.get_final_response().output_text
        return events.get_final_response()


def message(client, stream, **request):
    if not stream:
        return client.messages.create(model="any", max_tokens=80, **request)
    with client.messages.stream(model="any", max_tokens=80, **request) as events:
        return events.get_final_message()


@both_ways
def test_chat(gpt, stream):
    answer = chat(gpt, stream, messages=QUESTION)
    assert "Paris" in answer.choices[0].message.content
    assert answer.usage.total_tokens > answer.usage.prompt_tokens > 10
    parsed = chat(gpt, stream, messages=QUESTION, response_format=Capital)
    assert parsed.choices[0].message.parsed.city == "Paris"


@both_ways
def test_chat_with_a_tool(gpt, stream):
    tools = [{"type": "function", "function": TOOL | {"parameters": CITY, "strict": True}}]
    named = {"type": "function", "function": {"name": "get_weather"}}
    (choice,) = chat(gpt, stream, messages=WEATHER, tools=tools, tool_choice=named).choices
    call = choice.message.tool_calls[0]
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    history = [*WEATHER, choice.message, result]
    assert "17" in chat(gpt, stream, messages=history, tools=tools).choices[0].message.content


def test_chat_with_probabilities(gpt):
    request = {"model": "any", "messages": QUESTION, "max_tokens": 3}
    (choice,) = gpt.chat.completions.create(logprobs=True, top_logprobs=2, **request).choices
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content


@both_ways
def test_responses(gpt, stream):
    answer = respond(gpt, stream, input=QUESTION[0]["content"], instructions="Be brief.")
    assert "Paris" in answer.output_text
    assert respond(gpt, stream, input=QUESTION, text_format=Capital).output_parsed.city == "Paris"


@both_ways
def test_responses_with_a_tool(gpt, stream):
    tools = [TOOL | {"type": "function", "parameters": CITY, "strict": True}]
    call = respond(gpt, stream, input=WEATHER, tools=tools, tool_choice="required").output[-1]
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    assert "17" in respond(gpt, stream, input=[*WEATHER, call, result], tools=tools).output_text


@both_ways
def test_messages(claude, stream):
    answer = message(claude, stream, messages=QUESTION, system="Be brief.")
    assert ("Paris" in answer.content[0].text, answer.stop_reason) == (True, "end_turn")
    counted = claude.messages.count_tokens(model="any", messages=QUESTION, system="Be brief.")
    assert counted.input_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    cut = message(claude, stream, messages=QUESTION, stop_sequences=["Paris"])
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", "Paris")
    config = {"format": {"type": "json_schema", "schema": CITY}}
    (block,) = message(claude, stream, messages=QUESTION, output_config=config).content
    assert json.loads(block.text) == {"city": "Paris"}


@both_ways
def test_messages_with_a_tool(claude, stream):
    tools = [TOOL | {"input_schema": CITY}]
    answer = message(claude, stream, messages=WEATHER, tools=tools, tool_choice={"type": "any"})
    use = answer.content[-1]
    assert (answer.stop_reason, use.name, use.input) == (
        "tool_use",
        TOOL["name"],
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": use.id, "content": FORECAST}
    turns = [
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": [result]},
    ]
    assert "17" in message(claude, stream, messages=WEATHER + turns, tools=tools).content[0].text


@both_ways
def test_a_prompt_beyond_the_context_is_an_error_of_each_client(gpt, claude, stream):
    long = [{"role": "user", "content": "word " * 3000}]
    with pytest.raises(openai.BadRequestError, match="context size"):
        chat(gpt, stream, messages=long)
    with pytest.raises(anthropic.BadRequestError, match="context size"):
        message(claude, stream, messages=long)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/chat/completions", b"[]", "must be a JSON object"),
        ("/v1/chat/completions", b"{}", "lacks the field 'messages'"),
        ("/v1/chat/completions", b'{"messages": [1]}', "list of objects"),
        ("/v1/chat/completions", b'{"messages": [], "reasoning_effort": "x"}', "one of none"),
        ("/v1/chat/completions", b'{"temperature": 1e999}', "not a finite number"),
        ("/v1/chat/completions", b'{"messages": [], "chat_template_kwargs": "ab"}', "has a type"),
        ("/v1/messages", b'{"messages": [{"role": "user", "content": 1}]}', "has a type"),
        ("/v1/responses", b'{"input": "a", "previous_response_id": "b"}', "whole conversation"),
        ("/completion", '{"prompt": "é"}'.encode("cp1252"), "not UTF-8"),
        ("/tokenize", b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", "more than 128 deep"),
        pytest.param("/completion", b'{"a":' + b"[" * 10**6, "more than 128 deep", id="abyss"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, route, body, cause):
    response = server.http.post(route, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_what_real_clients_send_is_no_bad_request(server):
    deep = b"[" * 127 + b"]" * 127
    body = b'\xef\xbb\xbf{"prompt": "cut \\ud83d", "n_predict": 1, "unknown": ' + deep + b"}"
    assert server.http.post("/completion", content=body).status_code == 200


def test_a_template_without_tool_calls_is_named(dense, tmp_path):
    with serving(dense) as server:
        tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
        request = {"messages": WEATHER, "tools": tools, "max_tokens": 1}
        assert server.http.post("/v1/chat/completions", json=request).is_success
        assert "--chat-template-file" in server.status()["warnings"][0]["message"]
    (broken := tmp_path / "broken.jinja").write_text("{% for %}", encoding="utf-8")
    for path, cause in ((broken, "cannot use the chat template"), (tmp_path / "no", "no file")):
        done = tightfit("run", dense, "Hi", "--chat-template-file", path)
        assert (done.returncode, cause in done.stderr) == (2, True)

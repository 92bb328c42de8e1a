"""Thinking means the same on every engine and in every API, and leaves room for an answer."""

import json
import os

import anthropic
import openai
import pytest

from support.command import serving, tightfit
from support.native import missing
from tightfit.server.apis.thinking import in_engine_terms, leaving_room
from tightfit.settings import Settings

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=["embedded", "build 9222"])
def server(request, tiny):
    engine = "embedded" if request.param == "embedded" else os.environ.get("TIGHTFIT_TEST_SERVER")
    if not engine:
        missing("TIGHTFIT_TEST_SERVER")
    with serving(tiny, "--context", "1k", "--engine", engine, "--vram", "0", "--temp", "0") as up:
        yield up


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, 32),
        ({"enable_thinking": True}, 32),
        ({"reasoning_effort": "high"}, 32),
        ({"reasoning_effort": "minimal", "max_tokens": 600}, 256),
        ({"reasoning_budget_tokens": 10}, 10),
        ({"thinking": {"type": "enabled", "budget_tokens": 50}}, 50),
        ({"reasoning_effort": "none"}, 0),
        ({"enable_thinking": False}, 0),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 0),
        ({"thinking": {"type": "disabled"}}, 0),
        ({"thinking_budget_tokens": 0}, 0),
    ],
)
@pytest.mark.slow
def test_chat(server, fields, budget):
    request = {"messages": HELLO, "max_tokens": 64} | fields
    answer = server.http.post("/v1/chat/completions", json=request).json()
    message, usage = answer["choices"][0]["message"], answer["usage"]
    thought = len(message.get("reasoning_content", "").split())  # a word is a token
    assert usage["completion_tokens_details"]["reasoning_tokens"] == thought
    assert max(budget - 1, 0) <= thought <= budget  # the newline after <think> counts
    assert len(message["content"].split()) >= request["max_tokens"] - budget - 1


@pytest.mark.parametrize("thinking", [{"type": "adaptive"}, {"type": "disabled"}, anthropic.omit])
def test_messages(server, thinking):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    request = {"model": "any", "messages": HELLO, "max_tokens": 64, "thinking": thinking}
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(**request)):
        *thoughts, text = message.content
        assert len(text.text.split()) >= 31
        counted = message.usage.output_tokens_details.thinking_tokens
        assert counted == sum(len(each.thinking.split()) for each in thoughts)
        assert bool(counted) == (thinking == {"type": "adaptive"})


@pytest.mark.parametrize("effort", ["none", "low"])
def test_responses(server, effort):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    request = {"input": "Hello", "max_output_tokens": 64, "reasoning": {"effort": effort}}
    *_, last = client.responses.create(model="any", stream=True, **request)
    for response in (last.response, client.responses.create(model="any", **request)):
        assert len(response.output_text.split()) >= 31
        assert response.incomplete_details.reason == "max_output_tokens"
        assert bool(response.usage.output_tokens_details.reasoning_tokens) == (effort == "low")


@pytest.mark.parametrize(
    ("fields", "context_left", "budget"),
    [
        ({"max_completion_tokens": 3000}, 9000, 1976),
        ({"max_tokens": 32_000}, 100_000, 24_000),
        ({"max_tokens": -1}, 400, 200),
        ({"reasoning_effort": "medium"}, 100_000, 4096),
        ({"max_tokens": 64, "thinking_budget_tokens": -1}, 9000, -1),
    ],
)
def test_the_room_left_for_the_answer(fields, context_left, budget):
    request = leaving_room(
        in_engine_terms(fields), context_left, Settings(), in_engine_terms(fields)
    )
    assert request["thinking_budget_tokens"] == budget


def test_run_leaves_room_too(tiny):
    answer = json.loads(tightfit("run", tiny, "Hello", "-n", "64", "--json").stdout)
    assert len(answer["content"].split()) >= 31
    assert answer["reasoning_content"]

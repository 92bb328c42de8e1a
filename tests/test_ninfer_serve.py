"""The gateway in front of NInfer, which has few of llama.cpp's routes and fields."""

import json
from itertools import count

import anthropic
import openai
import pytest

from support.command import serving
from support.ninfer import FakeNinfer, without_cards, write_model
from tightfit.ninfer.api import NinferApi
from tightfit.settings import Settings

_numbers = count()


def question(text="Hello there"):
    return [{"role": "user", "content": f"{next(_numbers)} {text}"}]


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    return FakeNinfer(tmp_path_factory.mktemp("engine"), slice_bug=True)


@pytest.fixture(scope="module")
def server(fake, folder):
    model = write_model(folder / "served.ninfer")
    flags = "--engine", fake.path, "--context", "4k", "--alias", "org/q"
    with serving(model, *flags, env=without_cards()) as up:
        yield up


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": question()} | fields)


def test_a_whole_answer_has_the_logs_timings(server):
    answer = chat(server, model="gpt-4", seed=-1, max_tokens=-1).json()
    assert answer["choices"][0]["message"]["reasoning_content"] == "hm " * 5
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (4, 17)
    assert answer["timings"]["predicted_per_second"] == pytest.approx(45 * 2.17)
    shown = server.status()["requests"][0]
    assert (shown["state"], shown["draft_acceptance"]) == ("done", 0.75)
    assert shown["decode_tps"] == pytest.approx(45 * 2.17)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_ends_with_timings_and_has_usage_only_if_asked(server, include_usage):
    response = chat(server, stream=True, stream_options={"include_usage": include_usage})
    *events, done = response.text.removesuffix("\n\n").split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    text = "".join(c["delta"].get("content", "") for each in chunks for c in each["choices"])
    assert (len(text.split()), done) == (12, "data: [DONE]")
    assert chunks[-1]["timings"]["predicted_n"] == 17
    assert [each["usage"]["total_tokens"] for each in chunks if "usage" in each] == [
        21
    ] * include_usage


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({}, {"reasoning_budget": 3072}),
        ({"max_tokens": 64}, {"reasoning_budget": 32}),
        ({"messages": question("word " * 3994)}, {"reasoning_budget": 50}),
        ({"thinking_budget_tokens": -1}, {}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"enable_thinking": False, "reasoning_effort": "low"}, {"enable_thinking": False}),
        (
            {"reasoning_effort": "minimal"},
            {"enable_thinking": True, "reasoning_effort": "low", "reasoning_budget": 256},
        ),
        (
            {"reasoning_effort": "high", "reasoning_budget": 2},
            {"enable_thinking": True, "reasoning_effort": "xhigh", "reasoning_budget": 2},
        ),
    ],
)
def test_thinking_is_put_in_ninfers_terms(server, fake, fields, sent):
    chat(server, **fields).raise_for_status()
    request = fake.requests[-1]
    assert {k: v for k, v in request.items() if "thinking" in k or "reasoning" in k} == sent


def test_messages(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    request = {"model": "any", "max_tokens": 64, "thinking": {"type": "adaptive"}}
    with client.messages.stream(messages=question(), **request) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(messages=question(), **request)):
        assert [block.type for block in message.content] == ["thinking", "text"]
        assert (message.usage.output_tokens, message.stop_reason) == (17, "end_turn")
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    called = client.messages.create(model="any", max_tokens=64, messages=question(), tools=tools)
    assert (called.content[0].input, called.stop_reason) == ({"a": 1}, "tool_use")
    assert client.messages.count_tokens(model="any", messages=question()).input_tokens == 4


def test_responses(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    *_, last = client.responses.create(model="any", input=question(), stream=True)
    for response in (last.response, client.responses.create(model="any", input=question())):
        assert len(response.output_text.split()) == 12
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    assert client.responses.input_tokens.count(model="any", input="a b").input_tokens == 3
    assert client.models.retrieve("org/q").id == "org/q"
    with pytest.raises(openai.NotFoundError, match="only org/q"):
        client.models.retrieve("other")


def test_a_tools_result_in_parts_becomes_one_text(server, fake):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    result = {"role": "tool", "tool_call_id": "call_1", "content": parts}
    chat(server, messages=[*question(), result]).raise_for_status()
    assert fake.requests[-1]["messages"][-1]["content"] == "one\ntwo"


def test_the_engines_refusals_keep_their_status_and_gain_a_way_out(server):
    refused = chat(server, messages=question("word " * 5000))
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )
    repeated = question()
    chat(server, messages=repeated).raise_for_status()
    failed = chat(server, messages=repeated, stream=True)
    assert failed.status_code == 500
    assert "--spec-draft-n-max 1" in failed.json()["error"]["message"]
    assert chat(server).json()["timings"]["predicted_n"] == 17


@pytest.mark.parametrize(
    "route", ["GET /", "GET /props", "POST /tokenize", "POST /completion", "POST /v1/completions"]
)
def test_routes_that_it_lacks(server, route):
    response = server.http.request(*route.split(), json={"prompt": "a"})
    assert response.status_code == 404
    assert f"NInfer has no {route}." in response.json()["error"]["message"]


def test_the_status_and_that_nothing_is_saved(server):
    status = server.status()
    assert server.printed.count("conversations are not saved") == 1
    assert "not saved" in status["conversations"]["stopped"]
    assert (status["plan"]["family"], status["pager"]) == ("ninfer", None)
    for path in ("/health", "/models", "/metrics", "/tightfit"):
        assert server.http.get(path).status_code == 200


def test_one_model_is_found_on_llama_cpp_too(tiny):
    with serving(tiny, "--context", "1k", "--no-conversations") as up:
        (listed,) = up.http.get("/v1/models").json()["data"]
        assert up.http.get("/v1/models/tiny").json() == listed
        assert up.http.get("/v1/models/other").status_code == 404


def test_timings_go_to_the_request_with_their_counts_else_the_clock_serves(monkeypatch):
    def timings(prompt_tokens):
        exchange = api.exchange({"messages": []})
        exchange.take({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 3}
        exchange.take({"choices": [], "usage": usage})
        return exchange.finish()[-1]["timings"]

    def done(prompt_tokens, reason="stop_token"):
        result = {"prompt_tokens": prompt_tokens, "computed_prefill_tokens": 1}
        result |= {"completion_tokens": 3, "reasoning_tokens": 0, "finish_reason": reason}
        drafts = {"drafted_tokens": 0, "accepted_tokens": 0}
        fields = {"result": result, "timings_seconds": {"prefill": 1, "decode": 0}}
        return json.dumps({"event": "request_done", "speculative": drafts, **fields})

    monkeypatch.setattr("tightfit.ninfer.api._LOG_SECONDS", 0.01)
    api = NinferApi("q", Settings())
    lines = [done(10), "not JSON", done(20), done(30, "cancelled"), done(40)[:50]]
    api.request_log.path.write_text("\n".join(lines), encoding="utf-8")
    assert [timings(count)["cache_n"] for count in (20, 10, 30, 40)] == [19, 9, 0, 0]
    with api.request_log.path.open("a", encoding="utf-8") as file:
        file.write(done(40)[50:] + "\n")
    assert timings(40)["cache_n"] == 39
    api.request_log.close()

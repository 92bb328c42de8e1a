"""Ollama's own client, against Granite and the stand-ins."""

import json
from datetime import UTC, datetime, timedelta

import ollama
import pydantic
import pytest

from support import models
from support.command import eventually, serving
from support.talk import FROM_DISK, TOOL_TEMPLATE, bitmap, kill_everything, saved, warnings, words
from tightfit.server.apis.ollama import keep_alive_of, parse

pytestmark = pytest.mark.usefixtures("fresh_home")
both_ways = pytest.mark.parametrize("stream", [False, True])
QUESTION = "What is the capital of France?"
FEW = {"num_predict": 4, "temperature": 0}


class Capital(pydantic.BaseModel):
    city: str


def get_weather(city: str):
    """The weather in a city.

    Args:
        city: Its name
    """


def asking(text, **more):
    return [{"role": "user", "content": text, **more}]


def chat(client, stream, messages, **request):
    """Returns the last response, with the whole message in it."""
    answer = client.chat("any", messages, stream=stream, **request)
    *parts, last = answer if stream else [answer]
    assert last.done and not any(each.done for each in parts)
    said = [each.message for each in (*parts, last)]
    last.message.content = "".join(each.content for each in said)
    last.message.thinking = "".join(each.thinking or "" for each in said)
    last.message.tool_calls = [call for each in said for call in each.tool_calls or ()]
    return last


def generate(client, stream, prompt, **request):
    answer = client.generate("any", prompt, stream=stream, **request)
    parts = list(answer) if stream else [answer]
    parts[-1].response = "".join(each.response for each in parts)
    return parts[-1]


@pytest.fixture(scope="module")
def real(granite):
    flags = ("--context", "2k", "--temp", "0", "-n", "80", "--chat-template-file", TOOL_TEMPLATE)
    with serving(granite, *flags, "--no-conversations") as server:
        yield ollama.Client(server.url)


@both_ways
def test_chat_and_generate(real, stream):
    answer = chat(real, stream, asking(QUESTION))
    assert ("Paris" in answer.message.content, answer.done_reason) == (True, "stop")
    assert answer.total_duration > answer.eval_duration > 0 < answer.prompt_eval_count
    assert "Paris" in generate(real, stream, QUESTION, system="Be brief.").response
    raw = generate(real, stream, "The capital of France is", raw=True, options=FEW)
    assert (raw.response[:6], raw.eval_count, raw.done_reason) == (" Paris", 4, "length")
    assert "Paris" not in generate(real, stream, QUESTION, options={"stop": ["Paris"]}).response


@both_ways
def test_format(real, stream):
    answer = chat(real, stream, asking(QUESTION), format=Capital.model_json_schema())
    assert Capital.model_validate_json(answer.message.content).city == "Paris"
    text = generate(real, stream, f"{QUESTION} Answer in short JSON.", format="json").response
    assert isinstance(json.loads(text), dict)


@both_ways
def test_a_tool(real, stream):
    history = asking("What is the weather in Paris? Use the tool.")
    message = chat(real, stream, history, tools=[get_weather]).message
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_name": "get_weather", "content": "Snow, 17 degrees below zero."}
    assert (
        "17" in chat(real, stream, [*history, message, result], tools=[get_weather]).message.content
    )


def test_probabilities(real):
    answer = real.chat("any", asking(QUESTION), logprobs=True, top_logprobs=2, options=FEW)
    assert "".join(each.token for each in answer.logprobs) == answer.message.content
    assert len(answer.logprobs[0].top_logprobs) == 2


@both_ways
def test_errors_are_ollamas(real, stream):
    with pytest.raises(ollama.ResponseError, match="context size") as error:
        chat(real, stream, asking("word " * 3000))
    assert (error.value.status_code, type(error.value.error)) == (400, str)
    with pytest.raises(ollama.ResponseError, match="tightfit pull"):
        real.pull("llama3")
    with pytest.raises(ollama.ResponseError, match="does not take `context`"):
        generate(real, stream, "a", context=[1, 2])


@both_ways
def test_thinking_and_a_conversation_that_outlasts_a_kill(tiny, stream):
    history, options = asking(words(1, 300)), {"num_predict": 20, "temperature": 0}
    with serving(tiny, *FROM_DISK) as server:
        client = ollama.Client(server.url)
        assert not chat(client, stream, asking("a"), think=False, options=options).message.thinking
        first = chat(client, stream, history, think=True, options=options)
        assert first.message.thinking and first.message.content
        eventually(lambda: saved(server))
        kill_everything(server)
    with serving(tiny, *FROM_DISK) as server:
        chat(
            ollama.Client(server.url), stream, [*history, first.message, *asking("b")], options=FEW
        )
        (request,) = server.status()["requests"]
        assert request["restored"] and request["reused_tokens"] > 300


def test_a_picture(dense, tmp_path):
    with serving(dense, "--mmproj", models.projector(tmp_path / "p.gguf", 128)) as server:
        client = ollama.Client(server.url)
        assert "vision" in client.show("dense").capabilities
        seen = client.chat("any", asking("What?", images=[bitmap(1)]), options=FEW)
        twice = client.generate("any", "What?", images=[bitmap(1), bitmap(2)], options=FEW)
        assert 256 < seen.prompt_eval_count < 512 < twice.prompt_eval_count


def test_listing_loading_and_keep_alive(tiny, dense, embedder):
    def loaded():
        return {each.model: each for each in client.ps().models if each.model != "embedder"}

    with serving(tiny, dense, embedder, "--context", "1k") as server:
        client = ollama.Client(server.url)
        assert server.http.get("/api/version").json()["version"].count(".") == 2
        first, *others = client.list().models
        assert [each.model for each in (first, *others)] == ["tiny", "dense", "embedder"]
        assert (first.details.family, first.details.quantization_level) == ("qwen35moe", "Q4_K")
        shown = client.show("tiny")
        assert shown.capabilities == ["completion", "thinking"]
        assert shown.modelinfo["qwen35moe.context_length"] == 1024
        assert client.show("embedder").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="only tiny, dense") as error:
            client.show("llama3")
        assert (error.value.status_code, loaded()) == (404, {})

        assert client.generate("tiny", keep_alive="1h30m").done_reason == "load"
        assert 89 < (loaded()["tiny"].expires_at - datetime.now(UTC)) / timedelta(minutes=1) <= 90
        assert (client.chat("tiny", [], keep_alive=0).done_reason, loaded()) == ("unload", {})
        options = FEW | {"num_ctx": 8192, "num_gpu": 9, "\x1b[2J": 1, "repeat_last_n": -1}
        assert client.chat("dense", asking("a"), keep_alive=0, options=options).eval_count == 4
        eventually(lambda: not loaded())
        assert "left out: num_gpu, others." in warnings(server) and "num_ctx of 8,192" in warnings(
            server
        )
        client.chat("dense", asking("a"), options=FEW)
        assert loaded()["dense"].expires_at.year > 2100


def test_a_crash_ends_a_stream_with_an_error(tiny):
    with serving(tiny, "--context", "256k") as server:
        parts = ollama.Client(server.url).generate("any", "a", raw=True, stream=True)
        next(parts)
        server.engine.kill()
        with pytest.raises(ollama.ResponseError, match="The engine was killed"):
            list(parts)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (None, None),
        (0, 0),
        ("0s", 0),
        (1.5, 1.5),
        ("300", 300),
        ("2h45m", 9900),
        ("250ms", 0.25),
        (-1, float("inf")),
        ("-1m", float("inf")),
    ],
)
def test_keep_alive_as_clients_write_it(given, seconds):
    assert keep_alive_of({"keep_alive": given}) == seconds


def test_results_find_their_calls():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aab"]
    results = [
        {"role": "tool", "tool_name": "b"},
        {"role": "tool"},
        {"role": "tool", "tool_name": "a"},
    ]
    call = parse("/api/chat", {"messages": [{"role": "assistant", "tool_calls": calls}, *results]})
    asked, *answers = call.request["messages"]
    ids = [each["id"] for each in asked["tool_calls"]]
    assert [ids.index(each["tool_call_id"]) for each in answers] == [2, 0, 1]

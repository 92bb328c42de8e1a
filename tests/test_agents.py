"""The real Claude Code, Codex and opencode work against tightfit, on Qwen's own templates."""

import json
import random
import sys
from contextlib import contextmanager
from itertools import pairwise

import pytest

from support import terse
from support.agents import ClaudeCode, Codex, Opencode, closed_proxy
from support.command import serving
from support.scripted import ScriptedEngine, real_engine
from support.scripted_server import SUMMARY
from support.talk import Talk, warnings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the set-ups are for Linux"),
]
every_agent = pytest.mark.parametrize("kind", [ClaudeCode, Codex, Opencode])
# Each agent compacts these within a few steps.
SMALL_CONTEXT = {ClaudeCode: 40_960, Codex: 24_576, Opencode: 24_576}
PARTS, FINISHED = 7, "All parts have been read."
WORDS = ["the", "sea", "and", "tide", "rose", "over", "old", "sand"]


@pytest.fixture(scope="module")
def model(folder, templates):
    return terse.write(folder / "terse.gguf", templates / "ggml-vocab-qwen35.gguf")


@pytest.fixture
def engine(tmp_path):
    return ScriptedEngine(tmp_path / "engine")


@pytest.fixture
def working(model, templates, tmp_path, fresh_home):
    """Start a server, and set an agent up for it. `told` is the context that the agent knows of."""

    @contextmanager
    def start(kind, engine, context, told=None, template="Qwen3.5-4B"):
        flags = "--engine", engine, "--context", context, "-cram", 0
        flags += "--chat-template-file", templates / f"{template}.jinja"
        with closed_proxy() as proxy, serving(model, *flags) as server:
            yield server, kind(tmp_path / "agent", server.url, told or context, proxy.url)
            assert warnings(server) == ""
            assert proxy.asked == []

    return start


def reading(agent):
    """Write parts of about 2,400 tokens, and return the calls that read and log them."""
    for part in range(PARTS):
        choose = random.Random(part).choices
        lines = [f"This is part {part}.", *(" ".join(choose(WORDS, k=15)) for _ in range(150))]
        (agent.project / f"part{part}").write_text("\n".join(lines), encoding="utf-8")
    return [agent.shell(f"cat part{part} && echo {part} >> log") for part in range(PARTS)]


def has_read_all(agent):
    return (agent.project / "log").read_text().split() == list(map(str, range(PARTS)))


def answer_to(agent, prompt):
    done = agent.ask(prompt)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def requests(server):
    return sorted(server.status()["requests"], key=lambda each: each["id"])


def with_tools(server):
    """The requests of the main conversation, which the tools make long."""
    return [each for each in requests(server) if each["prompt_tokens"] > 4096]


def results(chat):
    return json.dumps([each for each in chat["chat"]["messages"] if each["role"] == "tool"])


@every_agent
def test_the_second_turn_reuses_the_first(working, kind):
    """Nothing is scripted here. A side request between the turns must cost no restore."""
    with working(kind, real_engine(), 65_536) as (server, agent):
        assert answer_to(agent, "Say that you are done.").strip() == terse.ANSWER
        Talk().say(server, "Give this chat a title. " * 20)
        assert answer_to(agent, "Say it again.").strip() == terse.ANSWER
        first, second = with_tools(server)
    print(f"{kind.__name__} reused {second['reused_tokens']} of {second['prompt_tokens']} tokens")
    assert first["reused_tokens"] == 0
    assert second["prompt_tokens"] > first["prompt_tokens"]
    assert second["reused_tokens"] >= 0.9 * second["prompt_tokens"]
    assert not second["restored"]


@every_agent
def test_a_task_goes_on_after_a_compaction(working, engine, kind):
    with working(kind, engine.path, SMALL_CONTEXT[kind]) as (server, agent):
        search = [("mcp__notes__find_note", {"word": "tides"})] if kind is Codex else []
        engine.follow(*search, *reading(agent), FINISHED)
        assert FINISHED in answer_to(agent, "Read all parts.")
        entries = with_tools(server)
    assert has_read_all(agent)
    chats = [each for each in engine.chats if each["kind"] != "side"]
    kinds = [each["kind"] for each in chats]
    assert set(kinds) == {"turn", "compaction"}
    at = kinds.index("compaction")
    assert "This is part 1." in results(chats[at - 1])
    assert not search or "The note about tides is on page 41." in results(chats[1])
    assert SUMMARY[20:40] in json.dumps(chats[at + 1])
    assert any(f"This is part {PARTS - 1}." in json.dumps(each) for each in chats[at:])
    for before, after in pairwise(entries[:at]):
        assert after["reused_tokens"] >= 0.99 * before["prompt_tokens"]
        assert not after["restored"]
    print(kind.__name__, [(each["reused_tokens"], each["prompt_tokens"]) for each in entries])


@pytest.mark.parametrize("template", ["Qwen3.5-4B"])
def test_codexs_compaction_reuses_the_conversation(working, engine, template):
    """Its request for a summary has no tools. Qwen3.5's template also drops a task's reasoning."""
    with working(Codex, engine.path, 20_480, template=template) as (server, agent):
        engine.follow(*reading(agent)[:3], FINISHED)
        assert FINISHED in answer_to(agent, "Read three parts.")
        at = [each["kind"] for each in engine.chats].index("compaction")
        before, summary = requests(server)[at - 1 : at + 1]
    print(f"The compaction reused {summary['reused_tokens']} of {summary['prompt_tokens']} tokens")
    assert at > 1
    assert summary["reused_tokens"] >= 0.99 * before["prompt_tokens"]


@every_agent
def test_a_full_context_makes_it_compact(working, engine, kind):
    with working(kind, engine.path, 24_576, told=200_000) as (server, agent):
        engine.follow(*reading(agent), FINISHED)
        done = agent.ask("Read all parts.")  # opencode finishes, but with a status of 1
        if kind is Codex:  # it knows the error, but compacts only by its own limit
            assert "ran out of room" in done.stderr
            agent.set_up(server.url, 24_576)
            done = agent.ask("Go on.")
    assert FINISHED in done.stdout, done.stderr[-3000:]
    assert has_read_all(agent)
    kinds = [each["kind"] for each in engine.chats]
    assert kinds.index("refused") < kinds.index("compaction")

import json
import os
import re

from conftest import GRANITE
from support.command import tightfit


def test_the_readmes_command(granite, private_home):
    done = tightfit(
        "run",
        GRANITE,
        "What is the capital of France?",
        "--temp",
        "0",
        "-n",
        "30",
        env=private_home,
    )
    assert done.returncode == 0
    assert "Paris" in done.stdout
    assert "tokens of context" in done.stderr
    assert "tokens of context" not in done.stdout


def test_a_chat_remembers_until_it_is_cleared(granite):
    question = "What is my name? Answer in one word.\n"
    lines = f"My name is Ingrid. Just say OK.\n{question}/clear\n{question}/exit\nnot read\n"
    done = tightfit("run", granite, "--context", "1k", "--temp", "0", "-n", "12", input=lines)
    _, remembered, forgotten = done.stdout.splitlines()
    assert "Ingrid" in remembered
    assert "Ingrid" not in forgotten


def test_thinking_goes_to_stderr(tiny):
    done = tightfit("run", tiny, "Hi", "-n", "8")
    assert (done.returncode, len(done.stdout.split())) == (0, 4)
    assert re.search(r"w\d+ w\d+", done.stderr)
    assert "cut short: it reached -n" in done.stderr
    assert "cut short: the context is full" in tightfit("run", tiny, "Hi", "-c", "256").stderr


def test_json(tiny):
    answer = json.loads(tightfit("run", tiny, "Hi", "-n", "8", "--json").stdout)
    assert (len(answer["content"].split()), answer["finish_reason"]) == (4, "length")
    assert len(answer["reasoning_content"].split()) == 3  # and </think>
    assert answer["timings"]["predicted_n"] == 8


def test_a_piped_prompt_is_utf8_whatever_the_locale(tiny):
    def prompt_tokens(text):
        legacy = os.environ | {"PYTHONIOENCODING": "cp1252"}
        done = tightfit("run", tiny, "-", "-n", "1", input=text, env=legacy)
        return int(re.search(r"(\d+) prompt tokens", done.stderr)[1])

    assert prompt_tokens("a\n你好") - prompt_tokens("a") == 7  # the stand-in has a token a byte


def test_an_overlong_prompt_is_refused_not_cut(tiny):
    done = tightfit("run", tiny, "x" * 2000, "--context", "1k")
    assert done.returncode == 2
    assert re.search(r"has 2,0\d\d tokens and the context holds 1,024", done.stderr)

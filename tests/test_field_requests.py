"""Requests in the shapes that coding agents send, which Qwen3.5's template refuses as they are."""

import json
import os
from pathlib import Path

import pytest

from support.command import serving
from support.histories import APIS, CHAT
from support.native import missing

DATA = Path(__file__).parent / "data/requests"
ROUTES = {"chat": CHAT, "messages": "/v1/messages", "responses": "/v1/responses"}
COUNTING = {"chat": "input_tokens", "messages": "count_tokens", "responses": "input_tokens"}
SYSTEM, QUESTION = "You help with a small repository.", "What is in src?"
# What the model must see, in this order.
SHOWN = {
    "chat-two-systems": [SYSTEM, "Project rule: answer briefly.", QUESTION],
    "chat-cut-arguments": [QUESTION, '{"path": "sr', "the arguments are not JSON", "Try again."],
    "messages-later-system": ["list_dir", SYSTEM, QUESTION, "Working folder: /home/user/demo"],
    "responses-later-developer": [
        *(SYSTEM, "Read only.", "Hello", "Hello.", "Writing is now allowed.", "Add a file.")
    ],
    "responses-namespace": ["run_shell", "mcp__notes__find_note", "Find the notes about tides."],
    "responses-custom-tool": ["Edit files.", "Fix the typo.", "=apply_patch", "(a patch)", "done"],
}


@pytest.fixture(scope="module", params=["embedded", "SERVER", "MORE_SERVERS"])
def server(request, tiny, templates):
    engine = request.param
    if engine != "embedded":
        name = f"TIGHTFIT_TEST_{engine}"
        engine = os.environ.get(name, "").split(os.pathsep)[0] or missing(name)
    flags = "--context", "4k", "--vram", "0", "--chat-template-file", templates / "Qwen3.5-4B.jinja"
    with serving(tiny, "--engine", engine, *flags) as up:
        yield up


def load(name):
    return json.loads((DATA / f"{name}.json").read_bytes())


def prompt_of(server, route, body):
    chat = APIS[route][1](route, body).request
    return server.http.post("/apply-template", json=chat).raise_for_status().json()["prompt"]


def test_every_request_has_its_expectation():
    assert {path.stem for path in DATA.glob("*.json")} == set(SHOWN)


@pytest.mark.parametrize("name", SHOWN)
@pytest.mark.slow
def test_it_is_answered_and_counted_with_each_text_in_its_place(server, name):
    api, body = name.partition("-")[0], load(name)
    route = ROUTES[api]
    rest = prompt = prompt_of(server, route, body)
    for text in SHOWN[name]:
        _, found, rest = rest.partition(text)
        assert found, f"{text!r} is not in its place in {prompt}"
    answer = server.http.post(route, json=body)
    assert answer.status_code == 200, answer.text
    entry = server.status()["requests"][0]
    counted = server.http.post(f"{route}/{COUNTING[api]}", json=body).json()["input_tokens"]
    tokens = server.http.post("/tokenize", json={"content": prompt}).json()["tokens"]
    assert (entry["state"], entry["prompt_tokens"], counted) == ("done", len(tokens), len(tokens))


@pytest.mark.parametrize(
    ("name", "field", "role"),
    [
        ("messages-later-system", "messages", "system"),
        ("responses-later-developer", "input", "developer"),
        ("chat-cut-arguments", "messages", "system"),
    ],
)
def test_the_next_turn_begins_with_the_same_prompt(server, name, field, role):
    route, body = ROUTES[name.partition("-")[0]], load(name)
    turns = ("assistant", "Two files."), ("user", "And now?"), (role, "The date has changed.")
    longer = body | {field: body[field] + [{"role": r, "content": text} for r, text in turns]}
    asked, _, _ = prompt_of(server, route, body).rpartition("<|im_start|>assistant")
    assert SHOWN[name][-1] in asked
    assert prompt_of(server, route, longer).startswith(asked)
    assert server.http.post(route, json=longer).status_code == 200

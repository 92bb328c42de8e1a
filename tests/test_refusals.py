"""Requests that are wrong, too large or slow get the right status, and cost the others nothing."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import models
from support.command import eventually, serving
from support.talk import FROM_DISK, TOOL_TEMPLATE, bitmap, words
from tightfit.server.pictures import may_fetch, names_an_address

pytestmark = pytest.mark.usefixtures("fresh_home")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT, LIMIT = {"type": "text", "text": "a"}, {"n_predict": 1, "options": {"num_predict": 1}}
GOOD = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [TEXT]},
            {"role": "assistant", "content": "", "reasoning_content": "a", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        **{"stop": ["x"], "temperature": 0, "reasoning_effort": "low", "model": "m", "n": 1},
        **{"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": [[1, 1]]},
        **{"stream_options": {"include_usage": True}, "reasoning": {"max_tokens": 5}},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c", "content": [TEXT]},
                    {"type": "document", "source": {"type": "text", "data": "a"}},
                ],
            },
        ],
        **{"tools": [{"name": "f", "input_schema": SCHEMA}], "stop_sequences": ["x"]},
        **{"tool_choice": {"type": "tool", "name": "f"}, "thinking": {"type": "enabled"}},
        "output_config": {"effort": "low"},
    },
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
        ],
        **{"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]},
        **{"tool_choice": "auto", "text": {"format": {"type": "text"}}},
    },
    "/api/chat": {
        "messages": [
            {"role": "assistant", "thinking": "a", "tool_calls": [{"function": CALL["function"]}]},
            {"role": "tool", "tool_name": "f", "content": "a", "images": []},
        ],
        **{"think": "low", "keep_alive": "5m", "format": SCHEMA, "stream": False, "model": "m"},
    },
    "/api/generate": {"prompt": "a", "system": "a", "raw": False, "logprobs": True, "suffix": ""},
    "/completion": {"prompt": ["a", 300], "json_schema": SCHEMA, "samplers": ["top_k"]},
    "/v1/completions": {"prompt": "a", "logprobs": 1, "stop": "x", "id_slot": 0},
    "/tokenize": {"content": "a", "with_pieces": True},
    "/detokenize": {"tokens": [300]},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": [TEXT]}]},
}
MISSING = object()


@pytest.fixture(scope="module")
def server(tiny):
    template = "--chat-template-file", TOOL_TEMPLATE
    with serving(tiny, "--context", "2k", "--no-conversations", *template) as up:
        up.lines = []
        (reader := threading.Thread(target=up.lines.extend, args=[up.process.stderr])).start()
        yield up
        up.process.terminate()
        reader.join()


def spoilt(request):
    """Yield the request with each of its values in turn missing, or of each other type."""

    def places(value, path):
        yield from [path] if path else ()
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from places(value[key], (*path, key))

    for *path, last in places(request, ()):
        for wrong in (MISSING, None, -5, "x", [], [None], {"type": 1}):
            owner = changed = copy.deepcopy(request)
            for key in path:
                owner = owner[key]
            owner[last] = wrong
            if wrong is MISSING:
                del owner[last]
            yield changed


@pytest.mark.parametrize("route", GOOD)
@pytest.mark.slow
def test_no_wrong_field_is_a_server_error(server, route):
    assert server.http.post(route, json=GOOD[route] | LIMIT).status_code == 200
    answers = [(server.http.post(route, json=each | LIMIT), each) for each in spoilt(GOOD[route])]
    assert [(got.text, sent) for got, sent in answers if got.status_code >= 500] == []
    assert any(got.status_code == 400 for got, _ in answers)


def test_a_wrong_field_is_named(server):
    request = {"messages": [{"role": "user", "content": "a"}, {"role": None, "content": "x"}]}
    for route in ("/v1/chat/completions", "/v1/messages"):
        error = server.http.post(route, json=request).json()["error"]
        assert (error["code"], error["message"][:19]) == (400, "`messages[1].role` ")


@pytest.mark.parametrize("limit", [2**31, 2**32 + 3, 2**63, 1e30])
def test_a_huge_limit_is_no_limit(server, limit):
    said = [{"role": "user", "content": words(1, 1950)}]
    for route, request in {
        "/v1/chat/completions": {"messages": said, "max_tokens": limit},
        "/v1/responses": {"input": said, "max_output_tokens": limit},
        "/completion": {"prompt": words(1, 1990), "n_predict": limit},
    }.items():
        timings = server.http.post(route, json=request | {"ignore_eos": True}).json()["timings"]
        assert timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"] >= 2047
    for wrong in ({"n_predict": -limit - 1}, {"n_probs": limit}):
        assert "must be between" in server.complete("a", **wrong).json()["error"]["message"]


def test_each_failure_has_a_line_without_its_text(server):
    secret, said = "swordfish", [{"role": "user", "content": "swordfish"}]
    named = {"type": "function", "function": {"name": secret}}

    def sent(method, path, **body):
        """A line is printed after its answer, so it may be overtaken unless one waits for it."""
        start = len(server.lines)
        server.http.request(method, path, **body)
        eventually(lambda: any(path[:6] in line for line in server.lines[start:]))

    sent("GET", "/before")
    start = len(server.lines)
    for fields in (
        {"tool_choice": named},
        {"response_format": {"type": secret}},
        {"messages": [{"role": "user", "content": f"{secret} " * 300}]},
        {"messages": [{"role": [secret]}]},
    ):
        sent("POST", "/v1/chat/completions", json={"messages": said} | fields)
    sent("GET", "/polled")
    server.http.get("/polled")
    sent("GET", "/after%1b[2J")
    *posts, polled, after = server.lines[start:]
    assert [line[:42] for line in posts] == ["POST /v1/chat/completions failed with 400."] * 4
    assert "exceeds the available context size" in posts[2]
    assert secret not in "".join(posts)
    assert (polled.startswith("GET /polled failed with 404"), "\x1b" in after) == (True, False)


def test_what_llama_cpps_own_tests_ask_for(server):
    said = [{"role": "user", "content": "Write an example"}]
    assert server.http.post("/chat/completions/input_tokens", json={"messages": said}).is_success
    assert server.http.post("/responses/input_tokens", json={"input": "a"}).is_success

    request = {"input": words(1, 100), "max_output_tokens": 8, "stream": True}
    text = server.http.post(
        "/responses", json=request | {"return_progress": True, "timings_per_token": True}
    ).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert events[0]["type"] == "response.created"
    assert {each["type"] for each in events if "prompt_progress" in each} == {
        "response.in_progress"
    }
    assert all("timings" in each for each in events if each["type"].endswith(".delta"))

    backtick = server.http.post("/tokenize", json={"content": "`"}).json()["tokens"][0]
    request = {"messages": said, "max_tokens": 2, "logit_bias": [[backtick, 100]]}
    request["response_format"] = {"type": "json_object", "schema": SCHEMA}
    (choice,) = server.http.post("/chat/completions", json=request).json()["choices"]
    assert choice["message"]["content"] == "``"


def test_an_oversized_prompt_is_refused_within_the_ceiling(smollm):
    text = "The quick brown fox jumps over the lazy dog. " * 180_000  # 8 MB
    said = [{"role": "user", "content": text}]
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    with serving(smollm, "--ram", "600M", "--context", "512") as server:
        before = server.engine.memory_info().rss
        for route, request, status in [
            ("/v1/chat/completions", {"messages": said}, 400),
            ("/v1/messages", {"system": text, "messages": []}, 400),
            ("/v1/responses", {"input": text}, 400),
            ("/completion", {"prompt": text}, 400),
            ("/completion", {"prompt": [5] * 2_000_000}, 413),
            ("/infill", {"input_prefix": text}, 413),
            ("/v1/chat/completions", {"messages": said[:0], "tools": [tool]}, 413),
            ("/tokenize", {"content": text}, 413),
            ("/v1/messages/count_tokens", {"messages": said}, 413),
        ]:
            response = server.http.post(route, json=request)
            error = response.json()["error"]
            assert (route, response.status_code) == (route, status)
            assert "--context" in error["message"]
            if route == "/v1/messages":  # which has Anthropic's words
                assert error["message"].startswith("prompt is too long")
            else:
                assert (error["type"] == "exceed_context_size_error") == (status == 400)
        assert server.engine.memory_info().rss - before < 50 * 2**20
        # Many bytes for each token are no reason to refuse.
        assert server.complete("-" * 20_000, n_predict=1).is_success


@pytest.mark.parametrize(("prompt", "limit"), [(700, 8), (100, 600), (100, -1)])
@pytest.mark.slow
def test_requests_that_would_overfill_a_shared_context_take_turns(tiny, prompt, limit):
    flags = ("-np", "2", "-kvu", "--context", "1024")
    with serving(tiny, *flags) as server, ThreadPoolExecutor() as pool:
        both = pool.map(lambda seed: server.complete(words(seed, prompt), n_predict=limit), (1, 2))
        assert [each.status_code for each in both] == [200, 200]


def test_reasoning_that_the_template_cuts_is_no_oversized_prompt(tiny, tmp_path):
    (template := tmp_path / "cutting.jinja").write_text(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}\n{% endfor %}", "utf-8"
    )
    said = [("user", "a"), ("assistant", f"<think>{words(1, 30_000)}</think>b"), ("user", "c")]
    request = {
        "messages": [{"role": role, "content": text} for role, text in said],
        "max_tokens": 1,
    }
    with serving(tiny, "--context", "1k", "--chat-template-file", template) as server:
        assert server.http.post("/v1/chat/completions", json=request).status_code == 200


def test_requests_that_fit_a_shared_context_run_side_by_side(tiny):
    long = {"prompt": "a", "ignore_eos": True, "stream": True}
    with (
        serving(tiny, "-np", "2", "-kvu", "--context", "256k") as server,
        server.http.stream("POST", "/completion", json=long),
    ):
        assert server.complete("b").is_success
        assert [each["state"] for each in server.status()["requests"]] == ["answering", "done"]


@contextmanager
def picture_server(asked, released):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = {"/slow": bitmap(1), "/huge": bytes(11 * 2**20), "/text": b"text"}.get(self.path)
            self.send_response(200 if body else 404)
            self.end_headers()
            if self.path == "/slow":
                asked.set()
                released.wait()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.handle_error = lambda *_: None
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


def test_a_slow_picture_holds_no_slot_and_a_bad_one_is_the_clients_fault(dense, tmp_path):
    def look(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=request)

    projector = models.projector(tmp_path / "p.gguf", 128)
    asked, released = threading.Event(), threading.Event()
    with (
        serving(dense, *FROM_DISK, "--mmproj", projector) as server,
        picture_server(asked, released) as url,
        ThreadPoolExecutor() as pool,
    ):
        slow = pool.submit(look, f"{url}/slow")
        asked.wait(30)
        assert server.complete("a", n_predict=1).is_success
        released.set()
        assert slow.result().json()["usage"]["prompt_tokens"] > 256
        for path, cause in {"/none": "404", "/huge": "larger than", "/text": "Failed"}.items():
            refused = look(url + path)
            assert (refused.status_code, cause in refused.text) == (400, True)
        assert look("http://").status_code == 400


def test_addresses_are_found_in_each_apis_form():
    url = "http://pictures.invalid/a.png"
    for part in ({"image_url": {"url": url}}, {"image_url": url}, {"source": {"url": url}}):
        assert names_an_address({"messages": [{"content": [part]}]})
    assert not names_an_address({"messages": [{"content": [{"text": url}]}]})


@pytest.mark.parametrize(
    ("address", "for_owner", "for_anyone"),
    [
        ("8.8.8.8", True, True),
        ("127.0.0.1", True, False),
        ("::ffff:192.168.1.2", True, False),
        ("169.254.1.1", False, False),
    ],
)
def test_which_addresses_a_picture_may_have(address, for_owner, for_anyone):
    assert (may_fetch(address, True), may_fetch(address, False)) == (for_owner, for_anyone)

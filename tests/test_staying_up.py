"""Crashes, floods, long waits and idle hours."""

import asyncio
import json
import operator
import random
import re
import shutil
import signal
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from support.command import eventually, has_ended, posix_signals, serving
from support.scripted import ScriptedEngine
from support.talk import FROM_DISK, Talk, once_saved, send_or_leave, warnings, words
from tightfit.conversations.prompt import Prompt
from tightfit.conversations.saver import SlotSaver
from tightfit.conversations.slots import Claim, Slots, Unsaved
from tightfit.conversations.store import Store
from tightfit.conversations.tokens import as_tokens
from tightfit.engine.client import EngineClient, EngineLost, engine_connections
from tightfit.engine.command import Command
from tightfit.engine.failures import EngineFailure
from tightfit.engine.process import Engine
from tightfit.goal import Goal
from tightfit.model.model import load_model
from tightfit.plan.plan import Budget, Plan, Tier
from tightfit.runtime.loader import Loader
from tightfit.runtime.shortage import after_running_out
from tightfit.runtime.survey import Setup
from tightfit.server import limits, reply
from tightfit.server.activity import Activity
from tightfit.server.apis.responses_answer import ResponsesCall
from tightfit.server.cliff import CliffWatch
from tightfit.server.refusal import Refusal
from tightfit.settings import Settings

pytestmark = pytest.mark.usefixtures("fresh_home")
ENDLESS = {"prompt": words(0, 200), "ignore_eos": True, "n_predict": 250_000, "stream": True}


def test_a_crash_fails_the_open_request_and_the_waiting_one_goes_on_from_disk(tiny):
    talk = Talk()
    with serving(tiny, "-cram", "0", "--context", "256k") as server, ThreadPoolExecutor() as pool:
        talk.say(server, words(1, 500))
        with server.http.stream("POST", "/completion", json=ENDLESS) as response:
            waiting = pool.submit(talk.say, server, words(2, 100))
            eventually(lambda: server.status()["waiting"])
            server.engine.kill()
            last = [line for line in response.iter_lines() if line][-1]
        error = json.loads(last[6:])["error"]
        assert (error["code"], error["message"][:21]) == (502, "The engine was killed")
        assert waiting.result()["cache_n"] > 500
        assert server.status()["restarts"] == 1


def test_an_engine_that_cannot_start_is_tried_with_back_off(dense, tmp_path):
    model = shutil.copy(dense, tmp_path / "model.gguf")
    with serving(model, *FROM_DISK) as server:
        engine = server.engine
        model.rename(away := tmp_path / "away")
        engine.kill()
        eventually(lambda: "Starting the engine again in 1 s" in warnings(server))
        assert server.http.get("/health").status_code == 503
        refused = server.complete("a")
        assert refused.status_code == 503
        assert "model.gguf" in refused.json()["error"]["message"]
        away.rename(model)
        assert server.complete("a").status_code == 200


@posix_signals
@pytest.mark.slow
def test_200_requests_from_16_clients_with_the_engine_killed_twice(tiny, fresh_home):
    outcomes = []

    def client(number):
        generator, messages = random.Random(number), []
        for turn in range(number, 200, 16):
            messages.append({"role": "user", "content": words(turn, 80)})
            route = generator.choice(("/v1/chat/completions", "/v1/messages"))
            leaves = turn % 4 == number // 4
            request = {"messages": messages, "max_tokens": 2000 if leaves else 8}
            request["stream"] = generator.random() < 0.5
            patience = generator.choice((0.02, 0.3, 1)) if leaves else None
            outcome = send_or_leave(server, route, request, patience)
            assert outcome in ("left", "error") or '"timings"' in outcome
            outcomes.append(outcome if outcome in ("left", "error") else "answer")
            messages.append({"role": "assistant", "content": "Yes."})

    def held():
        return server.open_handles(), len(server.process.children())

    with serving(tiny, *FROM_DISK, "-np", "2") as server, ThreadPoolExecutor(16) as pool:
        before = held()
        clients = [pool.submit(client, number) for number in range(16)]
        for done in (50, 120):
            eventually(lambda done=done: len(outcomes) >= done, 300)
            eventually(lambda: server.status()["state"] == "ready")
            server.engine.kill()
            eventually(lambda: server.status()["state"] != "ready")
        for each in clients:
            each.result()
        counts = Counter(outcomes)
        assert (counts["left"], counts["answer"] + counts["error"]) == (50, 150)
        assert counts["error"] <= 4  # only those that had a slot
        ended = {"done", "failed", "cancelled"}
        eventually(lambda: {each["state"] for each in server.status()["requests"]} <= ended)
        assert server.status()["restarts"] == 2
        eventually(lambda: all(map(operator.le, held(), before)))
        server.process.terminate()
        assert "Traceback" not in server.process.stderr.read()
    assert list(fresh_home.glob("conversations/*.part")) == []


def test_a_request_cancelled_at_any_step_closes_its_connection():
    async def still_open():
        connections = set()

        async def never_answer(reader, writer):
            connections.add(writer)
            with suppress(ConnectionError):
                await reader.read()
            connections.remove(writer)
            writer.close()

        client = httpx2.AsyncClient(transport=engine_connections(), timeout=None, trust_env=False)
        async with await asyncio.start_server(never_answer, "127.0.0.1") as listener:
            url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            for steps in range(40):
                request = asyncio.create_task(client.post(url, json={}))
                for _ in range(steps):
                    await asyncio.sleep(0)
                request.cancel()
            await asyncio.sleep(0.5)
            return len(connections)

    assert asyncio.run(still_open()) == 0


@posix_signals
def test_ctrl_c_in_a_stream_saves_it_and_exits(tiny):
    flags = ("-cram", "0", "--context", "256k")
    with (
        serving(tiny, *flags) as server,
        server.http.stream("POST", "/completion", json=ENDLESS) as response,
    ):
        lines = response.iter_lines()
        next(lines)
        server.process.send_signal(signal.SIGINT)
        assert "tightfit is shutting down" in [line for line in lines if line][-1]
        assert server.process.wait(30) == 130
    with serving(tiny, *flags) as server:
        assert server.complete(words(0, 200), cache_prompt=True).json()["timings"]["cache_n"] > 190


def test_an_idle_model_is_unloaded_and_comes_back_with_its_conversation(tiny):
    talk = Talk()
    with serving(tiny, *FROM_DISK, "--idle-unload", "2s", "--expert-cache", "1M") as server:
        engine = server.engine
        talk.say(server, words(1, 300))
        eventually(lambda: server.http.get("/v1/models").is_success and has_ended(engine))
        for path in ("/health", "/props", "/metrics"):
            assert server.http.get(path).status_code == 200
        assert server.status()["state"] == "unloaded"
        assert talk.say(server, words(2, 100))["cache_n"] > 300
        assert server.status()["restarts"] == 0


def test_the_chat_page_outlasts_its_engine_and_loads_none(tiny):
    with serving(tiny, "--context", "1k", "--idle-unload", "1s", "--api-key", "k") as server:
        engine = psutil.Process(eventually(server.process.children)[0].pid)
        eventually(lambda: has_ended(engine))
        page = server.http.get("/")
        script = re.search(r'href="\./(\S+\.js)"', page.text)[1]
        for path in (f"/{script}", "/favicon.ico"):
            assert server.http.get(path).status_code == 200
        assert (
            server.http.get("/", headers={"if-none-match": page.headers["etag"]}).status_code == 304
        )
        assert "<html" in server.http.get("/", headers={"accept-encoding": "identity"}).text
        assert server.http.get("/other.js").status_code == 503
        assert server.process.children() == []


CRASHING_ENGINE = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        os._exit(3)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.tokenize("a"),
        lambda client: client.apply_template({}),
        lambda client: client.embed(["a"]),
        lambda client: client.forward("POST", httpx2.URL("/detokenize"), b"{}", ()),
    ],
)
def test_only_what_never_reached_an_engine_is_replayed(call):
    async def replayable():
        client = EngineClient(engine, Plan(SimpleNamespace(), Settings(), Budget(Tier(0))))
        for _ in range(2):
            with pytest.raises(EngineLost, match="ended with status 3") as lost:
                await call(client)
            yield lost.value.replayable

    async def both():
        return [each async for each in replayable()]

    with Engine() as engine:
        engine.start(Command([sys.executable, "-c", CRASHING_ENGINE, str(engine.port)]))
        assert asyncio.run(both()) == [False, True]


def test_idle_saves_go_on_after_an_odd_reply(tmp_path):
    async def write(*_):
        raise KeyError("n_written")

    async def warnings_after_two_turns():
        said, slots = [], Slots(1)
        transfer = SimpleNamespace(store=Store(tmp_path), size_of=int, write=write)
        saving = asyncio.create_task(SlotSaver(transfer, said.append).save_idle_slots(slots))
        for turn in (1, 2):
            slots.all[0].held = Unsaved(Prompt(), 100, 100, 1)
            while len(said) < turn and not saving.done():
                await asyncio.sleep(0.05)
        return said

    assert ["n_written" in each for each in asyncio.run(warnings_after_two_turns())] == [True] * 2


def test_a_shortage_shrinks_only_the_next_engine(tiny):
    def start(after=None):
        running = loader.start(loader.survey())
        if after:
            running.engine.abort(EngineFailure(after, ""))
        running.engine.stop()
        return running.plan.budget.ram.capacity

    loader = Loader(load_model(tiny), Goal(ram=2**30), Setup("embedded"))
    usual = start(after="out-of-ram")
    assert start(after="killed") < usual == start()


def test_a_bug_of_ours_is_a_failure_and_not_a_cancellation():
    activity = Activity()
    with pytest.raises(KeyError), activity.request("/completion", "m", "") as entry:
        raise KeyError("a prompt's text")
    assert (entry.state, "KeyError in" in entry.error, "text" in entry.error) == (
        "failed",
        True,
        False,
    )


@pytest.mark.slow
def test_a_long_prompt_keeps_its_stream_alive_and_shows_its_progress(tiny):
    request = {"messages": [{"role": "user", "content": words(1, 30_000)}], "stream": True}
    with serving(tiny, "--context", "32k", "-b", "512") as server, ThreadPoolExecutor() as pool:

        def first_line():
            with server.http.stream("POST", "/v1/messages", json=request) as response:
                return next(response.iter_lines())

        def is_under_way():
            return any(each["seconds_left"] for each in server.status()["requests"])

        line = pool.submit(first_line)
        eventually(is_under_way)
        engine = server.engine
        engine.suspend()
        assert line.result() == "event: ping"
        engine.resume()
        printed = server.process.stderr.readline()
        assert printed.startswith("Request 1: read ")
        assert " of 30,0" in printed


def test_a_waiting_response_is_announced_once_and_then_said_to_be_in_progress():
    call = ResponsesCall("/v1/responses", {"input": "a", "stream": True})
    events = (call.filler() + call.filler() + call.finish()).decode().splitlines()[::3]
    names = ["created", *["in_progress"] * 3, "completed"]
    assert events == [f"event: response.{name}" for name in names]


def test_progress_events_pass_through_and_are_not_the_first_token(tiny):
    request = {"messages": [{"role": "user", "content": words(1, 3000)}], "max_tokens": 2}
    with serving(tiny, *FROM_DISK) as server:
        request |= {"stream": True, "return_progress": True}
        assert "prompt_progress" in server.http.post("/v1/chat/completions", json=request).text
        (entry,) = server.status()["requests"]
    assert entry["first_token_seconds"] > entry["timings"]["prompt_ms"] / 1000


def test_a_next_turn_waits_for_its_slot_to_be_saved_but_not_for_another_request():
    slots, tokens = Slots(2), as_tokens(range(100))
    own, other = slots.all
    own.held = Unsaved(Prompt(tokens=tokens), 100, 100, 1)
    with slots.holding([own], briefly=True):
        assert slots.best_for(Prompt(tokens=tokens), [other]) == []
        assert slots.best_for(Prompt(tokens=tokens[1:]), [other]) == [other]
    with slots.holding([own]):
        assert slots.best_for(Prompt(tokens=tokens), [other]) == [other]


def test_a_request_that_waits_for_one_slot_lets_the_others_pass():
    async def order():
        slots, served = Slots(3), []

        async def request(name, claim):
            async with slots.take(claim):
                served.append(name)

        async with slots.take(Claim(slot=0)):
            claims = {"own": Claim(slot=0), "any": Claim(), "all": Claim(every=True)}
            claims |= {"behind all": Claim()}
            tasks = [asyncio.create_task(request(*each)) for each in claims.items()]
            await asyncio.sleep(0.01)
            assert served == ["any"]
        await asyncio.gather(*tasks)
        return served

    assert asyncio.run(order()) == ["any", "own", "all", "behind all"]


def test_a_save_does_not_make_a_conversation_recent():
    slots = Slots(2)
    older, newer = slots.all
    older.held = newer.held = Unsaved(Prompt(tokens=as_tokens(range(100))), 100, 100, 1)
    older.idle_since, newer.idle_since = 1, 2
    with slots.holding([older], briefly=True):
        pass
    assert slots.best_for(Prompt(tokens=as_tokens([7])), slots.all) == [older]


@pytest.mark.parametrize(("code", "share"), [("out-of-ram", 0.9), ("killed", None)])
def test_an_engine_that_ran_out_while_serving_restarts_with_less(code, share):
    plan = Plan(SimpleNamespace(gpus=()), Settings(), Budget(Tier(2000, weights=1000)))
    goal = after_running_out(Goal(), plan, EngineFailure(code, ""), [])
    assert goal.ceilings.get("RAM") == (share and share * 1000)


@pytest.mark.parametrize("fails", [False, True])
def test_a_long_wait_for_a_whole_answer_is_filled_with_white_space(monkeypatch, fails):
    monkeypatch.setattr(reply, "DOCUMENT_PATIENCE", 0)
    monkeypatch.setattr(reply, "FILLER_SECONDS", 0)
    sent = []

    async def work(answer):
        filling = asyncio.create_task(answer.keep_alive(lambda: b" "))
        while len(sent) < 3:
            await asyncio.sleep(0)
        filling.cancel()
        if fails:
            raise Refusal(502, "Gone.")
        answer.write(b"{}", last=True)

    async def send(message):
        sent.append(message)

    asyncio.run(reply.exchange(work, lambda: asyncio.sleep(60), send, asyncio.Event()))
    body = b"".join(message["body"] for message in sent[1:])
    assert body.startswith(b"  ")
    assert ("error" in json.loads(body)) == sent[-1]["more_body"] == fails


def test_the_queue_and_the_body_have_limits(tiny):
    def post(head):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", url.port)))
        connection.sendall(f"POST /completion HTTP/1.1\r\nHost: localhost\r\n{head}".encode())
        return connection

    with serving(tiny, "--context", "256k") as server, ExitStack() as stack:
        url = httpx2.URL(server.url)
        assert b" 413 " in post(f"Content-Length: {limits.LARGEST_BODY + 1}\r\n\r\n").recv(20)
        unstated = (bytes(2**20) for _ in range(65))
        assert server.http.post("/tokenize", content=unstated).status_code == 413

        body = json.dumps(ENDLESS)
        for _ in range(1 + limits.MOST_WAITING):
            post(f"Content-Length: {len(body)}\r\n\r\n{body}")
        eventually(lambda: server.status()["waiting"] == limits.MOST_WAITING)
        refused = server.complete("a")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
        stack.close()
        eventually(lambda: server.complete("a").is_success)


def test_keys_and_prompts_stay_out_of_the_log(tiny):
    secret = "swordfish"
    said = [{"role": "user", "content": f"{secret}\n{secret} " * 20}]
    with serving(tiny, "--verbose", "--api-key", "hunter2") as server:
        server.http.headers["x-api-key"] = "hunter2"
        talk = Talk()
        talk.say(server, secret * 10)
        once_saved(server, talk)
        for fields, is_refused in (
            ({"grammar": f'root ::= "\n{secret}\n'}, True),
            ({"messages": [{"role": "user", "content": [{"type": secret}]}]}, False),
            ({"response_format": {"type": secret}}, True),
        ):
            request = {"messages": said, "max_tokens": 1} | fields
            assert server.http.post("/v1/chat/completions", json=request).is_error == is_refused
        server.process.terminate()
        printed = server.printed + server.process.stderr.read()
    assert "[left out]" in printed
    assert secret not in printed
    assert "hunter2" not in printed


def test_a_collapse_of_prompt_speed_is_reported(tiny, tmp_path):
    def chat_at(speed):
        engine.report(prompt_n=2000, cache_n=0, prompt_per_second=speed)
        chat = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        server.http.post("/v1/chat/completions", json=chat).raise_for_status()

    engine = ScriptedEngine(tmp_path / "engine")
    with serving(tiny, *FROM_DISK, "-np", "1", "--engine", engine.path) as server:
        for speed in (300, 300, 150, 40):
            chat_at(speed)
        eventually(lambda: "Prompt speed fell to 40 tokens/s" in warnings(server))
        assert warnings(server).count("Prompt speed fell") == 1
        assert server.status()["prompt_speed_fallen"]
        chat_at(300)
        eventually(lambda: not server.status()["prompt_speed_fallen"])


@pytest.mark.parametrize(
    ("tokens", "depth", "speed", "warns"),
    [(2000, 0, 90, True), (2000, 0, 150, False), (2000, 90_000, 20, False), (130, 0, 40, False)],
)
def test_depth_and_small_batches_are_no_cliff(tokens, depth, speed, warns):
    watch = CliffWatch()
    for _ in range(3):
        assert not watch.note({"prompt_n": 2000, "cache_n": 0, "prompt_per_second": 300}, True)
    slow = {"prompt_n": tokens, "cache_n": depth, "prompt_per_second": speed}
    assert [bool(watch.note(slow, True)) for _ in range(2)] == [warns, False]


def test_a_hiccup_is_no_cliff_and_does_not_hide_one():
    watch = CliffWatch()

    def note(tokens, speed):
        return watch.note({"prompt_n": tokens, "cache_n": 0, "prompt_per_second": speed}, True)

    assert not any(note(500, speed) for speed in [3000] * 3 + [600] * 20)
    assert note(2000, 300)

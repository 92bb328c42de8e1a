"""Several models behind one port, within one budget."""

import json
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx2
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as some

from support.command import eventually, serving, tightfit
from support.talk import Talk, send_or_leave, words
from tightfit.engine.driver import Description
from tightfit.engine.embedded import EmbeddedDriver
from tightfit.goal import Goal, Memory
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import load_model
from tightfit.plan.plan import Capabilities
from tightfit.runtime import sharing
from tightfit.runtime.loader import Loader
from tightfit.runtime.sharing import NOTHING, SharedMemory, size_of, spare_for, to_evict
from tightfit.runtime.survey import Setup, Survey
from tightfit.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("fresh_home")
# Each of these small models is planned at a little under 200 MiB.
SMALL = ("--context", "4k", "-cram", "0")
FOR_ONE, FOR_TWO = ("--ram", "300M"), ("--ram", "500M")
ENDLESS = {"prompt": "a", "ignore_eos": True, "n_predict": 250_000, "stream": True}


def embed(server):
    return server.http.post("/v1/embeddings", json={"input": "a", "model": "embedder"})


class PeakMemory(threading.Thread):
    def __init__(self, process):
        super().__init__(daemon=True)
        self.process, self.peak = process, 0
        self.start()

    def run(self):
        while self.process.poll() is None:
            with suppress(psutil.Error):
                family = [self.process, *self.process.children(recursive=True)]
                self.peak = max(self.peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.02)


@pytest.mark.parametrize(("ram", "loads"), [(500, 10), (1000, 1)])
@pytest.mark.slow
def test_two_models_alternate_for_20_turns(tiny, dense, embedder, ram, loads):
    talks = {"tiny": Talk(), "dense": Talk()}
    with serving(tiny, dense, embedder, *SMALL, "--ram", f"{ram}M") as server:
        memory = PeakMemory(server.process)
        assert server.models("loads") == {"tiny": 0, "dense": 0, "embedder": 1}
        for turn, (name, talk) in enumerate([*talks.items()] * 10):
            before = talk.length
            assert talk.say(server, words(turn, 100), model=name)["cache_n"] >= before - 8
            assert (
                server.status()["model"]["name"] == server.status()["requests"][0]["model"] == name
            )
            assert server.complete("a", model=name, n_predict=0).json()["model"] == name
            assert embed(server).is_success
        assert server.models("loads") == {"tiny": loads, "dense": loads, "embedder": 1}
    assert 100 * MiB < memory.peak < ram * MiB


def test_the_idle_one_that_was_used_longest_ago_goes(dense, tmp_path):
    files = [shutil.copy(dense, tmp_path / f"{name}.gguf") for name in "abc"]
    with serving(*files, *SMALL, *FOR_TWO) as server:
        for name in "abac":
            server.complete("a", model=name).raise_for_status()
        assert server.models("state") == {"a": "ready", "b": "unloaded", "c": "ready"}
        assert server.http.get("/health").is_success


def test_a_busy_model_is_not_cut_off_and_a_waiting_one_does_not_starve(tiny, dense):
    flags = ("--context", "16k", "-np", "2", "--ram", "400M")
    with serving(tiny, dense, *flags) as server, ThreadPoolExecutor() as pool:
        with server.http.stream("POST", "/completion", json=ENDLESS | {"model": "tiny"}) as busy:
            lines = busy.iter_lines()
            next(lines)
            other = pool.submit(server.complete, "a", model="dense")
            eventually(lambda: server.models("state")["tiny"] == "draining")
            later = pool.submit(server.complete, "a", model="tiny")  # though it has a free slot
            eventually(lambda: server.models("waiting") == {"tiny": 1, "dense": 1})
            assert all("error" not in next(lines) for _ in range(200))
        assert other.result().is_success and later.result().is_success
        assert [each["model"] for each in server.status()["requests"]] == ["tiny", "dense", "tiny"]
        assert server.models("loads") == {"tiny": 2, "dense": 1}

        with server.http.stream("POST", "/completion", json=ENDLESS | {"model": "tiny"}):
            with pytest.raises(httpx2.ReadTimeout):
                server.http.post("/completion", json={"prompt": "a", "model": "dense"}, timeout=1)
            assert server.complete("a", model="tiny").is_success  # nobody waits for it to go
        assert server.models("loads") == {"tiny": 2, "dense": 1}


def test_names(tiny, dense, embedder):
    with serving(tiny, dense, embedder, *SMALL) as server:
        listed = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
        assert listed == ["tiny", "dense", "embedder"]
        unloaded = server.http.get("/v1/models/dense").json()
        assert unloaded["id"] == "dense"
        context = server.models("context")["dense"]
        assert unloaded["context_length"] == unloaded["meta"]["n_ctx"] == context > 0
        assert server.http.head("/").status_code == 200
        unknown = server.complete("a", model="gpt-4")
        assert (unknown.status_code, "only tiny, dense." in unknown.text) == (404, True)
        assert "is an embedding model" in server.complete("a", model="embedder").text
        assert server.models("loads") == {"tiny": 0, "dense": 0, "embedder": 1}
        for name, answering in (("Dense:latest", "dense"), (str(dense), "dense"), (None, "tiny")):
            assert server.complete("a", model=name).json()["model"] == answering
        assert server.http.get("/props?model=dense").json()["model_path"] == str(dense)
    with serving(embedder, dense, "--alias", "mine") as server:
        assert server.complete("a", model="gpt-4").json()["model"] == "mine"


def test_the_chat_page_opens_with_the_first_model(tiny, dense):
    with serving(tiny, dense, *SMALL) as server:
        assert "<html" in server.http.get("/", headers={"accept": "text/html"}).text
        assert server.http.get("/props").is_success
        assert server.models("loads") == {"tiny": 1, "dense": 0}


def test_a_model_that_cannot_load_fails_only_its_own_requests(tiny, dense, tmp_path):
    gone = shutil.copy(dense, tmp_path / "gone.gguf")
    with serving(tiny, gone, *SMALL) as server:
        gone.rename(away := tmp_path / "away")
        refused = server.complete("a", model="gone")
        assert (refused.status_code, "gone.gguf" in refused.text) == (503, True)
        assert server.complete("a", model="tiny").is_success
        assert server.http.get("/health").is_success
        away.rename(gone)
        assert server.complete("a", model="gone").is_success


def test_a_file_that_is_replaced_before_its_load_is_planned_anew(tiny, merged, dense, tmp_path):
    late, flags = shutil.copy(dense, tmp_path / "late.gguf"), ("--context", "64k", "--ram", "600M")
    with serving(tiny, late, *flags) as server:
        server.complete("a", model="tiny")
        shutil.copy(merged, tmp_path / "new").replace(late)
        tokens = server.complete("a", model="late").json()["tokens"]
        assert server.models("state") == {"tiny": "unloaded", "late": "ready"}
    with serving(merged, *flags) as fresh:
        assert fresh.complete("a").json()["tokens"] == tokens


def test_an_embedding_model_restarts_while_a_chat_model_waits(tiny, dense, embedder):
    flags = ("--context", "16k", "--ram", "600M")
    with serving(tiny, dense, embedder, *flags) as server, ThreadPoolExecutor() as pool:
        with server.http.stream("POST", "/completion", json=ENDLESS | {"model": "tiny"}):
            waiting = pool.submit(server.complete, "a", model="dense")
            eventually(lambda: server.models("state")["tiny"] == "draining")
            psutil.Process(server.models("engine")["embedder"]["pid"]).kill()
            eventually(lambda: server.models("loads")["embedder"] == 2)
            assert embed(server).is_success and not waiting.done()
        assert waiting.result().is_success


def test_a_lineup_that_cannot_work_is_refused_at_the_start(tiny, dense, hollow_27b, tmp_path):
    twin = shutil.copy(dense, tmp_path / "TINY.gguf")
    for arguments, status, cause in [
        ((tiny, twin), 2, "Two models are called"),
        ((tiny, dense, "--alias", "a"), 2, "--alias is for one model"),
        ((tiny, "none.gguf"), 2, "none.gguf is missing"),
        ((tiny, dense, "--expert-cache", "1M"), 2, "dense: This model has no experts"),
        ((tiny, hollow_27b, "--ram", "1G"), 1, "27b: Even with every concession"),
    ]:
        done = tightfit("serve", *arguments, "--port", "0")
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr


def test_serve_alone_offers_the_store(dense, tiny, embedder, fresh_home):
    for repo, file in (
        ("a--one", dense),
        ("b--two", dense),
        ("c--three", embedder),
        ("d--four", tiny),
    ):
        (place := fresh_home / "models" / repo / "Q8_0@0").mkdir(parents=True)
        shutil.copy(file, place)
        shard = {"path": f"{place.name}/{file.name}", "size": file.stat().st_size, "sha256": ""}
        entry = {"quant": "Q8_0", "revision": None, "shards": [shard], "projector": None}
        record = {"version": 1, "models": {"": entry, "q8_0": entry}}
        (place.parent / "record.json").write_text(json.dumps(record), encoding="utf-8")
    (place / tiny.name).write_bytes(b"damaged")
    with serving(*SMALL) as server:
        assert list(server.models("role")) == ["a/one:Q8_0", "b/two:Q8_0", "embedder"]
        assert "d/four is passed over" in server.printed
        assert server.complete("a", model="B/two").json()["model"] == "b/two:Q8_0"


@pytest.mark.slow
def test_200_requests_over_three_models_with_two_engines_killed(tiny, dense, embedder, fresh_home):
    outcomes = []

    def client(number):
        generator, messages = random.Random(number), []
        for turn in range(number, 200, 16):
            name = generator.choice(("tiny", "dense", "embedder"))
            route = generator.choice(("/v1/chat/completions", "/v1/messages", "/api/chat"))
            leaves = turn % 4 == number // 4
            messages.append({"role": "user", "content": words(turn, 80)})
            limit = 2000 if leaves else 8
            request = {"model": name, "messages": messages, "max_tokens": limit}
            request |= {"options": {"num_predict": limit}, "stream": generator.random() < 0.5}
            if name == "embedder":
                route, request = "/v1/embeddings", {"model": name, "input": [words(turn, 80)] * 20}
            patience = generator.choice((0.02, 0.3, 1)) if leaves else None
            outcome = send_or_leave(server, route, request, patience)
            assert outcome in ("left", "error") or f'"model":"{name}"' in outcome
            outcomes.append(outcome if outcome in ("left", "error") else "answer")
            messages.append({"role": "assistant", "content": "Yes."})

    def kill_a_busy_engine():
        models = server.status()["models"]
        restarts = sum(each["restarts"] for each in models)
        for each in models:
            if each["busy"] > 1 and each["engine"]["pid"]:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(each["engine"]["pid"]).kill()
                time.sleep(1)
                break
        return server.status()["restarts"] > restarts

    def settled():
        server.complete("a", model="tiny").raise_for_status()
        return server.open_handles(), server.process.num_threads(), len(server.process.children())

    flags = (*SMALL, *FOR_TWO, "-np", "2")
    with serving(tiny, dense, embedder, *flags) as server, ThreadPoolExecutor(16) as pool:
        printed = []
        (reader := threading.Thread(target=printed.extend, args=[server.process.stderr])).start()
        handles, threads, engines = settled()
        clients = [pool.submit(client, number) for number in range(16)]
        for done in (40, 110):
            eventually(lambda done=done: len(outcomes) >= done, 300)
            eventually(kill_a_busy_engine, 120)
        for each in clients:
            each.result()
        counts = Counter(outcomes)
        assert (counts["left"], counts["answer"] + counts["error"]) == (50, 150)
        assert counts["error"] <= 16
        eventually(
            lambda: not any([*server.models("busy").values(), *server.models("waiting").values()])
        )
        eventually(lambda: (now := settled())[0] <= handles and now[2] == engines == 2)
        assert settled()[1] <= threads + 40  # the pool of workers, which has a limit
        assert server.status()["restarts"] == 2
        server.process.terminate()
        reader.join()
    assert not any("Traceback" in line or "report this" in line for line in printed)
    assert list(fresh_home.glob("conversations/*.part")) == []


@pytest.mark.parametrize(
    ("need", "free", "gone"),
    [
        ((2, 0), (2, 0), ""),
        ((3, 0), (2, 0), "a"),
        ((6, 0), (2, 0), "b"),
        ((7, 0), (2, 0), "ab"),
        ((1, 1), (2, 0), "c"),
        ((99, 0), (2, 0), "abc"),
    ],
)
def test_no_more_go_than_need_to(need, free, gone):
    loaded = {"a": Memory(1, 0), "b": Memory(4, 0), "c": Memory(1, 3)}
    assert to_evict(Memory(*need), Memory(*free), loaded) == list(gone)


@given(some.lists(some.builds(Memory, some.integers(1, 70), some.integers(0, 70)), max_size=5))
def test_extras_never_keep_models_apart(needs):
    room = Memory(100, 100)
    sizes = [
        need + spare_for(need, [*needs[:index], *needs[index + 1 :]], room)
        for index, need in enumerate(needs)
    ]
    for chosen in range(2 ** len(needs)):
        pairs = [
            pair for index, pair in enumerate(zip(needs, sizes, strict=True)) if chosen >> index & 1
        ]
        lean, full = (sum((pair[side] for pair in pairs), NOTHING) for side in (0, 1))
        assert lean.fits(room) == full.fits(room)


class OnACard(Loader):
    """The card is a fake. Each survey finds the next of `used` taken."""

    used = ()

    def survey(self):
        used, self.used = (self.used or [0])[0], self.used[1:]
        gpus = (Gpu("card", 16 * GiB, used),)
        machine = Machine("fake", "linux", 64 * GiB, 60 * GiB, 8, gpus)
        description = Description("fake", Capabilities(), gpus)
        return Survey(self.model, Setup(), EmbeddedDriver(), description, machine, ())


def test_models_share_a_card_and_one_that_fills_it_loses_nothing(tiny, gpt_oss, hollow_35b):
    memory = SharedMemory(Goal(vram=8 * GiB))
    loaders = [
        OnACard(load_model(each), Goal(vram=8 * GiB)) for each in (tiny, gpt_oss, hollow_35b)
    ]
    for loader in loaders:
        memory.add(loader, shares=True)
    alone = loaders[2].survey().plan(loaders[2].goal)
    first, second, large = map(memory.allot, loaders)
    assert first.vram and second.vram and (first + second).fits(memory.total)
    assert large.vram == size_of(alone).vram and not (large + first).fits(memory.total)


def test_the_next_plan_waits_for_the_cards_memory(hollow_35b, monkeypatch):
    monkeypatch.setattr(sharing, "_POLL_SECONDS", 0)
    memory, loader = SharedMemory(Goal()), OnACard(load_model(hollow_35b), Goal())
    memory.add(loader, shares=False)
    engine = SimpleNamespace(stopped=True, stopped_at=time.monotonic())
    loader.last = SimpleNamespace(plan=loader.survey().plan(loader.goal), engine=engine)
    loader.used = [15 * GiB, 9 * GiB, 0, GiB]
    assert memory.survey(loader, bool).machine.gpus[0].vram_used == 0
    engine.stopped_at -= sharing.VRAM_RETURN_SECONDS  # so another program has that memory
    assert memory.survey(loader, bool).machine.gpus[0].vram_used == GiB

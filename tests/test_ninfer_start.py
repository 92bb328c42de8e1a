"""Finding ninfer-serve, starting it, and going on from what its errors say."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from support.command import serving, tightfit
from support.ninfer import REPORTED, FakeNinfer, without_cards, write_model
from tightfit.engine.failures import EngineFailure
from tightfit.errors import BadInput, EngineError
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu
from tightfit.model.locate import locate
from tightfit.ninfer import driver
from tightfit.ninfer.failures import Shortfall, diagnose, read_shortfall
from tightfit.runtime.launch import Listener, launch
from tightfit.runtime.survey import Setup, survey
from tightfit.units import GiB, MiB

LONG = Goal({"context": 131_072})
GRAPHS = "CUDA Graph preparation consumed 99 bytes, exceeding the planned allowance of 9 bytes"
NO_FIGURES = "cudaMalloc failed: cudaErrorMemoryAllocation: out of memory"


@pytest.fixture(scope="module")
def model(folder):
    return locate(str(write_model(folder / "started.ninfer")))


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    """Whatever this machine has, NVML reports these."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "nvidia_cards", lambda: tuple(found))
    return (found := [])


def start(model, fake, goal=LONG, **options):
    said, found = [], survey(model, goal, Setup(str(fake.path)))
    running = launch(found, goal, Listener(notice=said.append), **options)
    running.engine.stop()
    assert fake.launches[-1]["reservation"] == running.plan.budget.reservation
    return running.plan.settings, said


def test_the_owners_card_serves_128k_on_the_second_launch(model, tmp_path):
    fake = FakeNinfer(tmp_path, [REPORTED])
    with serving(
        model.path, "--context", "128k", "--engine", fake.path, env=without_cards()
    ) as server:
        first, second = fake.launches
        assert first["reservation"] == 2_938_879_232
        assert second["options"]["--max-context"] == 131_072
        assert (
            "131,072 tokens need 173 MiB more VRAM than the 2,630 MiB left after the weights.\n"
            "Running with a prefill chunk of 896 and without CUDA graphs instead. "
            "Freeing 173 MiB would keep both.\n"
        ) in server.printed

        engine = server.engine
        engine.kill()
        engine.wait()
        question = {"messages": [{"role": "user", "content": "Still there?"}]}
        assert server.http.post("/v1/chat/completions", json=question).status_code == 200
        assert [each["reservation"] for each in fake.launches[2:]] == [second["reservation"]]
        assert not Path(second["options"]["--request-log-jsonl"]).exists()


def test_what_is_available_is_read_again_after_each_failure(model, tmp_path):
    fake = FakeNinfer(tmp_path, [REPORTED, REPORTED - 42 * MiB])
    settings, said = start(model, fake)
    assert (len(fake.launches), settings.context, settings.draft_tokens) == (3, 131_072, 3)
    assert "than the 2,588 MiB left" in said[1]


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (GRAPHS, "Running without them", "--no-cuda-graph"),
        (NO_FIGURES, "ran out", "--prefill-chunk"),
    ],
)
def test_failures_without_a_shortfall(model, tmp_path, error, message, change):
    fake = FakeNinfer(tmp_path, errors=[error])
    settings, (said,) = start(model, fake)
    first, second = (each["options"] for each in fake.launches)
    assert message in said
    assert first[change] != second[change]
    assert settings.context == 131_072


def test_weights_that_do_not_fit_leave_the_embeddings_in_ram(model, tmp_path):
    fake = FakeNinfer(tmp_path, [700 * MiB])
    settings, (said,) = start(model, fake, Goal({"context": 8192}))
    assert settings.host_embeddings
    assert "The weights need 12,940 MiB of VRAM, and only 12,844 MiB are free." in said


@pytest.mark.parametrize(
    ("fake", "pins", "launches", "message"),
    [
        ({"available": [GiB]}, {}, 1, r"(?s)than the 1,024 MiB left.*It fits with --context \d"),
        ({"available": [REPORTED]}, {"ubatch": 1792, "draft_tokens": 3}, 1, "with --ubatch-size"),
        ({"errors": [GRAPHS]}, {"cuda_graphs": True}, 1, "Run with --no-cuda-graphs"),
        ({"errors": ["Qwen3.6 family runtime requires compute capability 12.0"]}, {}, 1, "GGUF"),
        ({"errors": ["unknown argument: --x"]}, {}, 1, "refused a setting"),
        ({"errors": ["something new"]}, {}, 1, "It said: something new\n"),
    ],
)
def test_when_there_is_no_way_out(model, tmp_path, fake, pins, launches, message):
    fake = FakeNinfer(tmp_path, **fake)
    with pytest.raises(EngineFailure, match=message):
        start(model, fake, Goal(LONG.pinned | pins))
    assert len(fake.launches) == launches


def test_it_gives_up_after_three_new_plans(model, cards, tmp_path):
    cards.append(Gpu("RTX 5090", 32 * GiB))
    fake = FakeNinfer(tmp_path, errors=[NO_FIGURES] * 9)
    with pytest.raises(EngineFailure, match="ran out of memory"):
        start(model, fake, Goal())
    contexts = [each["options"]["--max-context"] for each in fake.launches]
    assert (len(contexts), contexts) == (4, sorted(set(contexts), reverse=True))


def test_the_errors_of_an_automatic_capacity():
    minimum = (
        "minimum Engine runtime reservation requires 70 bytes in addition to 30 bytes of automatic "
        "headroom, but only 9 bytes are available after weights"
    )
    headroom = (
        "automatic KV headroom requires 30 bytes, but only 9 bytes are available after weights"
    )
    assert read_shortfall(minimum) == Shortfall(100, 9, for_weights=False)
    assert read_shortfall(headroom) == Shortfall(30, 9, for_weights=False)
    assert diagnose([headroom, "usage: ninfer-serve"], 1).code == "out-of-vram"


def test_a_launch_can_leave_failures_to_its_caller(model, tmp_path):
    fake = FakeNinfer(tmp_path, [REPORTED])
    with pytest.raises(EngineFailure, match="2938879232 bytes, but only 2757591040"):
        start(model, fake, replan=False)
    assert len(fake.launches) == 1


def test_a_launch_can_be_cancelled(model, tmp_path):
    fake, began = FakeNinfer(tmp_path, load_seconds=60), time.monotonic()
    with pytest.raises(EngineFailure) as raised:
        start(model, fake, cancelled=lambda: bool(fake.launches))
    assert raised.value.code == "hung"
    assert time.monotonic() - began < 30


def test_the_request_log_gives_each_request_once(model, tmp_path):
    goal = Goal({"slots": 2, "context": 4096, "draft_tokens": 1, "kv_k": "f16"})
    fake = FakeNinfer(tmp_path)
    running = launch(survey(model, goal, Setup(str(fake.path))), goal)
    with running.engine as engine, engine.client() as client:
        for text in ("a b c", "a b c d e"):
            question = {"model": running.alias, "messages": [{"role": "user", "content": text}]}
            client.post("/v1/chat/completions", json=question).raise_for_status()
        first, second = (engine.request_log.next_timings(1) for _ in range(2))
        with pytest.raises(EngineError, match="no finished request"):
            engine.request_log.next_timings(0.01)
    assert fake.launches[0]["reservation"] == running.plan.budget.reservation
    assert [(each["cache_n"], each["prompt_n"]) for each in (first, second)] == [(0, 4), (4, 2)]
    assert (first["predicted_n"], first["reasoning_n"], first["draft_n_accepted"]) == (17, 5, 3)
    assert 16_000 / first["predicted_ms"] == pytest.approx(45 * 1.53)


def test_run_finds_the_engine_on_the_path(model, tmp_path):
    FakeNinfer(tmp_path)
    environment = without_cards(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    done = tightfit("run", model.path, "Hello", "-n", "8", "--json", env=environment)
    answer = json.loads(done.stdout)
    assert (answer["reasoning_content"], answer["content"]) == ("hm " * 4, "w0 w1 w2 w3 ")
    assert (answer["finish_reason"], answer["timings"]["predicted_n"]) == ("length", 8)
    done = tightfit("run", model.path, "word " * 100, "--context", "64", env=environment)
    assert (done.returncode, "a larger --context" in done.stderr) == (2, True)


def test_a_missing_engine_gets_the_steps_that_suit_the_machine(model, monkeypatch, cards, tmp_path):
    def refusal(engine=None):
        with pytest.raises(BadInput) as raised:
            survey(model, LONG, Setup(engine))
        return str(raised.value)

    monkeypatch.setenv("PATH", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(driver, "sys", type("sys", (), {"platform": "linux"}))
        assert "git clone -b qwen3.8-27b-rtx5080-128k-vision-v1.5 https:" in refusal()
        assert "git clone" in refusal(str(tmp_path / "ninfer-serve"))
        assert "wsl --install" not in refusal()
        driver.sys.platform = "win32"
        assert "wsl --install" in refusal()
    cards.append(Gpu("RTX 4090", 24 * GiB, compute_capability=(8, 9)))
    assert "RTX 4090 has 8.9" in refusal()
    assert "git clone" not in refusal()


def test_the_card_is_numbered_as_cuda_sees_it(model, monkeypatch, cards, tmp_path):
    cards += [Gpu("RTX 4090", 24 * GiB), Gpu("RTX 5080", 16 * GiB, GiB, device="CUDA1")]
    fake = FakeNinfer(tmp_path)
    for visible in ("0,1", "1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        start(model, fake)
    assert [each["options"]["--device"] for each in fake.launches] == [1, None]


def test_an_engine_of_the_wrong_kind(model, tiny, tmp_path):
    upstream = FakeNinfer(tmp_path / "upstream", usage="--max-context N")
    llama = FakeNinfer(tmp_path / "llama", usage="--ctx-size N")
    for opened, engine, message in [
        (model, "embedded", "is llama.cpp, which cannot run a .ninfer file"),
        (model, llama.path, "is llama.cpp, which cannot run a .ninfer file"),
        (model, upstream.path, "has no --embedding-host"),
        (model, sys.executable, "does not answer --help as ninfer-serve does"),
        (locate(str(tiny)), upstream.folder, "is NInfer, which runs only .ninfer files"),
    ]:
        with pytest.raises(BadInput, match=message):
            survey(opened, Goal(), Setup(str(engine)))

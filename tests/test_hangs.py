"""An engine that hangs is restarted, and one that is slow is left alone."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from support.command import eventually, has_ended, posix_signals, serving
from support.talk import FROM_DISK, Talk, warnings, words
from tightfit.engine import process, vitals
from tightfit.engine.command import Command
from tightfit.engine.failures import EngineFailure
from tightfit.engine.watchdog import FOR_A_SLOT, Watchdog
from tightfit.settings import Settings

pytestmark = pytest.mark.usefixtures("fresh_home")
ENDLESS = {"prompt": words(0, 200), "ignore_eos": True, "n_predict": 250_000, "stream": True}
# 500 tokens a second for prompts, and 20 for answers.
FAST = {"cache_n": 0, "prompt_n": 2000, "prompt_ms": 4000, "predicted_n": 20, "predicted_ms": 1000}


@posix_signals
@pytest.mark.slow
def test_a_stopped_engine_is_noticed_and_a_shutdown_does_not_wait_for_it(tiny):
    """Both servers wait for the watchdog at the same time."""
    with (
        serving(tiny, "--context", "256k") as server,
        serving(tiny, *FROM_DISK) as leaving,
        ThreadPoolExecutor() as pool,
    ):
        other = leaving.engine
        Talk().say(leaving, words(1, 300))
        other.suspend()
        leaving.process.terminate()
        with server.http.stream("POST", "/completion", json=ENDLESS) as response:
            lines = response.iter_lines()
            next(lines)
            (engine := server.engine).suspend()
            following = pool.submit(server.complete, words(2, 100))
            eventually(lambda: server.http.get("/health").status_code == 503, 120)
            assert server.status()["state"] == "stalled"
            error = json.loads([line for line in lines if line][-1][6:])["error"]
        assert (error["code"], error["message"][:15]) == (502, "The engine hung")
        assert following.result().json()["timings"]["predicted_n"] == 24
        assert server.http.get("/health").status_code == 200
        assert (server.status()["restarts"], has_ended(engine)) == (1, True)
        assert "The engine hung" in warnings(server)
        leaving.process.wait(60)
        assert has_ended(other)


def seconds_until_ended(watchdog, patience, busy):
    """None if it is still left alone after a day."""
    with watchdog.expecting(patience):
        ticks = range(1, 24 * 3600)
        return next((now for now in ticks if watchdog.tick(1, busy)), None)


def measured(uses_device=False, **timings):
    watchdog = Watchdog(Settings(context=200_000), uses_device)
    watchdog.note_timings(FAST | timings)
    return watchdog


def test_a_busy_engine_is_judged_by_its_pace():
    gpu, deep, slow = measured(True), measured(), measured(prompt_ms=2_000_000)
    assert 300 < seconds_until_ended(gpu, gpu.for_a_token(2000), busy=True) < 330
    assert 600 < seconds_until_ended(gpu := measured(True), gpu.for_a_prompt(2000), busy=True) < 630
    # A restored conversation jumps to a depth at which a batch may take 50 times as long.
    assert seconds_until_ended(deep, deep.for_a_prompt(150_000), busy=True) > 40 * 60
    assert seconds_until_ended(slow, slow.for_a_prompt(2000), busy=True) > 5 * 3600
    assert seconds_until_ended(gpu := measured(), gpu.for_a_whole_answer(9), busy=True) is None


def test_a_first_request_has_time_to_compile_kernels():
    for patience in (Watchdog.for_a_prompt, Watchdog.for_a_token):
        fresh = Watchdog(Settings(), uses_device=True)
        assert seconds_until_ended(fresh, patience(fresh, 10), busy=True) > 30 * 60


def test_a_still_engine_is_given_up_soon_unless_it_may_wait_for_a_device():
    cpu, gpu, answering = measured(), measured(True), measured(True)
    assert seconds_until_ended(cpu, cpu.for_a_prompt(150_000), busy=False) < 60
    assert seconds_until_ended(answering, answering.for_a_token(150_000), busy=False) < 60
    assert 300 < seconds_until_ended(gpu, gpu.for_a_prompt(2000), busy=False) < 330


def test_a_save_waits_for_the_batch_of_a_request_that_has_left():
    watchdog = measured(prompt_ms=2_000_000)
    with watchdog.expecting(watchdog.for_a_prompt(2000)):
        pass
    assert seconds_until_ended(watchdog, FOR_A_SLOT, busy=True) > 5 * 3600


def test_tokenising_is_no_hang_and_hides_none():
    def ended_under_calls():
        for _ in range(3600):
            with watchdog.expecting(None):
                if watchdog.tick(1, False):
                    return True
        return False

    watchdog = measured()
    assert not ended_under_calls()
    with watchdog.expecting(watchdog.for_a_token(10)):
        assert ended_under_calls()
    assert 600 < seconds_until_ended(measured(), None, busy=True) < 630


@pytest.mark.parametrize("computes", [False, True])
def test_clients_that_give_up_early_add_up_to_a_hang(computes):
    watchdog, verdicts = measured(), []
    for _ in range(2):
        with suppress(TimeoutError), watchdog.expecting(FOR_A_SLOT if computes else None):
            verdicts += [watchdog.tick(1, False) for _ in range(30)]
            raise TimeoutError
        verdicts += [watchdog.tick(1, False) for _ in range(100)]
    assert not any(verdicts[:130]) and any(verdicts[130:160])


def test_a_stall_that_ends_in_progress_is_forgiven():
    watchdog = measured()
    with watchdog.expecting(watchdog.for_a_token(10)):
        assert not any(watchdog.tick(1, False) for _ in range(1, 50))
        assert watchdog.is_stalled
        watchdog.note_progress()
        assert not (watchdog.is_stalled or watchdog.tick(1, False))


def test_vitals_see_a_childs_work_and_not_the_machines_sleep(monkeypatch):
    spin = f"import subprocess; subprocess.run([{sys.executable!r}, '-c', 'while True: pass'])"
    with psutil.Popen([sys.executable, "-c", spin], stderr=subprocess.DEVNULL) as wrapper:
        family = eventually(lambda: wrapper.children(recursive=True))
        try:
            watched = vitals.Vitals(wrapper.pid)
            for _ in range(3):
                watched.still_seconds = 9
                eventually(lambda: watched.tick(False) >= 0 and watched.still_seconds == 0)
            for each in wrapper.children(recursive=True):
                each.suspend()
            watched.tick(False)
            after_a_night = time.monotonic() + 8 * 3600
            monkeypatch.setattr(vitals.time, "monotonic", lambda: after_a_night)
            assert watched.tick(False) == 2
            assert 2 <= watched.still_seconds < 5
        finally:
            for each in {*family, *wrapper.children(recursive=True)}:
                each.kill()


def test_an_engine_that_does_nothing_as_it_starts_is_given_up(monkeypatch):
    monkeypatch.setattr(process, "STILL_SECONDS_AT_START", 1)
    with process.Engine() as engine, pytest.raises(EngineFailure, match="hung as it started"):
        engine.start(Command([sys.executable, "-c", "import time; time.sleep(600)"]))
    assert not engine.alive

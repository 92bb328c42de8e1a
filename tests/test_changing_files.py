"""A model's file that changes while it is served."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from support.command import eventually, serving
from support.talk import FROM_DISK, saved, warnings, words
from tightfit.model.model import holds_experts, load_model

pytestmark = [
    pytest.mark.usefixtures("fresh_home"),
    pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be changed there"),
]
PAGED = (*FROM_DISK, "--expert-cache", "1M")


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copy(tiny, tmp_path / "model.gguf")


def swap_experts(path):
    """In place, as `cp` would write another model of the same layout."""
    with path.open("r+b") as file:
        for tensor in filter(holds_experts, load_model(path).tensors.values()):
            file.seek(tensor.offset)
            data, half = file.read(tensor.size), tensor.size // 2
            file.seek(tensor.offset)
            file.write(data[half:] + data[:half])


def tokens(server, seed=1):
    response = server.complete(words(seed, 200), temperature=0, cache_prompt=True)
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


@pytest.mark.parametrize("flags", [PAGED, (*FROM_DISK, "--no-kernels", "--no-repack")])
@pytest.mark.parametrize("keeps_times", [False, True])
@pytest.mark.slow
def test_a_file_that_is_overwritten_is_loaded_again(model, flags, keeps_times):
    with serving(model, *flags) as server:
        old, times = tokens(server), model.stat()
        server.engine.suspend()  # so that it loads no file that is half written
        server.process.suspend()
        swap_experts(model)
        if keeps_times:
            os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
        server.process.resume()
        new = tokens(server)
        assert "was changed or replaced" in warnings(server)
    with serving(model, *flags, "--no-conversations") as fresh:
        assert old != new == tokens(fresh)


def test_an_answer_during_the_change_fails_and_is_not_saved(model):
    request = {"prompt": words(0, 200), "ignore_eos": True, "n_predict": 7000, "stream": True}
    with serving(model, *PAGED) as server:
        with server.http.stream("POST", "/completion", json=request) as response:
            lines = response.iter_lines()
            next(lines)
            swap_experts(model)
            assert "was changed" in [line for line in lines if line][-1]
        eventually(lambda: server.status()["restarts"] and server.status()["state"] == "ready")
        assert saved(server) == []


def test_a_good_copy_heals_a_server_whose_file_was_cut_short(model, tiny, tmp_path):
    with serving(model, *PAGED) as server:
        expected = tokens(server)
        os.truncate(model, model.stat().st_size - 4096)
        assert server.complete(words(2, 200)).status_code in (500, 502)
        assert server.http.get("/health").status_code == 503
        shutil.copy(tiny, tmp_path / "good").replace(model)
        assert tokens(server) == expected
        assert server.http.get("/health").status_code == 200


def test_other_weights_after_a_failed_read_are_no_repair(model, tiny, tmp_path):
    swap_experts(other := shutil.copy(tiny, tmp_path / "other"))
    with serving(model, *PAGED) as server:
        old = tokens(server)
        os.truncate(model, model.stat().st_size - 2**21)
        assert "could not supply" in server.complete(words(2, 200)).text
        model.write_bytes(other.read_bytes())
        assert tokens(server) != old
        assert server.status()["restarts"] == 1


def test_a_file_that_is_replaced_during_its_load_is_not_served(model, dense, tiny, tmp_path):
    def loading_engine():
        with suppress(psutil.Error):
            return next((c for c in server.process.children() if "serve" in c.cmdline()[3:]), None)

    with serving(dense, model, *FROM_DISK) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(server.complete, "a", model="model")
        eventually(lambda: server.models("state")["model"] == "loading")
        (engine := eventually(loading_engine)).suspend()
        shutil.copy(tiny, tmp_path / "new").replace(model)
        engine.resume()
        assert "changed while it was loaded" in first.result().text
        assert server.complete("a", model="model").is_success


def test_a_rename_or_a_new_permission_is_no_change(model, tiny, tmp_path):
    with serving(model, *PAGED) as server:
        expected = tokens(server)
        model.chmod(0o600)
        tokens(server, 2)
        swap_experts(other := shutil.copy(tiny, tmp_path / "other"))
        other.replace(model)
        assert tokens(server) == expected
        assert server.status()["restarts"] == 0

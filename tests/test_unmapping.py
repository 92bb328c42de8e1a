"""On Windows the model's mapping goes once it has loaded. The engine runs under Wine."""

from contextlib import closing, contextmanager
from unittest.mock import Mock

import psutil
import pytest

from support import models
from tightfit.conversations.origin import model_fingerprint
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu
from tightfit.model import shape, watch
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.native.weights import divide
from tightfit.plan.budget import budget_for
from tightfit.plan.rig import Rig
from tightfit.runtime.launch import Listener, launch
from tightfit.runtime.survey import Setup, survey
from tightfit.settings import Settings
from tightfit.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("fresh_home")


@contextmanager
def paging(path, server, **pins):
    """The running engine, once it has read a prompt and answered, and the notices of its start."""
    goal, notices = Goal({"context": 1024, "expert_cache": MiB, **pins}), []
    found = survey(load_model(path), goal, Setup(str(server)))
    running = launch(found, goal, Listener(notice=notices.append))
    with running.engine as engine, engine.client() as client:
        request = {"prompt": list(range(300, 340)), "n_predict": 8, "ignore_eos": True}
        assert client.post("/completion", json=request).json()["tokens_predicted"] == 8
        yield running, notices


def mapped_shards(running):
    mapped = {part.path for part in psutil.Process(running.engine.pid).memory_maps()}
    return [str(shard.path) in mapped for shard in running.model.shards]


def test_the_mapping_is_gone_and_the_plan_counted_the_copies(windows_server, tiny_mtp):
    with paging(tiny_mtp, windows_server, draft_tokens=2) as (running, notices):
        assert (mapped_shards(running), notices) == ([False], [])
        assert running.engine.job.read().dense_bytes == running.plan.budget.ram.weights
        # Reads through the OS's cache would keep a section of the file alive.
        path = str(running.model.path)
        assert [each.position for each in psutil.Process().open_files() if each.path == path] == [0]


def test_a_file_with_a_table_that_stays_on_disk_stays_mapped(windows_server, split, monkeypatch):
    """Plain embeddings stand in for such a table, which has over 4 GiB."""
    monkeypatch.setattr(shape, "_TABLE", "token_embd.weight")
    monkeypatch.setattr(shape, "_ARCHITECTURES", (models.TINY.arch,))
    monkeypatch.setattr(shape, "_LARGEST_LOADED", 0)
    with paging(split, windows_server) as (running, (notice,)):
        assert mapped_shards(running) == [False, True, False]
        assert "stays mapped, for token_embd.weight" in notice


def test_on_linux_the_embeddings_stay_in_the_mapping(further_server, tiny):
    with paging(tiny, further_server) as (running, notices):
        assert (mapped_shards(running), notices) == ([True], [])
        embeddings = running.model.tensors["token_embd.weight"].size
        copied = running.engine.job.read().dense_bytes
        assert copied == running.plan.budget.ram.weights - embeddings


@pytest.mark.parametrize("name", ["granite", "tiny"])
@pytest.mark.parametrize("gpu_layers", [0, 2, 99])
def test_every_weight_in_ram_is_copied_once_with_tied_embeddings_too(name, gpu_layers, request):
    model, gpus = load_model(request.getfixturevalue(name)), (Gpu("card", 8 * GiB),)
    settings = Settings(gpu_layers=gpu_layers, cpu_moe_layers=99, expert_cache=MiB, mmap=True)
    weights = divide(model, settings, gpus)
    copies = [*weights.resident, *weights.embeddings]
    assert [each.name for each in copies].count("token_embd.weight") == 1
    planned = budget_for(Rig(shape_of(model), gpus, 8 * GiB, (8 * GiB,)), settings).ram.weights
    assert sum(each.size for each in copies) == planned


def test_a_server_names_its_model_without_reading_the_file_again(tiny, monkeypatch):
    model = load_model(tiny)
    expected, files = model_fingerprint(model), watch.FileWatch([model.path])
    monkeypatch.setattr(watch, "sampled_digest", Mock(side_effect=AssertionError))
    with closing(files):
        assert model_fingerprint(model, files.digest) == expected

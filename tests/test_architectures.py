"""The sizes of recent architectures, against the engine's own projection of a hollow stand-in."""

import json
from dataclasses import replace

import psutil
import pytest

from support import architectures
from support.architectures import ARCHITECTURES
from support.command import serving, tightfit
from support.talk import FROM_DISK, Talk, saved, words
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.native.weights import divide
from tightfit.plan.budget import budget_for
from tightfit.plan.caches import checkpoint_bytes
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.plan.rig import Rig
from tightfit.runtime.check import check
from tightfit.runtime.launch import launch
from tightfit.runtime.recovery import NO_ROTATION
from tightfit.runtime.survey import Setup, survey
from tightfit.settings import Settings
from tightfit.units import GiB, MiB

LONG = {"context": 131_072, "kv_k": "f16", "ubatch": 512}
# The engine rounds to MiB, so it takes many slots for a small state to show.
MANY = {"context": 4096, "kv_k": "q8_0", "ubatch": 1024, "slots": 32, "kv_unified": True}
SIDED = LONG | {"side_slot": True}
REWINDING = ("deepseek32", "glm-dsa", "hy_v4", "minimax-m3", "mistral-large4")
TABLE = "per_layer_token_embd.weight"
ROWS_OF_5_GIB = 5 * GiB // 544


@pytest.fixture(scope="module")
def surveyed():
    """Asks each engine what it can do only once, and lends it all the RAM that it wants."""
    known = {}

    def for_model(model, engine):
        if engine not in known:
            known[engine] = survey(model, Goal(vram=0), Setup(engine))
        machine = replace(known[engine].machine, ram_available=1024 * GiB)
        return replace(known[engine], model=model, machine=machine)

    return for_model


def compared(facts, pins):
    rows = check(facts, facts.plan(Goal(pins)))
    return {row.part: (row.planned / MiB, row.engine / MiB) for row in rows}


def agree(planned, engine):
    """The engine rounds down, and has 64 KiB more for each indexer."""
    return engine - 0.5 <= planned < engine + 1


def standin(tmp_path, architecture, **options):
    return load_model(architectures.write(tmp_path / "m.gguf", architecture, **options))


def machine(ram, *gpus):
    return Machine("test", "linux", ram, ram, 4, gpus)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sizes_match_the_engines_projection(
    architecture, further_server, surveyed, tmp_path, monkeypatch
):
    monkeypatch.setenv(NO_ROTATION, "1")  # whose matrices, up to 1 MiB a layer, are not planned
    model = standin(tmp_path, architecture)
    assert shape_of(model).known
    for pins in (LONG, MANY, SIDED):
        sizes = compared(surveyed(model, further_server), pins)
        planned, engine = sizes["caches"]
        assert engine > 0 and agree(planned, engine)
        planned, engine = sizes["weights"]
        assert planned == pytest.approx(engine, abs=3)
        planned, engine = sizes["compute"]
        assert engine - 64 < planned
        assert planned < 1.7 * engine or pins is not LONG


@pytest.mark.parametrize("architecture", ["deepseek4", "deepseek32", "glm5-next", "qwen4exp"])
def test_the_embedded_engine_takes_more_to_rank_a_context(architecture, surveyed, tmp_path):
    sizes = compared(surveyed(standin(tmp_path, architecture), "embedded"), LONG)
    planned, engine = sizes["compute"]
    assert engine - 64 < planned < 1.3 * engine


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama4", {"attention.sliding_window": 0}),
        ("llama4", {"attention.sliding_window": 100, "attention.sliding_window_pattern": 2}),
        ("glm-dsa", {"context_length": 202_752}),
        ("glm-dsa", {"attention.indexer.types": [1, 0, 0, 0, 0, 0, 0, 1]}),
        ("deepseek4", {"nextn_predict_layers": 1}),
    ],
)
def test_keys_that_change_the_rules(architecture, keys, further_server, surveyed, tmp_path):
    model = standin(tmp_path, architecture, keys=keys)
    sizes = compared(surveyed(model, further_server), LONG)
    for planned, engine in (sizes["caches"], sizes["weights"]):
        assert agree(planned, engine)


@pytest.mark.parametrize(
    "architecture", ["bailingmoe3", "deepseek4", "deepseek32", "glm5-next", "qwen4exp"]
)
def test_sizes_with_an_mtp_block(architecture, further_server, surveyed, tmp_path):
    facts = surveyed(standin(tmp_path, architecture, mtp="inside"), further_server)
    for pins in ({"draft_tokens": 2}, {"spec_type": "none"}):
        sizes = compared(facts, LONG | pins)
        assert agree(*sizes["caches"]) and agree(*sizes["weights"])


def test_the_embedded_engine_holds_gemmas_tied_embeddings_twice(surveyed, tmp_path):
    facts = surveyed(standin(tmp_path, "gemma4"), "embedded")
    assert agree(*compared(facts, LONG)["weights"])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_that_cannot_rewind_has_checkpoints(architecture, tmp_path):
    size = checkpoint_bytes(shape_of(standin(tmp_path, architecture)), Settings())
    assert (size == 0) == (architecture in REWINDING)


@pytest.mark.parametrize("architecture", ["deepseek4", "glm-dsa", "lfm2moe", "mellum", "rwkv7"])
def test_the_engines_log_tells_whether_it_rewinds(architecture, tmp_path):
    model, goal = standin(tmp_path, architecture), Goal({"context": 512}, vram=0)
    running = launch(survey(model, goal, Setup("embedded")), goal)
    running.engine.stop()
    assert running.engine.log.rewinds == (architecture in REWINDING)


@pytest.mark.parametrize(("architecture", "blocks"), [("deepseek4", 4), ("muse-glimmer", 1)])
@pytest.mark.slow
def test_a_shared_opening_is_saved_and_reused(architecture, blocks, tmp_path, fresh_home):
    model = standin(tmp_path, architecture, keys={"block_count": blocks})
    is_sized = checkpoint_bytes(shape_of(model), Settings()) > 0
    assert is_sized == shape_of(model).known == (architecture == "deepseek4")
    system = [{"role": "system", "content": words(1, 1100)}]
    with serving(model.path, *FROM_DISK) as server:
        Talk(system).say(server, words(2, 100))
    with serving(model.path, *FROM_DISK) as server:
        assert Talk(system).say(server, words(3, 100))["cache_n"] > 1100
        assert sum(each["shared"] for each in saved(server)) == 1


def test_a_device_holds_a_copy_of_the_cache_that_it_borrows(tmp_path):
    """Of the layers 5 to 7, only the first has rows of its own: 640 values for each token."""
    shape, gpu = shape_of(standin(tmp_path, "deepseek41")), Gpu("card", 8 * GiB)

    def cached(gpu_layers):
        settings = Settings(context=65_536, gpu_layers=gpu_layers)
        budget = budget_for(Rig(shape, (gpu,), 8 * GiB, (8 * GiB,)), settings)
        return budget.ram.kv + budget.gpus[0].kv

    assert cached(4) == cached(0)
    assert cached(3) == cached(2) == cached(0) + 65_536 * 640 * 2


@pytest.mark.parametrize(("architecture", "sided"), [("minimax-m3", False), ("glm-dsa", True)])
def test_no_side_slot_where_it_would_turn_sparse_attention_off(architecture, sided, tmp_path):
    shape, goal = shape_of(standin(tmp_path, architecture)), Goal(saves_conversations=True)
    assert make_plan(shape, machine(64 * GiB), goal, Capabilities()).settings.side_slot == sided


def test_a_large_table_is_on_disk_only_for_an_engine_that_leaves_it_there(tmp_path):
    model = standin(tmp_path, "qwen4exp", table_rows=ROWS_OF_5_GIB)
    shape, size = shape_of(model), model.tensors[TABLE].size
    current, older = Capabilities(), Capabilities(tables_on_demand=False)
    assert make_plan(shape, machine(3 * GiB), Goal(), current).fits
    assert not make_plan(shape, machine(3 * GiB), Goal(), older).fits
    lazy, whole = (make_plan(shape, machine(64 * GiB), Goal(), e).budget for e in (current, older))
    assert (lazy.tables_on_disk, whole.tables_on_disk) == (size, 0)
    assert whole.ram.weights - lazy.ram.weights == size

    moved = Settings(gpu_layers=99, tensor_overrides=(("token_embd", "CUDA0"),))
    division = divide(model, moved, [Gpu("card", 8 * GiB)])
    read = {extent.name for extent in (*division.resident, *division.uploaded)}
    assert "token_embd.weight" in read and TABLE not in read


def test_a_table_of_4_gib_or_less_is_loaded(tmp_path):
    shape = shape_of(standin(tmp_path, "qwen4exp", table_rows=4 * GiB // 544))
    assert not shape.tables and TABLE in [tensor.name for tensor in shape.inputs]


def test_engines_say_whether_they_leave_tables_on_disk(
    dense, llama_server, further_server, surveyed
):
    facts = [surveyed(load_model(dense), engine) for engine in (llama_server, further_server)]
    assert [each.description.capabilities.tables_on_demand for each in facts] == [False, True]


def test_the_plan_shows_the_table(tmp_path):
    path = standin(tmp_path, "qwen4exp", table_rows=ROWS_OF_5_GIB).path
    assert "5.00 GiB of embedding tables, read as needed" in tightfit("plan", path).stdout
    done = tightfit("plan", path, "--json", "--check", "--context", "4k", "--vram", "0")
    assert done.returncode == 0
    assert json.loads(done.stdout)["disk"] == {"experts": 0, "tables": ROWS_OF_5_GIB * 544}


@pytest.mark.parametrize("pins", [{}, {"expert_cache": 64 * MiB}], ids=["resident", "paged"])
def test_the_engine_answers_without_reading_the_table(pins, tmp_path, fresh_home):
    model = standin(tmp_path, "qwen4exp", table_rows=ROWS_OF_5_GIB)
    goal = Goal({"context": 512, **pins}, ram=2 * GiB, vram=0)
    running = launch(survey(model, goal, Setup("embedded")), goal)
    try:
        with running.engine.client() as client:
            body = {"prompt": [300, 301, 302], "n_predict": 2}
            client.post("/completion", json=body, timeout=300).raise_for_status()
        held = psutil.Process(running.engine.pid).memory_info().rss
    finally:
        running.engine.stop()
    assert any(f"{TABLE} (size = 5119 MiB) lazy read" in line for line in running.engine.log)
    assert held < running.plan.budget.ram.used < 2 * GiB

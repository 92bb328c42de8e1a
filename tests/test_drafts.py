"""MTP: judged by its tensors, found in a file of its own, and dropped if it stops a start."""

import json
import re
from dataclasses import replace

import pytest

from support import architectures, models
from support.command import tightfit
from support.hub import gguf_bytes, running_hub
from tightfit.engine.failures import EngineFailure
from tightfit.engine.flags import Dialect, server_flags
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.choose import FileSet
from tightfit.model.locate import locate
from tightfit.model.model import load_model
from tightfit.model.pull import pull
from tightfit.model.shape import shape_of
from tightfit.plan.layout import layer_count
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.launch import Listener, launch
from tightfit.runtime.recovery import NO_ROTATION, recover
from tightfit.runtime.survey import Setup, survey
from tightfit.units import GiB, MiB

MTP_BLOCK = f"blk.{models.TINY.layers}."
SHORT = {"context": 1024}


def in_trunk(name):
    return not name.startswith(MTP_BLOCK)


def in_draft(name):
    return name.startswith(MTP_BLOCK) or not name.startswith("blk.")


class Notes(list):
    note = list.append

    def update(self, *_):
        pass


@pytest.fixture
def pair(tmp_path):
    """As llama.cpp's converter writes them, with --no-mtp and with --mtp."""
    folder = tmp_path / "我的 模型"
    folder.mkdir()
    model = models.part_of_mtp(folder / "m-Q4_K_M.gguf", in_trunk, blocks=0)
    return model, models.part_of_mtp(folder / "mtp-m-Q8_0.gguf", in_draft)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


def planned(model, *gpus, **pins):
    machine = Machine("test", "linux", 16 * GiB, 16 * GiB, 4, gpus)
    return make_plan(shape_of(model), machine, Goal(SHORT | pins), Capabilities())


def answered(model, engine, **pins):
    """Returns the engine, which is stopped, its timings for a few tokens, and the notices."""
    goal, notices = Goal(SHORT | pins, vram=0), []
    running = launch(survey(model, goal, Setup(engine)), goal, Listener(notice=notices.append))
    try:
        with running.engine.client() as client:
            body = {"prompt": [300, 301, 302], "n_predict": 8, "ignore_eos": True}
            answer = client.post("/completion", json=body, timeout=300).raise_for_status()
    finally:
        running.engine.stop()
    return running, answer.json()["timings"], notices


def test_a_key_without_the_tensors_gives_no_drafts(tmp_path):
    model = load_model(models.part_of_mtp(tmp_path / "m.gguf", in_trunk))
    shape = shape_of(model)
    assert (len(shape.layers), shape.draft_layers, layer_count(shape)) == (4, (), 6)
    running, timings, notices = answered(model, "embedded")
    assert (running.plan.settings.spec_type, timings["predicted_n"], notices) == ("none", 8, [])
    with pytest.raises(BadInput, match="no MTP block to draft with"):
        planned(model, spec_type="draft-mtp")


def test_a_deepseek_v4_with_only_the_key_keeps_its_last_layer(tmp_path):
    path = architectures.write(tmp_path / "m.gguf", "deepseek4", keys={"nextn_predict_layers": 1})
    shape = shape_of(load_model(path))
    assert (len(shape.layers), shape.draft_layers) == (architectures.BLOCKS, ())


def test_an_architecture_without_an_mtp_graph_does_not_draft(tmp_path):
    model = load_model(architectures.write(tmp_path / "m.gguf", "glm4", mtp="inside"))
    assert planned(model).settings.spec_type == "none"
    assert layer_count(shape_of(model)) == architectures.BLOCKS + 2
    with pytest.raises(BadInput, match="cannot draft with MTP for this architecture, glm4"):
        planned(model, draft_tokens=3)


@pytest.mark.parametrize("engine", ["embedded", "further_server", "llama_server"])
def test_engines_draft_with_a_file_beside_the_model(engine, pair, further_server, request):
    engine = engine if engine == "embedded" else request.getfixturevalue(engine)
    running, timings, notices = answered(locate(str(pair[0])), engine)
    assert running.model.draft.path == pair[1]
    assert timings["draft_n"] > 0 and notices == []


def test_the_pager_leaves_a_draft_file_alone(pair):
    running, timings, _ = answered(locate(str(pair[0])), "embedded", expert_cache=4 * MiB)
    assert timings["draft_n"] > 0
    assert len(running.engine.job.pager.layers) == models.TINY.layers


@pytest.mark.parametrize(
    ("architecture", "draft"),
    [("gemma4", "gemma4-assistant"), ("deepseek4", None), ("qwen4exp", None), ("glm-dsa", None)],
)
def test_the_budget_covers_a_draft_file(architecture, draft, further_server, tmp_path):
    path = architectures.write(tmp_path / "m.gguf", architecture)
    architectures.write(tmp_path / "mtp-m.gguf", draft or architecture, mtp=not draft and "alone")
    running, timings, _ = answered(locate(str(path)), further_server, context=16_384)
    log = "\n".join(running.engine.log).partition("loading draft model")[2]
    sizes = re.findall(r"(model|KV|compute) buffer size = +([\d.]+) MiB", log)
    compute = max(float(size) for kind, size in sizes if kind == "compute")
    taken = compute + sum(float(size) for kind, size in sizes if kind != "compute")
    assert timings["draft_n"] > 0
    assert 0.9 * taken < running.plan.budget.ram.draft / MiB < 1.5 * taken


def test_a_draft_file_follows_the_output_to_the_gpu(pair):
    model, card = locate(str(pair[0])), Gpu("card", 8 * GiB)
    embeddings = model.tensors["token_embd.weight"].size
    assert layer_count(shape_of(model)) == models.TINY.layers + 1
    for gpu_layers, draft_layers in ((1, "999"), (0, "0")):
        plan = planned(model, card, gpu_layers=gpu_layers, draft_tokens=2)
        flags = dict(server_flags(model, plan, Dialect()))
        assert (flags["--model-draft"], flags["--gpu-layers-draft"]) == (str(pair[1]), draft_layers)
        on_gpu = plan.budget.gpus[0].draft
        assert on_gpu > model.draft.weight_bytes - embeddings if gpu_layers else on_gpu == 0
        assert plan.budget.ram.draft > embeddings
    without = planned(model, card, spec_type="none")
    assert "--model-draft" not in dict(server_flags(model, without, Dialect()))
    assert without.budget.ram.draft == without.budget.gpus[0].draft == 0


def test_the_engine_puts_a_draft_file_where_it_is_planned(pair, llama_server):
    model, goal = locate(str(pair[0])), Goal(SHORT | {"gpu_layers": 99, "draft_tokens": 2})
    running = launch(survey(model, goal, Setup(llama_server)), goal)
    running.engine.stop()
    log = "\n".join(running.engine.log).partition("loading draft model")[2]
    (size,) = re.findall(r"Vulkan0 model buffer size = +([\d.]+) MiB", log)
    planned = shape_of(model).draft_file.other_bytes
    assert float(size) == pytest.approx(planned / MiB, abs=0.02)
    assert running.plan.budget.gpus[0].draft > planned


def test_only_a_fitting_file_is_taken_from_a_folder(pair, tiny_mtp):
    (model, draft), folder, notes = pair, pair[0].parent, Notes()
    assert locate(str(folder)).draft.path == draft
    (folder / "MTP").mkdir()
    draft = draft.rename(folder / "MTP" / "m-Q8_0-MTP.gguf")
    assert locate(str(model)).draft.path == draft

    draft.rename(folder / "mtp-other-Q8_0.gguf")
    (folder / "mtp-m-Q4_0.gguf").write_bytes(tiny_mtp.read_bytes())  # a whole model
    assert (locate(str(model), notes).draft, notes) == (None, [])
    models.part_of_mtp(folder / "mtp-m-F16.gguf", in_draft, shape=replace(models.TINY, vocab=512))
    (folder / "mtp-m-Q8_0.gguf").write_bytes(tiny_mtp.read_bytes()[:100])
    assert locate(str(model), notes).draft is None
    assert "is truncated" in notes[0] and "made for another model" in notes[1]

    model.write_bytes(tiny_mtp.read_bytes())
    models.part_of_mtp(folder / "mtp-m-Q8_0.gguf", in_draft)
    assert locate(str(model)).draft is None  # it has a block of its own


def test_a_copy_of_a_repository_has_its_draft_above_the_model(pair):
    folder = pair[0].parent
    (folder / "Q4_K_M").mkdir()
    path = pair[0].rename(folder / "Q4_K_M" / pair[0].name)
    model = locate(str(folder))
    assert (model.path, model.draft.path) == (path, pair[1])


def test_a_draft_file_is_no_model(pair, hub):
    hub.repos["org/repo"] = {"dspark-m-Q8_0.gguf": gguf_bytes(architecture="dflash", size=8 * MiB)}
    for spec in (str(pair[1]), "org/repo", "org/repo:Q8_0"):
        with pytest.raises(BadInput, match="only drafts for another model"):
            locate(spec)
    assert hub.sent < 8 * MiB


@pytest.mark.parametrize("side", ["dspark", "dflash", "eagle3", "mtp", "mmproj"])
def test_side_files_are_not_on_offer(side):
    offer = FileSet(["m-MXFP4.gguf", f"{side}-m-MXFP4.gguf", f"{side}-m-BF16.gguf"])
    assert offer.choose("", "org/repo") == offer.choose("mxfp4", "org/repo")
    assert offer.choose("", "org/repo").name == "m-MXFP4"
    with pytest.raises(BadInput, match=r"has no BF16. On offer: MXFP4\."):
        offer.choose("BF16", "org/repo")


def test_a_repositorys_draft_file_is_planned_and_fetched(pair, hub):
    model, draft = (path.read_bytes() for path in pair)
    hub.repos["org/repo"] = {"m-Q4_K_M.gguf": model, "mtp-m-BF16.gguf": draft}
    hub.repos["org/repo"] |= {
        "mtp-m-Q8_0.gguf": draft,
        "mmproj.gguf": gguf_bytes(architecture="clip"),
    }
    previewed = locate("org/repo", download=False)
    assert previewed.draft.path.name == "mtp-m-Q8_0.gguf" and not previewed.draft.path.exists()
    assert planned(previewed).settings.spec_type == "draft-mtp"
    assert locate("org/repo") == previewed
    pulled = pull("org/repo", Notes(), verify=True).to_json()
    assert pulled["draft"] == pulled["files"][-1]["path"] == str(previewed.draft.path)
    assert previewed.draft.path.read_bytes() == draft


def test_a_model_stored_without_its_draft_opens_and_gains_it_by_a_pull(pair, hub, tmp_path):
    hub.repos["org/repo"] = {"m.gguf": pair[0].read_bytes()}
    path = locate("org/repo").path
    (record,) = (tmp_path / "home").rglob("record.json")
    earlier = json.loads(record.read_bytes())
    for entry in earlier["models"].values():
        del entry["draft"]
    record.write_text(json.dumps(earlier), encoding="utf-8")
    hub.repos["org/repo"]["mtp-m.gguf"] = pair[1].read_bytes()
    hub.requests.clear()
    assert (locate("org/repo").draft, hub.requests) == (None, [])
    updated = pull("org/repo", Notes()).model
    assert (updated.path, updated.draft.path.name) == (path, "mtp-m.gguf")


@pytest.mark.parametrize("apart", [False, True], ids=["inside", "apart"])
def test_drafts_that_stop_a_start_are_dropped(apart, pair):
    if apart:
        models.part_of_mtp(pair[1], lambda name: in_draft(name) and "nextn.enorm" not in name)
    else:  # the engine asserts that this architecture has only one
        models.part_of_mtp(pair[0], bool, blocks=2)
    model = locate(str(pair[0]))
    running, timings, (notice,) = answered(model, "embedded", kv_k="q8_0")
    assert "did not start with MTP drafts" in notice and "nextn" in notice
    assert (running.plan.settings.spec_type, running.rotates_cache) == ("none", True)
    assert timings["predicted_n"] == 8
    with pytest.raises(
        EngineFailure, match=r"(?s)cannot start with .* MTP .*Leave out --spec-type"
    ):
        answered(model, "embedded", spec_type="draft-mtp")


def test_an_abort_without_a_cause_tries_the_rotation_and_then_the_drafts(tiny_mtp):
    goal, failure = Goal(SHORT | {"kv_k": "q8_0"}), EngineFailure("engine-aborted", "It aborted.")
    facts = survey(load_model(tiny_mtp), goal, Setup("embedded"))
    attempt, steps = Attempt(facts, goal, facts.plan(goal)), []
    with pytest.raises(EngineFailure, match="It aborted"):
        for _ in range(9):
            attempt = recover(attempt, failure, [], lambda _: None)
            steps.append((attempt.plan.settings.draft_tokens, NO_ROTATION in attempt.environment))
    assert steps == [(2, True), (0, False), (0, True)]


def test_the_doctor_counts_a_draft_file_only_if_the_script_names_it(pair, tmp_path):
    def codes(more):
        script = pair[0].with_name("start.sh")
        command = f"llama-server -m {pair[0].name} -c 1024 --spec-type draft-mtp {more}"
        script.write_text(command, encoding="utf-8")
        report = json.loads(tightfit("doctor", script, "--json").stdout)
        return [finding["code"] for finding in report["findings"]]

    assert "no-mtp-block" in codes("")
    assert not {"no-mtp-block", "bad-model-file"} & set(codes(f"-md {pair[1].name}"))

"""A second model that drafts: on the real engines, in the plan, and where it cannot work."""

import json
from pathlib import Path

import pytest

from support import models
from support.command import serving, tightfit
from support.launched import about, greedy, launched, logged
from support.talk import FROM_DISK, Talk, warnings, words
from tightfit.engine.flags import Dialect, server_flags
from tightfit.errors import BadInput, EngineError
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.model import companions
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate
from tightfit.model.shape import shape_of
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("fresh_home")
MACHINES = Path(__file__).parents[1] / "examples" / "machines"


def planned(path, machine="p2000", vram=None, **pinned):
    model = with_companions(locate(str(path)), pinned)
    rig = read_machine(MACHINES / f"{machine}.toml")
    return model, make_plan(shape_of(model), rig, Goal(pinned, vram=vram), Capabilities())


def edited(path, base, old, new):
    assert len(old) == len(new)
    path.write_bytes(base.read_bytes().replace(old, new, 1))
    return path


def test_it_drafts_beside_a_paged_model_with_its_own_weights(each_engine, narrow, tmp_path):
    """Each draft has the model's names and sizes. With the model's weights it would never miss."""
    exact = {"kv_k": "f32", "flash_attention": "off", "kv_v": "f32"}  # rounding would tip a tie
    with launched(narrow, each_engine, 0, kernels=False, **exact) as plain:
        expected = greedy(plain)
    assert "draft_n" not in expected["timings"]
    for differs in ("blk.3.ffn_down_exps", "blk.3.attn_output"):
        draft = models.twin(tmp_path / f"{differs}.gguf", narrow, differs)
        pins = {"draft_model": str(draft), "draft_min_p": 0.0, "expert_cache": MiB}
        pins |= {"draft_kv_k": "f32", "draft_kv_v": "f32"}
        with launched(narrow, each_engine, 0, **pins, **exact) as paged:
            answer, sizes = greedy(paged), logged(paged, draft=True)
            assert paged.engine.job.pager.evictions > 50
        assert answer["tokens"] == expected["tokens"]
        assert 0 < answer["timings"]["draft_n_accepted"] < answer["timings"]["draft_n"]
        assert sizes.total() <= paged.plan.budget.ram.draft < sizes.total() + 2 * MiB
        assert sizes.total() > draft.stat().st_size


def test_the_limits_on_a_draft_reach_the_engine(each_engine, dense):
    def timings(**pins):
        with launched(dense, each_engine, 0, draft_model=str(dense), **pins) as running:
            return greedy(running)["timings"], logged(running, draft=True)["RAM", "KV"]

    # The model drafts for itself, so each round yields all of its drafts and one more token.
    one, f16 = timings(draft_tokens=1, draft_min_p=0.0)
    seven, q8 = timings(draft_tokens=7, draft_min_p=0.0, draft_kv_k="q8_0")
    assert one["draft_n"] <= 16 < 24 < seven["draft_n"]
    assert q8 == about(f16 * 34 / 64)
    assert not timings(draft_tokens=7, fewest_draft_tokens=7, draft_min_p=0.9)[0].get("draft_n")


@pytest.mark.parametrize(
    ("pins", "has_weights"),
    [
        ({}, True),
        ({"draft_gpu_layers": 2}, True),
        ({"draft_devices": ("none",)}, False),
        ({"devices": ("none",), "draft_devices": ("Vulkan0",)}, True),
    ],
)
def test_the_plan_counts_it_where_the_engine_puts_it(
    llama_server, narrow, dense, pins, has_weights
):
    with launched(narrow, llama_server, draft_model=str(dense), **pins) as running:
        sizes, own = logged(running, draft=True), logged(running)
    assert bool(sizes["Vulkan0", "model"]) == has_weights
    assert bool(own["Vulkan0", "model"]) == ("devices" not in pins)
    for device, tier in running.plan.tiers.items():
        taken = sum(size for (where, _), size in sizes.items() if where == device)
        assert taken - MiB / 2 <= tier.draft <= taken + 2 * MiB


@pytest.mark.slow
def test_a_conversation_is_restored_with_it_and_without(each_engine, narrow, dense):
    flags = (narrow, "--engine", each_engine, "--vram", "0", "-t", "1", *FROM_DISK)
    talk = Talk()
    with serving(*flags, "-md", dense, "--draft-p-min", "0") as server:
        talk.say(server, words(1, 600))
    before, answers = talk.length, []
    for drafts in (("-md", narrow, "--draft-max", "4", "--draft-p-min", "0"), ()):
        with serving(*flags, *drafts) as server:
            answers.append(talk.copy().say(server, "Go on", max_tokens=12))
            assert answers[-1]["cache_n"] >= before
            assert not warnings(server)
    assert answers[0]["message"] == answers[1]["message"]
    assert answers[0]["draft_n"] > 0


def test_md_names_an_mtp_file_that_lies_elsewhere(tmp_path):
    block = f"blk.{models.TINY.layers}."
    trunk = models.part_of_mtp(tmp_path / "trunk.gguf", lambda name: block not in name)
    (tmp_path / "far").mkdir()
    head = models.part_of_mtp(tmp_path / "far/x.gguf", lambda x: block in x or "blk." not in x)
    with launched(trunk, "embedded", draft_model=str(head)) as running:
        assert greedy(running)["timings"]["draft_n"] > 0
    assert running.plan.settings.spec_type == "draft-mtp"
    assert running.plan.budget.ram.draft > head.stat().st_size
    with pytest.raises(BadInput, match="made for another model"):
        planned(models.dense(tmp_path / "other.gguf"), draft_model=str(head))


def test_another_vocabulary_is_refused_with_the_cause(dense, narrow, smollm, tmp_path):
    token = edited(tmp_path / "token.gguf", dense, b"w700", b"x700")
    mark = b"add_bos_token\7\0\0\0"
    adding = edited(tmp_path / "adding.gguf", dense, mark + b"\0", mark + b"\1")
    for draft, cause in [
        (smollm, "of the kind gpt2, and the model's of the kind llama"),
        (token, "token 962 is '▁x700' in the draft, and '▁w700'"),
        (adding, "only one of them adds a token before each text"),
    ]:
        with pytest.raises(BadInput, match=cause):
            planned(narrow, draft_model=str(draft))


def test_real_vocabularies_are_compared_token_by_token(granite, smollm):
    with pytest.raises(BadInput, match="token 5 is '<file_sep>' in the draft"):
        planned(granite, draft_model=str(smollm))


def test_an_engine_that_drops_the_draft_does_not_serve(narrow, dense, tmp_path, monkeypatch):
    monkeypatch.setattr(companions, "_vocabulary_mismatch", lambda *_: None)
    draft = str(edited(tmp_path / "token.gguf", dense, b"w700", b"x700"))
    with (
        pytest.raises(EngineError, match=r"cannot draft with .*vocab"),
        launched(narrow, "embedded", draft_model=draft),
    ):
        pass


def test_what_cannot_work_is_refused(narrow, dense, tiny, embedder):
    draft = {"draft_model": str(dense)}
    for pins, cause in [
        ({"draft_model": str(tiny)}, "has a recurrent state"),
        ({"draft_model": str(embedder)}, "cannot draft"),
        ({"spec_type": "draft-simple"}, "Give it to -md"),
        (draft | {"spec_type": "draft-mtp"}, "names a whole model"),
        (draft | {"draft_tokens": 2, "fewest_draft_tokens": 3}, "no draft would ever be checked"),
        (draft | {"draft_kv_v": "q8_0", "flash_attention": "off"}, "-ctvd"),
    ]:
        with pytest.raises(BadInput, match=cause):
            planned(narrow, **pins)
    with pytest.raises(BadInput, match="writes no text"):
        planned(embedder, **draft)


def test_flags_without_a_draft_get_a_notice(narrow, dense):
    _, plan = planned(narrow, draft_model=str(dense), spec_type="none", draft_gpu_layers=99)
    assert "nothing comes of --model-draft and --gpu-layers-draft" in " ".join(plan.notices)
    assert not any(tier.draft for tier in plan.tiers.values())


def test_a_draft_takes_room_and_time_on_a_small_card(hollow_35b, tmp_path):
    small = models.write_standin(tmp_path / "small.gguf", "qwen27b", "--hollow", "--layers", "4")
    pins = {"context": 8192, "ubatch": 512, "kv_k": "f16"}
    _, alone = planned(hollow_35b, "rtx5080", **pins)
    model, plan = planned(hollow_35b, "rtx5080", draft_model=str(small), **pins)
    assert plan.budget.gpus[0].draft > 1.5 * GiB
    assert plan.settings.cpu_moe_layers > alone.settings.cpu_moe_layers
    assert plan.prefill.at_start < alone.prefill.at_start
    assert plan.budget.gpus[0].state == alone.budget.gpus[0].state  # only MTP keeps copies
    flags = dict(server_flags(model, plan, Dialect()))
    assert (flags["--model-draft"], flags["--spec-type"]) == (str(small), "draft-simple")

    model, tight = planned(hollow_35b, "rtx5080", 3 * GiB, draft_model=str(small), **pins)
    assert [each.code for each in tight.concessions] == ["draft-on-cpu"]
    assert tight.budget.ram.draft > 2 * GiB
    assert dict(server_flags(model, tight, Dialect()))["--device-draft"] == "none"
    _, slow = planned(hollow_35b, "rtx5080", draft_model=str(small), draft_gpu_layers=0, **pins)
    assert slow.speed.at_start < plan.speed.at_start


def test_a_command_of_2025_is_planned_for(narrow, dense):
    old = ("-md", dense, "-ngld", "99", "--draft-max", "16", "--draft-min", "4", "-cd", "4096")
    done = tightfit("plan", narrow, *old, "-ctkd", "q8_0", "--json")
    settings = json.loads(done.stdout)["settings"]
    assert (settings["draft_tokens"], settings["fewest_draft_tokens"]) == (16, 4)
    assert (settings["spec_type"], settings["draft_kv_v"]) == ("draft-simple", "q8_0")
    assert "-cd" in done.stderr

"""Plans for machines with GPUs. These are computed from headers; no GPU runs here."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from standin import SHAPES
from support import headers
from support.command import tightfit
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.plan.layout import HOST, layout_of
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.units import GiB, MiB

MACHINES = Path(__file__).parents[1] / "examples/machines"
MOE = headers.qwen(SHAPES["qwen35b"])
DENSE = headers.qwen(SHAPES["qwen27b"], mtp=True, projector=900 * MiB)
SMALL = headers.qwen(headers.QWEN_9B)


def planned_on(rig, model, *flags, status=0):
    done = tightfit("plan", model, "--machine", MACHINES / f"{rig}.toml", "--json", *flags)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("ceiling", [(), ("--ram", "6G")])
def test_gtx1060_fits_200k_with_all_attention_on_the_gpu(hollow_35b, ceiling):
    plan = planned_on("gtx1060", hollow_35b, "--context", "200k", *ceiling)
    wanted = {"context": 204_800, "slots": 1, "kv_k": "q8_0", "kv_v": "q8_0", "gpu_layers": 41}
    assert wanted.items() <= plan["settings"].items()
    assert (plan["gpus"][0]["kv"], plan["ram"]["kv"]) == (204_800 * 10_880, 0)
    assert plan["settings"]["rope_scaling"] is None
    if ceiling:
        assert plan["ram"]["expert_cache"] >= 3e9
        assert plan["disk"]["experts"] > 10e9
        assert plan["settings"]["op_offload"]
    else:
        assert plan["disk"]["experts"] == 0


P2000 = ("--context", "64k", "-ctk", "q8_0", "-ctv", "q8_0")


def test_p2000_keeps_what_its_owner_found(hollow_35b):
    assert 36 <= planned_on("p2000", hollow_35b, *P2000)["settings"]["cpu_moe_layers"] <= 38


@pytest.mark.parametrize("pin", [30, 24])
def test_p2000_refuses_the_values_that_spilled(hollow_35b, pin):
    plan = planned_on("p2000", hollow_35b, *P2000, "--n-cpu-moe", pin, status=1)
    assert (plan["fits"], plan["settings"]["cpu_moe_layers"]) == (False, pin)
    nearest = plan["nearest"][0]["cpu_moe_layers"]
    assert "MiB more than the" in plan["problem"]
    assert f"It fits with --n-cpu-moe {nearest}" in plan["problem"]
    assert planned_on("p2000", hollow_35b, *P2000, "--n-cpu-moe", nearest)["fits"]


def test_a_laptop_without_a_gpu_fits_100k(hollow_35b):
    plan = planned_on("laptop8g", hollow_35b, "--context", "100k")
    assert plan["ram"]["expert_cache"] >= 2 * GiB


def test_rtx5080_fits_the_dense_model_and_names_its_concessions(hollow_27b):
    plan = planned_on("rtx5080", hollow_27b, "--context", "128k")
    assert plan["ram"]["kv"] == 0 < plan["settings"]["cpu_ffn_layers"]
    assert {"kv-type", "dense-on-cpu"} <= {each["code"] for each in plan["concessions"]}
    plain = planned_on("rtx5080", hollow_27b, "--context", "128k", "--spec-type", "none")
    assert plain["gpus"][0]["weights"] >= 11 * GiB > plan["gpus"][0]["weights"]
    # Drafts are worth the weights that they displace, which are then read once for several tokens.
    with_drafts, without = (each["estimated_decode_tps"]["at_start"] for each in (plan, plain))
    assert with_drafts > 1.3 * without


def test_the_page_has_a_bar_and_a_table_for_each_tier(hollow_35b):
    flags = ("--machine", MACHINES / "gtx1060.toml", "--context", "200k", "--ram", "6G")
    page = tightfit("plan", hollow_35b, *flags).stdout
    bars = [line.strip() for line in page.splitlines() if line.startswith("  ██")]
    assert [len(bar) for bar in bars] == [60, 60, 60]
    for words in ("CUDA0 (NVIDIA GeForce GTX 1060)", "2,125 MiB", "Longest context", "an estimate"):
        assert words in page


def plan(shape, vram, ram=32, engine=None, ceiling=None, **pinned):
    sizes = vram if isinstance(vram, list) else [vram]
    gpus = tuple(Gpu("card", int(gib * GiB), device=f"CUDA{n}") for n, gib in enumerate(sizes))
    machine = Machine("test", "linux", 64 * GiB, int(ram * GiB), cores=6, gpus=gpus)
    return make_plan(shape, machine, Goal(pinned, vram=ceiling), engine or Capabilities())


def codes(planned):
    return [concession.code for concession in planned.concessions]


def test_a_model_that_fits_gets_mtp_vision_and_a_longer_context():
    planned = plan(DENSE, 24)
    assert codes(planned) == []
    assert (planned.settings.draft_tokens, planned.settings.kv_k) == (2, "f16")
    assert planned.settings.context == 65_536
    assert planned.budget.gpus[0].vision > 900 * MiB
    assert planned.budget.ram.weights == DENSE.inputs[0].size


def test_a_smaller_batch_warns_about_pictures_only_with_vision():
    for shape, sees in ((DENSE, True), (replace(DENSE, projector_bytes=0), False)):
        plans = (plan(shape, mib / 1024, context=32_768) for mib in range(22_000, 14_000, -64))
        first = next(each.concessions[0] for each in plans if each.concessions)
        assert (first.code, "picture" in first.message) == ("ubatch", sees)


@pytest.mark.slow
def test_the_cheapest_things_go_first():
    seen = []
    for mib in range(22_000, 14_000, -64):
        seen += [
            code for code in codes(plan(DENSE, mib / 1024, context=32_768)) if code not in seen
        ]
    assert seen == ["ubatch", "vision-on-cpu", "drafts", "kv-type", "dense-on-cpu"]


@pytest.mark.parametrize("vram", [12, 16, 17, 18, 19])
def test_the_stated_memory_wins_a_concession_back(vram):
    planned = plan(DENSE, vram)
    undoing = {
        "ubatch": {"ubatch": 512},
        "vision-on-cpu": {"vision_on_gpu": True},
        "drafts": {"spec_type": "draft-mtp", "draft_tokens": 2},
        "kv-type": dict.fromkeys(
            ("kv_k", "kv_v"), {"q4_0": "q8_0"}.get(planned.settings.kv_k, "f16")
        ),
        "dense-on-cpu": {"cpu_ffn_layers": 0},
    }
    assert planned.concessions
    for concession in planned.concessions:
        kept = replace(planned.settings, prompt_cache=0, checkpoints=1, **undoing[concession.code])
        for extra, fits in ((concession.needs, True), (concession.needs - MiB, False)):
            assert plan(DENSE, vram + extra / GiB, **asdict(kept)).budget.fits == fits


def test_a_cache_traded_for_experts_costs_what_it_saved():
    (concession,) = plan(MOE, [], ram=6, context=102_400).concessions
    assert concession.needs == pytest.approx(102_400 * (20_480 - 10_880), abs=MiB)
    assert concession.flags == "--cache-type-k f16 --cache-type-v f16"


def test_several_cards_are_filled_by_their_free_memory():
    planned = plan(DENSE, [8, 16], context=8192)
    small, large = (tier.used / tier.capacity for tier in planned.budget.gpus)
    assert abs(small - large) < 0.1
    assert sum(planned.settings.tensor_split) == planned.settings.gpu_layers == 66


def test_layers_with_experts_weigh_more_in_the_split():
    planned = plan(MOE, [8, 8], context=8192)
    first, second = planned.settings.tensor_split
    assert first > second
    assert all(0 <= tier.free < 600 * MiB for tier in planned.budget.gpus)


def test_experts_with_biases_fit_a_card_without_a_concession(gpt_oss):
    planned = plan(shape_of(load_model(gpt_oss)), 8)
    assert (planned.concessions, planned.settings.cpu_moe_layers) == ((), 0)


def test_tensor_overrides_are_counted():
    planned = plan(MOE, 24, context=4096, tensor_overrides=((r"blk\.[0-9]\..*_exps", "CPU"),))
    moved = sum(layer.expert_bytes for layer in MOE.layers[:10])
    assert planned.budget.ram.weights == MOE.inputs[0].size + moved


def test_the_embeddings_follow_an_override_too():
    before, after = (
        plan(SMALL, 24, context=4096, tensor_overrides=moved).budget
        for moved in ((), (("token_embd", "CUDA0"),))
    )
    assert after.gpus[0].weights - before.gpus[0].weights == before.ram.weights > 500 * MiB
    assert after.ram.weights == 0


@pytest.mark.parametrize(("cards", "ceiling"), [([7, 8], 3 * GiB), ([0.4, 8], None)])
def test_a_card_that_is_of_no_use_makes_nothing_worse(cards, ceiling):
    alone, both = (plan(MOE, each, ceiling=ceiling) for each in (cards[1:], cards))
    assert both.budget.gpus[1] == alone.budget.gpus[0]
    settings, gpus = both.for_the_engine()
    assert (settings, [gpu.device for gpu in gpus]) == (alone.settings, ["CUDA1"])


@pytest.mark.parametrize(
    ("shape", "pinned", "message"),
    [
        (DENSE, {"gpu_expert_cache": GiB}, "no experts to cache"),
        (MOE, {"gpu_expert_cache": 8 * MiB}, "Give --moe-cache-mib 32 or more"),
        (DENSE, {"spec_type": "ngram-mod", "draft_tokens": 4}, "is for draft-mtp"),
    ],
)
def test_pins_that_cannot_work_are_refused(shape, pinned, message):
    with pytest.raises(BadInput, match=message):
        plan(shape, 8, **pinned)


def test_a_card_too_small_for_anything_is_left_alone():
    planned = plan(MOE, 0.4)
    assert (planned.fits, planned.budget.gpus[0].used) == (True, 0)


def test_the_speed_estimate_is_near_the_p2000_owners_figure():
    """18.5 tokens/s. The efficiency was chosen with it in view, so this only guards the sums."""
    gpu = Gpu("P2000", 5 * GiB, 700 * MiB, bandwidth=140e9)
    machine = Machine("test", "windows", 32 * GiB, 28 * GiB, cores=8, gpus=(gpu,))
    speed = make_plan(MOE, machine, Goal({"context": 65_536}), Capabilities()).speed
    assert speed.at_full_context < speed.at_start == pytest.approx(18.5, rel=0.25)
    assert speed.assumed == ("RAM",)


pins = st.fixed_dictionaries(
    {},
    optional={
        "context": st.integers(1, 1024).map(lambda steps: steps * 256),
        "slots": st.integers(1, 4),
        "kv_k": st.sampled_from(["f16", "q8_0", "q4_0"]),
        "ubatch": st.sampled_from([64, 2048]),
        "gpu_layers": st.sampled_from([0, 10, 999]),
        "cpu_moe_layers": st.integers(20, 45),
    },
)


@settings(max_examples=200)
@given(
    shape=st.sampled_from([MOE, DENSE, SMALL]),
    vram=st.lists(st.floats(0.2, 24), min_size=1, max_size=2),
    ram=st.floats(1, 40),
    more=st.tuples(st.floats(0, 8), st.floats(0, 8)),
    pinned=pins,
    cache=st.booleans(),
)
@pytest.mark.slow
def test_plans_keep_their_promises(shape, vram, ram, more, pinned, cache):
    engine = Capabilities(gpu_expert_cache=cache)
    smaller = plan(shape, vram, ram, engine, **pinned)
    larger = plan(shape, [*vram[:-1], vram[-1] + more[0]], ram + more[1], engine, **pinned)
    for planned in (smaller, larger):
        is_warned = any(each.startswith("Warning") for each in planned.notices)
        assert (planned.fits and not is_warned) == all(t.free >= 0 for t in planned.tiers.values())
        cards = zip(planned.machine.gpus, planned.budget.gpus, strict=True)
        assert not planned.fits or all(tier.used <= gpu.vram for gpu, tier in cards)
        assert replace(planned.settings, **pinned) == planned.settings
        assert all(concession.needs > 0 for concession in planned.concessions)
        layout = layout_of(shape, planned.settings, planned.machine.gpus)
        in_ram = planned.budget.ram.weights + planned.budget.ram.expert_cache
        assert in_ram + planned.budget.experts_on_disk >= layout.dense[HOST] + layout.experts[HOST]
    assert larger.longest_context >= smaller.longest_context
    if smaller.budget.fits:
        assert larger.budget.fits
        assert larger.settings.context >= smaller.settings.context

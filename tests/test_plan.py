import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.command import tightfit
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Disk, Machine
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.units import GiB, MiB


@pytest.fixture(scope="module")
def qwen(hollow_35b):
    return shape_of(load_model(hollow_35b))


def machine(gib, **details):
    return replace(Machine("test", "linux", 64 * GiB, int(gib * GiB), cores=6), **details)


def plan(shape, gib, goal=None, engine=None, **pinned):
    host = gib if isinstance(gib, Machine) else machine(gib)
    return make_plan(shape, host, goal or Goal(pinned), engine or Capabilities())


def codes(planned):
    return [concession.code for concession in planned.concessions]


def test_a_model_that_fits_is_resident_with_its_hidden_users_bounded(qwen):
    planned = plan(qwen, 30)
    settings, ram = planned.settings, planned.budget.ram
    assert (settings.paged, settings.repack, settings.mmap) == (False, False, False)
    assert (settings.kv_k, settings.threads, codes(planned)) == ("f16", 6, [])
    assert settings.context > 32_768
    assert ram.weights == pytest.approx(21.15e9, rel=0.001)
    assert 0 < ram.prompt_cache == settings.prompt_cache < 8 * GiB
    assert ram.checkpoints == settings.checkpoints * ram.state
    assert settings.kernels
    assert ram.repack == 0


@pytest.mark.parametrize("why", ["flag", "engine"])
def test_without_our_operators_resident_weights_are_repacked(qwen, why):
    unable = Capabilities(no_kernels="it is too old")
    planned = plan(qwen, 30, kernels=False) if why == "flag" else plan(qwen, 30, engine=unable)
    assert (planned.settings.kernels, planned.settings.repack) == (False, True)
    assert planned.budget.ram.repack > 0
    assert any("it is too old" in notice for notice in planned.notices) == (why == "engine")


def test_a_model_that_does_not_fit_gives_the_rest_to_the_expert_cache(qwen):
    planned = plan(qwen, 6, context=4096)
    settings, ram = planned.settings, planned.budget.ram
    assert (settings.repack, settings.prompt_cache, settings.kv_k) == (False, 0, "f16")
    assert ram.capacity == pytest.approx(5.7 * GiB, rel=0.001)
    assert 0 <= ram.free < MiB
    assert ram.expert_cache > 3 * GiB
    on_disk = planned.budget.experts_on_disk
    assert ram.weights + ram.expert_cache + on_disk == pytest.approx(21.15e9, rel=0.001)


@pytest.mark.parametrize(("kv", "per_token"), [("f16", 20_480), ("q8_0", 10_880), ("q4_0", 5760)])
def test_only_a_hybrids_attention_layers_have_a_cache(qwen, kv, per_token):
    ram = plan(qwen, 30, context=65_536, kv_k=kv).budget.ram
    assert ram.kv == 65_536 * per_token
    assert ram.state / MiB == pytest.approx(62.81, abs=0.01)


def test_a_cache_that_displaces_experts_becomes_q8_and_says_so(qwen):
    planned = plan(qwen, 6, context=102_400)
    assert (planned.settings.context, planned.settings.kv_v) == (102_400, "q8_0")
    assert codes(planned) == ["kv-type"]
    assert plan(qwen, 6, context=102_400, kv_k="f16").settings.kv_v == "f16"


def test_the_engines_own_attention_keeps_f16_wherever_it_fits(qwen):
    assert plan(qwen, 6, context=102_400, kernels=False).settings.kv_k == "f16"
    assert plan(qwen, 4, context=102_400, kernels=False).settings.kv_k == "q8_0"


def test_the_speed_at_a_full_context_counts_attentions_arithmetic(qwen):
    def attention_seconds(**pinned):
        speed = plan(qwen, 30, context=102_400, threads=2, **pinned).speed
        return 1 / speed.at_full_context - 1 / speed.at_start

    # Measured on two cores, for each of the ten layers with a q8_0 cache: 189 ms.
    assert attention_seconds(kv_k="q8_0", kernels=False) == pytest.approx(1.89, rel=0.1)
    assert attention_seconds(kv_k="q8_0") < 0.2
    assert attention_seconds(kv_k="q4_0") > 0.8 * attention_seconds(kv_k="q8_0")


def test_the_speed_counts_only_the_reading_that_outlasts_the_experts(qwen):
    def seconds(gib, bandwidth):
        host = machine(gib, cores=2, disk=Disk("", bandwidth))
        return 1 / plan(qwen, host, context=4096).speed.at_start

    in_ram = seconds(30, 1e9)
    assert seconds(6, 10e9) == pytest.approx(in_ram)
    assert seconds(6, 0.5e9) - in_ram > 2 * (seconds(6, 1e9) - in_ram) > 0


# The Xeon's disk has the rate of the pager's reads, not of the probe; see docs/benchmarks.md.
@pytest.mark.parametrize(
    ("disk", "at_start", "filled"),
    [(2.75e9, 5.97, 2.50), (3.1e9, 9.81, 4.19)],
    ids=["Xeon", "EPYC"],
)
def test_the_speed_is_near_what_two_machines_reached_in_6_gib(qwen, disk, at_start, filled):
    host = machine(6, cores=2, disk=Disk("", disk))
    assert plan(qwen, host, context=4096).speed.at_start == pytest.approx(at_start, rel=0.3)
    long = plan(qwen, host, context=102_400, kv_k="q8_0")
    assert long.speed.at_full_context == pytest.approx(filled, rel=0.3)


@pytest.mark.parametrize(
    ("pinned", "at_start", "filled"),
    [({}, 48.7, 9.5), ({"kernels": False}, 25.2, 0.87)],
    ids=["ours with AVX2", "the engine"],
)
def test_the_prompts_speed_is_near_what_the_epyc_reached(qwen, pinned, at_start, filled):
    host = machine(6 if not pinned else 30, cores=2, disk=Disk("", 3.1e9))
    speed = plan(qwen, host, context=102_400, kv_k="q8_0", **pinned).prefill
    assert speed.at_start == pytest.approx(at_start, rel=0.1)
    assert speed.at_full_context == pytest.approx(filled, rel=0.25)


def test_a_pinned_context_is_refused_with_the_longest_that_fits(qwen):
    planned = plan(qwen, 3, context=262_144)
    assert not planned.fits
    longest = planned.longest_context
    assert f"It fits with --context {longest}." in planned.problem
    assert plan(qwen, 3, context=longest).settings.context == longest
    assert not plan(qwen, 3, context=longest + 256).budget.fits


def test_the_default_context_is_shortened_last_and_aloud(qwen):
    planned = plan(qwen, 8, Goal(ram=2200 * MiB))
    assert planned.settings.context < 32_768
    assert codes(planned) == ["ubatch", "checkpoints", "kv-type", "context"]
    enough = Goal(ram=2200 * MiB + planned.concessions[-1].needs)
    assert plan(qwen, 8, enough).settings.context == 32_768


def test_c_is_split_among_the_slots_unless_they_share_it(qwen):
    split = plan(qwen, 30, Goal({"slots": 2}, total_context=200_000))
    assert split.settings.context == 100_096
    assert "each conversation gets 100,096" in split.notices[0]
    shared = plan(qwen, 30, Goal({"slots": 2, "kv_unified": True}, total_context=200_000))
    assert shared.settings.context == 200_192
    assert plan(qwen, 30, slots=2, context=8192).settings.total_context == 16_384


def test_rope_flags_that_would_cut_the_context_are_refused(qwen):
    assert plan(qwen, 60, context=262_144).settings.rope_scaling is None
    assert plan(qwen, 60, context=524_288).settings.rope_scale == 2
    with pytest.raises(BadInput, match="would cut a context of 524,288 tokens to 262,144"):
        plan(qwen, 60, context=524_288, rope_scale=2.0)


def test_without_the_pager_it_falls_back_to_mmap_aloud(qwen):
    planned = plan(qwen, 6, engine=Capabilities(no_pager="no compiler"))
    assert (planned.fits, planned.settings.paged, planned.settings.mmap) == (True, False, True)
    assert "Running on plain mmap, without the pager: no compiler." in planned.notices


def test_the_way_out_suits_the_machine(qwen):
    assert ".wslconfig" in plan(qwen, machine(1, os="wsl2")).problem
    assert "container" in plan(qwen, machine(1, in_container=True)).problem
    assert "out of /mnt" in plan(qwen, machine(6, disk=Disk("9p"))).notices[0]
    assert "120 MB/s" in plan(qwen, machine(6, disk=Disk("ext4", 120e6))).notices[0]


pins = st.fixed_dictionaries(
    {},
    optional={
        "context": st.integers(1, 1024).map(lambda steps: steps * 256),
        "slots": st.integers(1, 4),
        "kv_k": st.sampled_from(["f16", "q8_0", "q4_0"]),
        "ubatch": st.sampled_from([32, 512, 2048]),
        "repack": st.booleans(),
        "flash_attention": st.sampled_from(["on", "off"]),
        "prompt_cache": st.sampled_from([0, GiB]),
    },
)


@given(st.floats(1, 40), st.floats(0, 8), pins)
def test_plans_keep_their_promises(qwen, gib, more, pinned):
    smaller, larger = (plan(qwen, size, **pinned) for size in (gib, gib + more))
    for planned in (smaller, larger):
        is_warned = any(each.startswith("Warning") for each in planned.notices)
        assert (planned.fits and not is_warned) == (planned.budget.ram.free >= 0)
        assert not planned.fits or planned.budget.ram.used <= planned.machine.ram_available
        assert {name: getattr(planned.settings, name) for name in pinned} == pinned
        assert all(concession.needs > 0 for concession in planned.concessions)
    assert larger.fits >= smaller.fits
    if smaller.budget.fits:
        assert larger.budget.fits
        assert larger.settings.context >= smaller.settings.context


def test_the_json_contract(hollow_35b):
    done = tightfit("plan", hollow_35b, "--ram", "3G", "--context", "4k", "--json")
    planned = json.loads(done.stdout)
    assert (done.returncode, planned["fits"], planned["gpus"]) == (0, True, [])
    assert planned["ram"].pop("capacity") == 3 * GiB >= sum(planned["ram"].values())
    assert {"weights", "kv", "state", "compute", "other", "expert_cache"} <= set(planned["ram"])
    assert planned["disk"]["experts"] > 15 * GiB
    assert planned["settings"]["context"] == 4096


def test_flags_as_typed_for_llama_server(tiny):
    flags = "--jinja --ctx_size=8192 -fa -np 2 -tb 3 --port 9000 --alias my_model --seed -1"
    script = tightfit("plan", tiny, *flags.split(), "--emit", "sh").stdout
    for words in (
        "ctx-size 8192",
        "flash-attn on",
        "threads-batch 3",
        "port 9000",
        "alias my_model",
    ):
        assert f"  --{words} " in script


def test_a_side_slot_is_added_for_a_server_where_it_costs_little(qwen):
    def served(gib, **pinned):
        return plan(qwen, gib, Goal({"context": 131_072, **pinned}, saves_conversations=True))

    sided, plain = served(8), served(8, side_slot=False)
    assert (sided.settings.side_slot, plain.settings.side_slot) == (True, False)
    assert sided.budget.ram.state == 2 * plain.budget.ram.state
    assert sided.budget.ram.kv == plain.budget.ram.kv
    assert codes(sided) == codes(plain)
    assert not served(4.5).settings.side_slot  # the experts' pool would shrink too much
    assert not served(30, slots=2).settings.side_slot
    assert not plan(qwen, 30).settings.side_slot
    with pytest.raises(BadInput, match="-np 1"):
        served(30, slots=2, side_slot=True)

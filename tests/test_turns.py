"""The estimates of speed, and the settings that are chosen with them. No GPU runs here."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from standin import SHAPES
from support import headers
from support.command import tightfit
from support.field_speeds import goal_of, hits
from tightfit.engine.flags import Dialect, flatten, server_flags
from tightfit.machine.file import read_machine
from tightfit.machine.link import parse_link
from tightfit.machine.machine import Disk
from tightfit.model.model import load_model
from tightfit.plan.plan import Capabilities
from tightfit.plan.planner import make_plan
from tightfit.units import GiB, MiB, format_duration

MACHINES = Path(__file__).parents[1] / "examples/machines"
MOE, UNSLOTH = (headers.qwen(SHAPES["qwen35b"], unsloth=each) for each in (False, True))
WITH_EXTRAS = headers.qwen(SHAPES["qwen35b"], mtp=True, projector=900 * MiB)
SMALL = headers.qwen(headers.QWEN_9B)
WITH_CACHE = Capabilities(gpu_expert_cache=True, gpu_cache_cpu_share=True)


def pc(name="rtx3060ti-4790k", card=None, **changes):
    machine = read_machine(MACHINES / f"{name}.toml")
    gpus = tuple(replace(gpu, **card or {}) for gpu in machine.gpus)
    return replace(machine, gpus=gpus, **changes)


def plan(machine, flags="", shape=MOE, engine=None):
    return make_plan(shape, machine, goal_of(flags), engine or Capabilities())


@pytest.mark.parametrize("rows", ["speeds", "speeds-held-out"])
def test_the_estimates_are_near_what_owners_measured(rows):
    decodes, prompts = hits(rows)
    assert min(len(decodes), len(prompts)) >= 16
    assert sum(decodes) / len(decodes) >= 4 / 5
    assert sum(prompts) / len(prompts) >= 3 / 4


@pytest.mark.parametrize("shape", [MOE, UNSLOTH, WITH_EXTRAS], ids=["plain", "UD", "MTP, vision"])
@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("rtx3060ti-4790k", "--context 96k", 2048),
        ("rx6600xt-5700x", "--context 64k", 2048),
        ("gtx1060", "--context 100k --ram 6G", 1024),
    ],
)
def test_experts_in_ram_get_large_batches_as_their_owners_chose(shape, name, flags, least):
    planned = plan(pc(name), flags, shape)
    assert planned.settings.batch >= planned.settings.ubatch >= least
    assert planned.budget.fits and planned.settings.op_offload
    assert planned.settings.kv_k != "q4_0"


def test_a_model_that_is_whole_on_the_card_keeps_the_usual_batch_and_f16():
    chosen = plan(pc(card={"vram": 24 * GiB}), "--context 64k --for document", SMALL).settings
    assert (chosen.ubatch, chosen.kv_k) == (512, "f16")


def test_q8_0_is_not_chosen_only_for_being_read_faster():
    flags = "--context 64k -ngl 4 -ub 512"
    exact, rough = (
        plan(pc(), f"{flags} -ctk {kind}", headers.gemma4_12b()) for kind in ("f16", "q8_0")
    )
    assert rough.speed.at_full_context > 1.03 * exact.speed.at_full_context
    assert plan(pc(), flags, headers.gemma4_12b()).settings.kv_k == "f16"


@pytest.mark.parametrize("vram", [3, 6, 9, 12, 15])
@pytest.mark.parametrize("mix", ["chat", "document"])
def test_a_coarser_cache_is_listed_and_has_bought_something(vram, mix):
    dense = headers.qwen(SHAPES["qwen27b"])
    planned = plan(pc(card={"vram": vram * GiB}), f"--context 64k --for {mix}", dense)
    listed = [each.needs > 0 for each in planned.concessions if each.code == "kv-type"]
    assert listed == [True] * (planned.settings.kv_k != "f16")


def test_the_batch_follows_the_kind_of_turn():
    plans = [plan(pc(), f"--context 16k --for {mix}") for mix in ("chat", "agent", "document")]
    assert [each.settings.ubatch for each in plans] == [512, 2048, 4096]
    assert plans[0].speed.at_start > plans[2].speed.at_start
    assert plans[0].seconds_to_fill > 2 * plans[2].seconds_to_fill
    assert plan(pc(), "--context 16k").settings == plans[0].settings


def test_pinned_batches_are_kept_and_work():
    assert plan(pc(), "--context 96k -ub 256").settings.ubatch == 256
    assert plan(pc(), "--context 96k -b 1024 --for document").settings.ubatch == 1024
    assert plan(pc(), "--context 8k -ub 4096").settings.batch == 4096


def test_a_quantised_cache_costs_what_a_radeons_owner_measured():
    def at_45k(kv_type):
        flags = f"-c 45056 -ncmoe 34 -ub 2048 -ctk {kv_type}"
        return plan(pc("rx6600xt-5700x"), flags, UNSLOTH).speed.at_full_context

    assert at_45k("q8_0") / at_45k("f16") == pytest.approx(20 / 26, abs=0.04)
    assert plan(pc("rx6600xt-5700x"), "--context 64k", UNSLOTH).settings.kv_k == "f16"


def test_the_prompts_estimate_follows_the_link_the_disk_the_card_and_the_depth():
    def prefill(machine, more=""):
        return plan(machine, f"--context 64k -ub 512 -ncmoe 40 -ctk f16 {more}").prefill

    usual = prefill(pc(card={"link": parse_link("3.0 x16")}))
    assert usual.at_full_context < usual.at_start and usual.assumed == ()
    assert prefill(pc(card={"link": parse_link("3.0 x4")})).at_start < usual.at_start / 2.5
    assert prefill(pc(card={"name": "GTX 1080"})).at_full_context < 0.8 * usual.at_full_context
    slow, fast = (prefill(pc(disk=Disk("", rate)), "--ram 6G") for rate in (0.5e9, 2e9))
    assert fast.at_start == pytest.approx(4 * slow.at_start)
    assert "link" in slow.assumed


def test_windows_uploads_more_slowly_what_it_cannot_pin():
    flags = "--context 8k -ub 512 -ncmoe 40"
    small, large = (plan(pc(ram=size * GiB), flags).prefill.at_start for size in (32, 64))
    assert small < large == pytest.approx(plan(pc(os="linux"), flags).prefill.at_start, rel=0.01)


@settings(max_examples=40, deadline=None)
@given(
    vram=st.integers(3, 24),
    ram=st.integers(5, 40),
    context=st.sampled_from(["8k", "64k", "200k"]),
    mix=st.sampled_from(["chat", "agent", "document"]),
)
@pytest.mark.slow
def test_speed_never_costs_more_quality_than_q8_0(vram, ram, context, mix):
    machine = pc(card={"vram": vram * GiB}, ram_available=ram * GiB)
    planned = plan(machine, f"--context {context} --for {mix}", WITH_EXTRAS)
    frugal = f"--context {context} -ub 128 --spec-type none --no-mmproj-offload -ctxcp 1 -ctk q8_0"
    other = plan(machine, frugal, WITH_EXTRAS)
    if other.budget.fits and other.settings.vision and not other.concessions:
        assert planned.settings.kv_k in ("f16", "q8_0") and planned.settings.vision


ROOMY = {"vram": 12 * GiB, "link": parse_link("4.0 x16")}


def test_the_gpu_expert_cache_is_the_default_only_where_it_was_measured_to_gain(hollow_35b):
    machine = pc(card=ROOMY, os="linux", ram_bandwidth=76.8e9)
    planned = plan(machine, engine=WITH_CACHE)
    assert planned.settings.cpu_moe_layers == 40
    assert planned.budget.gpus[0].expert_cache == planned.settings.gpu_expert_cache > 5 * GiB
    flags = flatten(server_flags(load_model(hollow_35b), planned, Dialect()))
    assert flags[flags.index("--moe-cache-cpu-share") + 1] == "0.9"
    without_share = plan(machine, engine=Capabilities(gpu_expert_cache=True)).settings
    assert without_share.gpu_expert_cache and not without_share.gpu_cache_cpu_share


@pytest.mark.parametrize(
    ("card", "host"),
    [
        ({"vram": 6 * GiB}, {}),
        ({"link": parse_link("3.0 x16")}, {}),
        ({"link": None}, {}),
        ({}, {"os": "windows"}),
        ({}, {"ram_available": 6 * GiB}),
    ],
    ids=["a small cache", "a slow link", "an unknown link", "not all pinned", "paged"],
)
def test_elsewhere_whole_layers_stay(card, host):
    machine = pc(card=ROOMY | card, **{"os": "linux", "ram_bandwidth": 76.8e9} | host)
    chosen = plan(machine, engine=WITH_CACHE).settings
    assert (chosen.gpu_expert_cache, chosen.gpu_cache_cpu_share) == (0, 0)
    assert chosen.cpu_moe_layers < 40


def test_a_cpu_share_that_does_nothing_is_named():
    flags = "-cmoe --moe-cache-mib 2048 --moe-cache-cpu-share 0.5"
    lacking = plan(pc(), flags, engine=Capabilities(gpu_expert_cache=True))
    assert "this engine lacks it" in " ".join(lacking.notices)
    idle = plan(pc(), "--moe-cache-cpu-share 0.5", engine=WITH_CACHE)
    assert "does nothing without --moe-cache-mib" in " ".join(idle.notices)


def test_the_command_shows_the_prompts_speed_and_the_time_to_fill(hollow_35b):
    flags = ("--machine", MACHINES / "rtx3060ti-4790k.toml", "--context", "96k", "--for", "agent")
    planned = json.loads(tightfit("plan", hollow_35b, *flags, "--json").stdout)
    speeds, seconds = planned["estimated_prefill_tps"], planned["estimated_seconds_to_fill"]
    assert speeds["at_full_context"] < 98_304 / seconds < speeds["at_start"]
    assert planned["for"] == "agent"
    page = tightfit("plan", hollow_35b, *flags).stdout
    assert f"Reading the whole context takes an estimated {format_duration(seconds)}." in page
    assert "chosen for agent turns" in page


@pytest.mark.parametrize("command", ["plan", "run", "serve", "tune"])
def test_an_unknown_kind_of_turn_is_refused(tiny, command):
    done = tightfit(command, tiny, "--for", "poems")
    assert (done.returncode, "chat, agent, document" in done.stderr) == (2, True)

"""Settings that the estimate is against, and a start that runs out of pinned memory."""

import json
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from support.command import serving, tightfit
from support.field_speeds import goal_of
from tightfit.engine.failures import diagnose
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.model.model import load_model
from tightfit.plan.plan import PINNED
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.continuity import keeping
from tightfit.runtime.launch import launch
from tightfit.runtime.profiles.candidates import Candidates
from tightfit.runtime.recovery import recover
from tightfit.runtime.shortage import after_running_out
from tightfit.runtime.survey import Setup, survey
from tightfit.units import GiB, MiB

MACHINES = Path(__file__).parents[1] / "examples/machines"
OWNERS = "-ngl 999 --n-cpu-moe 36 -t 8 -ctk q8_0 -ctv q8_0 -c 65536"


def on_p2000(model, flags):
    done = tightfit("plan", model, "--machine", MACHINES / "p2000.toml", "--json", *flags.split())
    return done.returncode, json.loads(done.stdout)


@pytest.fixture(scope="module")
def surveyed(hollow_35b):
    found = survey(load_model(hollow_35b), Goal(), Setup())

    def on(name, **changes):
        return replace(found, machine=replace(read_machine(MACHINES / f"{name}.toml"), **changes))

    return on


@pytest.mark.parametrize("ceiling", ["", "--vram 4800M", "--vram 8G"])
def test_the_p2000_owners_command_starts_as_it_was_typed_with_a_warning(hollow_35b, ceiling):
    status, plan = on_p2000(hollow_35b, f"{OWNERS} {ceiling}")
    assert (status, plan["fits"], plan["forced"], plan["problem"]) == (0, True, False, None)
    wanted = {"cpu_moe_layers": 36, "ubatch": 512, "op_offload": True, "context": 65_536}
    assert wanted.items() <= plan["settings"].items()
    for words in ("Warning", "than is safe", "ten times slower", "It fits with --n-cpu-moe 38"):
        assert words in plan["notices"][0]


def test_only_windows_takes_room_from_the_desktop(surveyed):
    assert not surveyed("p2000", os="linux").plan(goal_of(OWNERS)).fits
    flags = f"{OWNERS.replace('36', '37')} -ub 512"
    within_margin = surveyed("p2000", os="linux").plan(goal_of(flags))
    assert within_margin.fits and not within_margin.budget.fits


def test_the_margin_is_not_spent_on_what_was_left_to_the_planner(surveyed):
    found = surveyed("p2000")
    assert found.plan(goal_of("-ngl 999 --context 64k")).budget.fits
    plan = found.plan(replace(goal_of(OWNERS), saves_conversations=True))
    assert (plan.settings.side_slot, plan.settings.ubatch) == (False, 512)
    assert keeping(found, goal_of("-ngl 999 -ncmoe 37"), {"context": 65_536, "kv_k": "f16"}) is None


def test_pins_keep_the_card_reading_prompts_at_the_cost_of_the_margin(surveyed):
    plan = surveyed("rtx3060ti-4790k").plan(
        goal_of("-c 32768 -ngl 99 -ncmoe 30 -ctk q4_0 -ub 2048")
    )
    assert plan.settings.op_offload and "Warning" in plan.notices[0]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("p2000", OWNERS),
        ("p2000", f"{OWNERS.replace('36', '37')} -ub 512"),
        ("p2000", OWNERS.replace("65536", "38144")),
        ("p2000", OWNERS.replace("36", "30")),
        ("gtx1060", "-ncmoe 31"),
    ],
)
def test_each_piece_of_advice_ends_the_warning(surveyed, name, flags):
    found, goal = surveyed(name), goal_of(flags)
    plan = found.plan(goal)
    assert plan.nearest and not plan.budget.fits
    for change in plan.nearest:
        assert change.get("context", 0) < plan.settings.context
        pinned = {"context": plan.settings.context, **goal.pinned, **change}
        advised = found.plan(replace(goal, pinned=pinned, total_context=None))
        assert advised.budget.fits and advised.settings.op_offload


def test_only_pins_that_take_memory_open_the_margin(surveyed):
    found = surveyed("laptop8g", ram_available=2300 * MiB)
    assert not found.plan(goal_of("--temp 0.3 -t 2 --cache-ram 0")).fits
    assert found.plan(goal_of("--context 1k")).fits


def test_a_ceiling_is_kept_and_the_advice_works(hollow_35b):
    flags = OWNERS.replace("36", "38")
    status, plan = on_p2000(hollow_35b, f"{flags} --vram 3G")
    enough = plan["problem"].partition("raise --vram to ")[2].partition(".")[0]
    assert (status, on_p2000(hollow_35b, f"{flags} --vram {enough}")[0]) == (1, 0)
    for ceiling in ("3G", "8G"):
        status, plan = on_p2000(hollow_35b, f"{OWNERS.replace('36', '30')} --vram {ceiling}")
        assert (status, "raise --vram" in plan["problem"]) == (1, False)
        assert "--force" in plan["problem"]


def test_force_plans_any_pins(hollow_35b):
    status, plan = on_p2000(hollow_35b, f"{OWNERS.replace('36', '24')} --force")
    assert (status, plan["fits"], plan["forced"]) == (0, False, True)
    assert plan["settings"]["cpu_moe_layers"] == 24
    assert "only because of --force" in plan["notices"][0]


def test_force_changes_nothing_that_fits(surveyed):
    found = surveyed("gtx1060")
    assert found.plan(goal_of("--context 100k --force")) == found.plan(goal_of("--context 100k"))


def test_force_starts_the_real_engine(tiny):
    flags = ("--context", "1k", "--ram", "64M")
    assert tightfit("run", tiny, "hi", "-n", "2", *flags).returncode == 1
    assert tightfit("run", tiny, "hi", "-n", "2", *flags, "--force").returncode == 0
    with serving(tiny, *flags, "--force") as server:
        assert server.complete("a").json()["tokens_predicted"] > 0
    assert "only because of --force" in server.printed


NO_MEMORY = ["0.01.100.200 E CUDA error: out of memory"]


def test_running_out_near_windows_limit_on_pinned_memory_ends_the_pinning(surveyed):
    found, goal, said = surveyed("rtx3060ti-4790k"), goal_of("--context 96k"), []
    first, failure = Attempt(found, goal, found.plan(goal)), diagnose(NO_MEMORY, 1)
    second = recover(first, failure, NO_MEMORY, said.append)
    assert second.goal.ceilings == {PINNED: 0} and "pinned RAM" in said[0]
    assert second.plan.prefill.at_start < first.plan.prefill.at_start
    assert after_running_out(goal, first.plan, failure, NO_MEMORY) == second.goal
    assert "CUDA0" in after_running_out(second.goal, second.plan, failure, NO_MEMORY).ceilings


@pytest.mark.parametrize(
    ("changes", "log"),
    [
        ({"os": "linux"}, NO_MEMORY),
        ({"ram": 64 * GiB}, NO_MEMORY),
        ({}, ["0.01.100.200 E unable to allocate CUDA0 buffer"]),
    ],
)
def test_other_shortages_lower_the_cards_load(surveyed, changes, log):
    goal = goal_of("--context 96k")
    plan = surveyed("rtx3060ti-4790k", **changes).plan(goal)
    assert list(after_running_out(goal, plan, diagnose(log, 1), log).ceilings) == ["CUDA0"]


def test_the_engine_is_told_not_to_pin(tiny):
    goal = Goal({"context": 1024}, ceilings={PINNED: 0})
    with launch(survey(load_model(tiny), goal, Setup()), goal).engine as engine:
        assert psutil.Process(engine.pid).environ()["GGML_CUDA_NO_PINNED"] == "1"


def test_a_plan_that_nobody_reads_looks_for_no_suggestions(surveyed, monkeypatch):
    found, goal = surveyed("p2000"), goal_of(OWNERS)
    full = found.plan(goal)
    monkeypatch.delattr("tightfit.plan.nearest.fitted")  # which each suggestion would call
    brief = found.plan(goal.without_suggestions())
    assert full.nearest and replace(full, nearest=(), notices=()) == replace(brief, notices=())
    assert Candidates(found, goal, full).plan({"ubatch": 4096}) is None

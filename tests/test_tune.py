"""`tightfit tune` on real engines, and the profiles that it leaves."""

import json
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest

from support.command import TIGHTFIT, eventually, posix_signals, serving, tightfit
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Gpu
from tightfit.model.model import load_model
from tightfit.report.tuning import summary, tuning_json
from tightfit.runtime import facts
from tightfit.runtime.launch import Listener
from tightfit.runtime.profiles.apply import tuned_goal
from tightfit.runtime.profiles.candidates import QUALITY, Candidates, values_of, vram_left
from tightfit.runtime.profiles.matching import place_of, profile_terms
from tightfit.runtime.profiles.profile import Profile, stored_profiles
from tightfit.runtime.survey import Setup, survey
from tightfit.tune import session
from tightfit.tune import trial_runner as trial_runner_module
from tightfit.tune.journal import Journal
from tightfit.tune.space import space_of
from tightfit.tune.trial_runner import TrialRunner
from tightfit.tune.trial_size import TrialSize
from tightfit.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("fresh_home")
ROOT = Path(__file__).parents[1]
USING = "Using the profile tuned for chat (filled to 9)."
SMALL = ("--context", "2k", "-t", "1")
ONLY_REPACKING = ("--spec-type", "none", "-ub", "512")


def surveyed(path, machine=None, **pins):
    goal = Goal(pins)
    found = survey(load_model(path), goal, Setup())
    if machine:
        found = replace(found, machine=read_machine(ROOT / f"examples/machines/{machine}.toml"))
    return found, goal


def store_profile(found, goal, winner):
    known = facts.model_facts(found), facts.engine_facts(found), facts.machine_facts(found.machine)
    terms = profile_terms(Candidates(found, goal, found.plan(goal)), winner)
    figures = {"mix": "chat", "noise": 0, "before": None, "after": None, "filled_to": 9}
    Profile("2026", place_of(found), *known, **terms, **figures).save()


def with_more_in_use(found, size):
    (gpu,) = found.machine.gpus
    busy = replace(gpu, vram_used=gpu.vram_used + size)
    return replace(found, machine=replace(found.machine, gpus=(busy,)))


def applied(found, goal):
    said = []
    return found.plan(tuned_goal(found, goal, said.append)).settings, " ".join(said)


def lab_for(path, **pins):
    found, goal = surveyed(path, threads=1, **pins)
    journal = Journal("test")
    journal.trial_size = TrialSize(256, 4)
    return TrialRunner(
        Candidates(found, goal, found.plan(goal)), journal, time.monotonic() + 500, 1, False
    )


@posix_signals
@pytest.mark.slow
def test_it_resumes_after_ctrl_c_fills_the_context_and_leaves_a_profile(tiny, fresh_home):
    command = ["tune", str(tiny), *SMALL, *ONLY_REPACKING, "--fill", "--time", "3m"]
    process = psutil.Popen([*TIGHTFIT, *command], stderr=subprocess.PIPE, encoding="utf-8")
    first = next(line for line in process.stderr if line.startswith("Trial 1, the plan"))
    engines = process.children()
    process.send_signal(signal.SIGINT)
    assert "The same command goes on from here" in process.stderr.read()
    assert process.wait() == 130
    assert not any(engine.is_running() for engine in engines)
    assert not (fresh_home / "profiles").exists()

    done = tightfit(*command)
    assert done.returncode == 0, done.stderr
    assert first.partition(" (")[0] in done.stderr
    assert "Confirmed: filled to 1,792, with a context of 2,048 tokens." in done.stdout
    assert all(word in done.stdout for word in ("--repack", "█", "Before", "After"))
    assert not list((fresh_home / "tuning").iterdir())
    ((_, profile),) = stored_profiles(pytest.fail)
    assert profile.changes.keys() <= {"repack"}
    assert "(filled to 1,792)" in tightfit("run", tiny, "Hi", "-n", "1", *SMALL).stderr
    assert "Removed 1 profile." in tightfit("tune", tiny, "--forget").stderr
    assert not list(stored_profiles(pytest.fail))


def test_too_little_time_is_said_and_saves_nothing(tiny, fresh_home):
    done = tightfit("tune", tiny, *SMALL, "--time", "1s")
    assert (done.returncode, "Give a longer --time" in done.stderr) == (1, True), done.stderr
    assert not (fresh_home / "profiles").exists()


def test_serve_uses_the_profile_through_a_restart_unless_told_not_to(tiny):
    store_profile(*surveyed(tiny, context=2048), {"ubatch": 256, "threads": 2})
    with serving(tiny, *SMALL) as server:
        assert USING in server.printed
        server.engine.kill()
        eventually(lambda: server.status()["restarts"] and server.status()["state"] == "ready")
        settings = server.status()["plan"]["settings"]
    assert (settings["ubatch"], settings["threads"]) == (256, 1)
    for flags, ubatch in (((), 256), (("--no-profile",), 512)):
        plan = json.loads(tightfit("plan", tiny, *SMALL, *flags, "--json").stdout)
        assert plan["settings"]["ubatch"] == ubatch


def test_a_profile_that_does_not_start_is_set_aside(tiny, llama_server):
    found = survey(load_model(tiny), goal := Goal(vram=0), Setup(llama_server))
    store_profile(found, goal, {"spec_type": "no-such-kind"})
    done = tightfit("run", tiny, "Hi", "-n", "1", "--vram", "0", "--engine", llama_server)
    assert (done.returncode, "without the tuned profile" in done.stderr) == (0, True), done.stderr


def test_a_profile_follows_a_moved_model_but_not_a_changed_one_or_another_engine(tiny, tmp_path):
    path = Path(shutil.copy(tiny, tmp_path))
    found, goal = surveyed(path)
    store_profile(found, goal, {"ubatch": 256})
    assert applied(*surveyed(tiny))[0].ubatch == 256
    newer = replace(found, description=replace(found.description, version="xllamacpp 2099"))
    other = replace(found, machine=replace(found.machine, cores=64, all_cores=64))
    outcomes = [applied(newer, goal), applied(other, goal)]
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"changed")
    outcomes.append(applied(found, goal))
    causes = ("another engine", "hardware has changed", "model's file has changed")
    for (settings, said), cause in zip(outcomes, causes, strict=True):
        assert (settings.ubatch, "is not used" in said, cause in said) == (512, True, True)


@pytest.mark.parametrize(("model", "card"), [("hollow_35b", "p2000"), ("hollow_27b", "rtx5080")])
@pytest.mark.parametrize("more", [{}, {"threads": 3, "gpu_cache": False}])
@pytest.mark.slow
def test_a_tuned_placement_comes_back_and_yields_to_the_desktop(model, card, more, request):
    found, goal = surveyed(request.getfixturevalue(model), card, context=65_536)
    candidates = Candidates(found, goal, found.plan(goal))
    for rung in space_of(candidates, 512).ladder[-1::-9][:3]:
        store_profile(found, goal, winner := {**rung.change, **more})
        tuned = candidates.plan(winner)
        assert applied(found, goal) == (tuned.settings, USING)
        busy, said = with_more_in_use(found, 600 * MiB), []
        yielding = busy.plan(tuned_goal(busy, goal, said.append))
        if "is not used" not in said[0]:
            assert vram_left(yielding) >= vram_left(tuned)
            assert yielding.settings.threads == tuned.settings.threads
            assert "less in VRAM" in said[1]


def test_a_margin_holds_only_at_its_context_which_a_planned_one_goes_back_to(hollow_35b):
    found, goal = surveyed(hollow_35b, "rtx5080")
    tuned = found.plan(goal).settings
    store_profile(found, goal, {"vram_margin": 0, "threads": 3})
    drifted = (with_more_in_use(found, size * MiB) for size in range(-400, 400, 50))
    flipped = next(each for each in drifted if each.plan(goal).settings.kv_k != tuned.kv_k)
    assert applied(flipped, goal)[0].kv_k == tuned.kv_k
    settings, said = applied(found, Goal({"context": 100_000}))
    assert settings == found.plan(Goal({"context": 100_000, "threads": 3})).settings
    assert f"with --context {tuned.context}" in said


@pytest.mark.parametrize(
    ("limited", "flag"),
    [
        (Goal({"gpu_layers": 12}), "-ngl 12"),
        (Goal(vram=3 * GiB), "--vram 3072M"),
        (Goal({"tensor_overrides": (("exps", "CPU"),)}), "-ot exps=CPU"),
    ],
)
def test_limits_given_to_tune_do_not_outlive_it(hollow_35b, limited, flag):
    found, goal = surveyed(hollow_35b, "p2000")
    store_profile(found, limited, {"threads": 3})
    settings, said = applied(found, goal)
    assert (settings, f"measured with {flag}." in said) == (found.plan(goal).settings, True)
    store_profile(found, goal, {"threads": 5})
    assert [applied(found, each)[0].threads for each in (limited, goal)] == [3, 5]


def test_a_profile_is_dropped_when_its_ram_is_gone(hollow_35b):
    found, goal = surveyed(hollow_35b, "gtx1060")
    store_profile(found, goal, {"repack": True})
    short = replace(found, machine=replace(found.machine, ram_available=8 * GiB))
    settings, said = applied(short, goal)
    assert (settings.paged, "no longer free" in said) == (True, True)


def test_profiles_of_format_1_open_whole_and_a_damaged_one_is_passed_over(fresh_home):
    (folder := fresh_home / "profiles").mkdir(parents=True)
    stored = Path(shutil.copy(ROOT / "tests/data/profile-v1.json", folder))
    (folder / "cut.json").write_bytes(stored.read_bytes()[:99])
    said = []
    ((_, profile),) = stored_profiles(said.append)
    added = {"stretched_to": 0, "gain": None}
    assert {"format": 1, **asdict(profile)} == json.loads(stored.read_bytes()) | added
    assert ["cut.json" in message for message in said] == [True]


@pytest.mark.parametrize("pins", [{}, {"gpu_expert_cache": 0, "threads": 3, "ubatch": 256}])
@pytest.mark.slow
def test_no_candidate_touches_quality_or_a_pin_and_the_ladder_passes_the_plan(hollow_35b, pins):
    found, goal = surveyed(hollow_35b, "p2000", context=65_536, **pins)
    candidates = Candidates(found, goal, start := found.plan(goal))
    space = space_of(candidates, 2048)
    knobs = [step for axis in space.axes for path in axis.paths for step in path]
    allowed = [step for step in knobs if space.allows(step, {})]
    assert len(allowed) >= 2
    for candidate in (*allowed, *(rung.change for rung in space.ladder)):
        settings = candidates.plan(candidate).settings
        assert values_of(settings, QUALITY) == values_of(start.settings, QUALITY)
        assert values_of(settings, tuple(pins)) == pins
        assert found.plan(candidates.exact_goal(candidate)).settings == settings
    sizes = [rung.vram for rung in space.ladder]
    assert sizes[0] < 0.7 * space.capacity < space.capacity < sizes[-1]


@pytest.mark.parametrize(
    ("pins", "tried"),
    [({}, [True]), ({"kernels": False}, [False]), ({"repack": False}, [])],
)
def test_repacking_is_tried_the_other_way_unless_it_is_pinned(tiny, pins, tried):
    found, goal = surveyed(tiny, **pins)
    candidates = Candidates(found, goal, start := found.plan(goal))
    space = space_of(candidates, 512)
    steps = [axis.paths[0][0] for axis in space.axes if axis.name == "repacking"]
    allowed = [step for step in steps if space.allows(step, {})]
    launched = [found.plan(candidates.exact_goal(step)).settings for step in allowed]
    assert [(each.repack, each.kernels) for each in launched] == [
        (repack, start.settings.kernels) for repack in tried
    ]


@pytest.mark.parametrize("has_share", [False, True])
@pytest.mark.slow
def test_the_gpu_expert_cache_is_tried_with_each_cpu_share_and_comes_back(hollow_35b, has_share):
    found, goal = surveyed(hollow_35b, "gtx1060", context=32_768)
    engine = replace(
        found.description.capabilities, gpu_cache_cpu_share=has_share, lacks=frozenset()
    )
    found = replace(found, description=replace(found.description, capabilities=engine))
    candidates = Candidates(found, goal, start := found.plan(goal))
    space = space_of(candidates, 512)
    (axis,) = (axis for axis in space.axes if axis.name == "GPU expert cache")
    steps = [path[0] for path in axis.paths if space.allows(path[0], {})]
    launched = [found.plan(candidates.exact_goal(step)).settings for step in steps]
    assert [each.gpu_cache_cpu_share for each in launched] == ([0.95, 0.5, 0] if has_share else [0])
    assert all(each.gpu_expert_cache > GiB > start.settings.gpu_expert_cache for each in launched)
    store_profile(found, goal, steps[0])
    assert applied(found, goal)[0] == launched[0]


def test_prompts_on_the_cpu_are_tried_only_with_a_whole_batch(hollow_35b):
    found, goal = surveyed(hollow_35b, "p2000", context=65_536)
    candidates, step = Candidates(found, goal, start := found.plan(goal)), {"op_offload": False}
    prompts = start.settings.ubatch // 2, start.settings.ubatch
    assert [space_of(candidates, prompt).allows(step, {}) for prompt in prompts] == [False, True]
    store_profile(found, goal, step)
    assert not applied(found, goal)[0].op_offload


def test_a_profile_keeps_its_batch_only_for_its_kind_of_turn(hollow_35b):
    found, goal = surveyed(hollow_35b, "gtx1060", context=32_768)
    store_profile(found, goal, {"threads": 3, "ubatch": 256})
    for mix in (None, "chat"):
        settings = applied(found, replace(goal, mix=mix))[0]
        assert (settings.threads, settings.ubatch) == (3, 256)
    settings, said = applied(found, replace(goal, mix="document"))
    assert (settings.threads, settings.ubatch) == (3, 4096)
    assert "planned for document" in said


def test_the_ladder_keeps_under_a_vram_ceiling(hollow_35b):
    found, goal = surveyed(hollow_35b, "rtx5080", context=65_536)
    goal = replace(goal, vram=5 * GiB)
    ladder = space_of(Candidates(found, goal, found.plan(goal)), 512).ladder
    assert 4.5 * GiB < ladder[-1].vram <= 5 * GiB


@pytest.mark.parametrize("model", ["dense", "tiny_mtp"])
def test_a_deep_trial_goes_on_from_the_state_of_the_last_one(model, request, fresh_home):
    trial_runner, depths = lab_for(request.getfixturevalue(model), context=2048), []
    shallow = trial_runner.trial({}, False)
    trial_runner.on_start = lambda candidate, depth: depths.append(depth)
    first = trial_runner.trial({}, True)
    assert depths == [0, *range(256, 1793, 256)]
    depths.clear()
    second = trial_runner.trial({"repack": True}, True)
    assert (depths, second.depth, len(second.curve)) == ([0, 1792], 1792, len(first.curve))
    slower = trial_runner.trial(changed := {"ubatch": 16}, False).prefill_tps / shallow.prefill_tps
    expected = [point.prefill_tps * slower for point in first.curve[:-1]]
    restored = trial_runner.trial(changed, True).curve[:-1]
    assert [point.prefill_tps for point in restored] == pytest.approx(expected)
    with (fresh_home / "tuning/fill.state").open("r+b") as state:
        state.truncate(9999)
    depths.clear()
    assert (trial_runner.trial({}, True).depth, len(depths)) == (1792, 8)


@pytest.mark.parametrize(("harm", "failure"), [("kill", "was killed"), ("suspend", "it hung")])
def test_a_crash_and_a_hang_are_failed_trials(tiny, harm, failure, monkeypatch):
    launch = trial_runner_module.launch

    def harmed(*arguments, **options):
        running = launch(*arguments, **options | {"cancelled": None})
        getattr(psutil.Process(running.engine.pid), harm)()
        return running

    monkeypatch.setattr(trial_runner_module, "launch", harmed)
    if harm == "suspend":
        monkeypatch.setattr(trial_runner_module, "_HANG_SECONDS", -3)
    assert failure in lab_for(tiny, context=2048).trial({}, False).failure


@pytest.mark.parametrize(("capability", "failure"), [((6, 1), None), ((8, 6), "it hung")])
def test_a_driver_that_compiles_kernels_is_no_hang(tiny, capability, failure, monkeypatch):
    """The card is pretended, and so is the compiling: the first request moves the clock on."""
    launch, run, now = (
        trial_runner_module.launch,
        trial_runner_module.WorkloadRunner.run,
        time.monotonic,
    )
    compiled, noticed, waiter = threading.Event(), threading.Event(), threading.current_thread()
    card = Gpu("card", 6 * GiB, compute_capability=capability)

    def beside_the_card(*arguments, **options):
        running = launch(*arguments, **options)
        machine = replace(running.plan.machine, gpus=(card,))
        return replace(running, plan=replace(running.plan, machine=machine))

    def compiling_once(*arguments, **options):
        compiled.set()
        noticed.wait()
        return run(*arguments, **options)

    def clock():
        is_late = compiled.is_set()
        if is_late and threading.current_thread() is waiter:
            noticed.set()
        return now() + 200 * is_late

    trial_runner = lab_for(tiny, context=2048)
    monkeypatch.setattr(trial_runner_module, "_HANG_SECONDS", 150)
    monkeypatch.setattr(trial_runner_module, "launch", beside_the_card)
    monkeypatch.setattr(trial_runner_module.WorkloadRunner, "run", compiling_once)
    monkeypatch.setattr(time, "monotonic", clock)
    assert trial_runner.trial({}, False).failure == failure


def test_a_deep_trial_on_a_frozen_engine_ends_at_the_deadline(tiny, monkeypatch):
    trial_runner, fill = lab_for(tiny, context=2048), trial_runner_module.Fill
    trial_runner.trial({}, False)

    def frozen(runner, trial_size, shallow, deadline, progress):
        for child in psutil.Process().children():
            if "tightfit.engine.embedded_child" in child.cmdline():
                child.suspend()
        return fill(runner, trial_size, shallow, time.monotonic() + 0.2, progress)

    monkeypatch.setattr(trial_runner_module, "Fill", frozen)
    assert trial_runner.trial({}, True) is None


@pytest.mark.slow
def test_placements_are_tried_on_a_real_second_device(dense, llama_server):
    found = survey(load_model(dense), goal := Goal({"context": 512}), Setup(llama_server))
    candidates = Candidates(found, goal, plan := found.plan(goal))
    assert not space_of(candidates, 64).ladder  # the card has room to spare
    journal = Journal("test")
    journal.trial_size = TrialSize(64, 4)
    trial_runner = TrialRunner(candidates, journal, time.monotonic() + 500, 60, False)
    emptier = {"vram_margin": vram_left(plan) + 1}
    assert vram_left(candidates.plan(emptier)) > vram_left(plan)
    for candidate in ({}, emptier):
        assert trial_runner.trial(candidate, False).decode_tps > 0


def test_a_real_gain_is_confirmed_by_trials_that_no_earlier_run_supplies(tiny, monkeypatch):
    """Real engines run every trial. Their speeds are replaced, since no test may depend on one."""
    launches, launch, measure = [], trial_runner_module.launch, trial_runner_module.measure

    def launched(*arguments, **options):
        launches.append(running := launch(*arguments, **options | {"cancelled": None}))
        return running

    def measured(runner, trial_size):
        speed = 2 if launches[-1].plan.settings.repack != plan.settings.repack else 1
        return replace(
            measure(runner, trial_size), prefill_tps=99 * speed, decode_tps=speed, spread=0
        )

    monkeypatch.setattr(trial_runner_module, "launch", launched)
    monkeypatch.setattr(trial_runner_module, "measure", measured)
    monkeypatch.setattr(session, "choose_trial_size", lambda *_: TrialSize(64, 4))
    found, goal = surveyed(tiny, context=512, threads=1, ubatch=512, spec_type="none")
    tuning = session.Tuning(found, goal, session.Terms("chat", 3600), Listener())
    plan = tuning.candidates.start
    winner, profile = tuning.run()
    pairs = [trial.candidate for trial in tuning.results.trials if trial.fresh]
    assert pairs == [{"repack": not plan.settings.repack}, {}] * 2
    assert (profile.changes, profile.gain) == (pairs[0], pytest.approx(2))
    assert (profile.before.trials, profile.after.trials) == (2, 2)
    assert "at 2.00 times the speed in 2 fresh pairs" in "".join(summary(tuning, winner, profile))
    assert tuning_json(tuning, winner, profile)["trials"][3]["stage"] == "confirmation"
    assert len(launches) == len(tuning.results.trials)


def test_a_fresh_trial_is_neither_taken_from_the_journal_nor_added_to_it(tiny):
    stored = lab_for(tiny, context=512).trial({}, False)
    resumed = lab_for(tiny, context=512)
    assert resumed.fresh_trial({}, False) != stored
    assert (resumed.trial({}, False), len(Journal("test"))) == (stored, 1)

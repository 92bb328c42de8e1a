"""Stretched states on real engines, and their use in `bench` and `tune`."""

import json
import math
import os
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import gguf
import pytest
from click.testing import CliRunner

from tightfit.cli.bench import bench
from tightfit.cli.tune import tune
from tightfit.goal import Goal
from tightfit.measure import shortcut, stretcher
from tightfit.measure.connect import engine_target
from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.sample import Sample
from tightfit.measure.scratch import scratch_in
from tightfit.measure.stretch import CannotStretch, stretch
from tightfit.measure.stretcher import Stretcher
from tightfit.model.model import load_model
from tightfit.runtime.launch import launch
from tightfit.runtime.profiles.candidates import Candidates
from tightfit.runtime.profiles.profile import stored_profiles
from tightfit.runtime.survey import Setup, survey
from tightfit.tune import session
from tightfit.tune.depth import LEFT_FREE
from tightfit.tune.journal import Journal
from tightfit.tune.probes import Probes, worth_stretching
from tightfit.tune.trial import TrialOutcome, has_collapsed
from tightfit.tune.trial_runner import TrialRunner
from tightfit.tune.trial_size import TrialSize

pytestmark = pytest.mark.usefixtures("fresh_home")
QUICK = ("-t", "1", "--context", "2k", "-r", "2", "--no-warmup")
F16, Q8_0 = ({"kv_k": kind, "kv_v": kind} for kind in ("f16", "q8_0"))
SHORT, DEPTH = 200, 1500


@contextmanager
def engine(model, folder, server=None, **pins):
    goal = Goal({"context": 2048, "threads": 1, "prompt_cache": 0, **pins}, vram=0)
    with scratch_in(folder) as scratch:
        running = launch(survey(load_model(model), goal, Setup(server)), goal, state_folder=folder)
        with engine_target(running) as target:
            runner = WorkloadRunner(target)
            yield runner, Stretcher(running, runner, scratch), scratch


@pytest.fixture(params=["embedded", "external"])
def server(request):
    return request.getfixturevalue("llama_server") if request.param == "external" else None


@pytest.fixture(scope="module")
def state(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    with engine(dense, folder) as (_, it, scratch):
        it.save_short(SHORT)
        return scratch.short.rename(folder / "short")


@pytest.fixture
def slow(monkeypatch):
    """Any real fill counts as taking minutes."""
    monkeypatch.setattr(stretcher, "_LONGEST_FILL_SECONDS", 0)


def run(command, *arguments, status=0):
    done = CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def results(*arguments, status=0):
    done = run(bench, *arguments, "--json", status=status)
    return json.loads(done.stdout)["results"], done.stderr


def computed(result):
    return [(each["cached_tokens"], each["prompt_tokens"]) for each in result["samples"]]


def cut_short(source, target, depth, window):
    source.write_bytes(source.read_bytes()[:5000])
    return stretch(source, target, depth, window)


@pytest.mark.parametrize(
    ("model", "pins"),
    [
        *((model, pins) for model in ("tiny", "dense", "gpt_oss") for pins in (F16, Q8_0)),
        ("dense", {**F16, "flash_attention": "off"}),
        ("gpt_oss", {"slots": 2, "kv_unified": False}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
@pytest.mark.slow
def test_the_engine_reuses_every_token_of_a_stretched_state(model, pins, server, request, tmp_path):
    with engine(request.getfixturevalue(model), tmp_path, server, **pins) as (runner, it, _):
        for short in (64, SHORT):  # within gpt-oss's window, and beyond it
            it.save_short(short)
            it.try_out()
            it.write(DEPTH)
            for seed in range(2):
                it.restore()
                sample = it.complete(runner.prompt(5, seed), 3, seed)
                counts = sample.cached_tokens, sample.prompt_tokens, sample.generated_tokens
                assert counts == (DEPTH, 5, 3)
    assert not list(tmp_path.glob("stretch.*"))


@pytest.mark.parametrize("attention", ["on", "off"])
def test_a_stretched_state_has_the_size_and_the_first_rows_of_a_real_one(
    dense, attention, tmp_path
):
    deep, back = tmp_path / "deep", tmp_path / "back"
    with engine(dense, tmp_path, flash_attention=attention, **F16) as (runner, it, scratch):
        it.save_short(SHORT)
        short, tokens = scratch.short.read_bytes(), stretch(scratch.short, deep, 450)
        runner.target.complete(tokens, 0, 0, reuse=False, slot=0)
        runner.target.act_on_slot(0, "save", "real")
    assert tokens == (tokens[:SHORT] * 3)[:450]
    assert deep.stat().st_size == (tmp_path / "real").stat().st_size
    assert (stretch(deep, back, SHORT), back.read_bytes()) == (tokens[:SHORT], short)


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda data: b"GGUF" + data[4:], "not a slot file"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + bytes(64), "a kind that tightfit does not know"),
        (lambda data: data[:40] + b"\xff" * 4 + data[44:], "holds a picture"),
    ],
)
def test_a_file_that_cannot_be_stretched_is_named_and_leaves_nothing(state, harm, said, tmp_path):
    (source := tmp_path / "source").write_bytes(harm(state.read_bytes()))
    with pytest.raises(CannotStretch, match=said):
        stretch(source, tmp_path / "deep", DEPTH)
    assert not (tmp_path / "deep").exists()


def test_a_missing_file_the_same_file_and_a_full_disk_are_named(state, tmp_path, monkeypatch):
    before, deep = state.read_bytes(), tmp_path / "deep"
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=len(before)))
    for source, target, depth, said in (
        (tmp_path / "none", deep, DEPTH, "could not be read"),
        (state, state, DEPTH, "in place"),
        (state, deep, 0, "at least one token"),
        (state, deep, DEPTH, "are free"),
    ):
        with pytest.raises(CannotStretch, match=said):
            stretch(source, target, depth)
    assert (state.read_bytes(), deep.exists()) == (before, False)


def test_the_files_of_a_killed_run_are_removed_and_those_of_a_live_one_stay(tmp_path):
    for owner in (2**22 + 1, os.getppid()):
        (tmp_path / f"stretch.{owner}.deep").touch()
    with scratch_in(tmp_path):
        assert [path.name for path in tmp_path.glob("stretch.*")] == [f"stretch.{owner}.deep"]


def test_bench_labels_a_stretched_depth_and_gives_no_ratio_to_a_filled_one(dense, slow, fresh_home):
    flags = (dense, *QUICK, "-p", "0", "-n", "0", "-pg", "32,4", "-d", f"256,{DEPTH}")
    (shallow, deep), said = results(*flags)
    assert (shallow["stretched"], deep["stretched"]) == (False, True)
    assert (deep["test"], computed(deep)) == ("pp32+tg4 @ d1500", [(DEPTH, 32)] * 2)
    assert deep["prefill_tps"] > 0 < deep["decode_tps"]
    assert "so the context is stretched" in said
    assert not list((fresh_home / "scratch").iterdir())
    assert "pp32+tg4 @ d1500 (stretched)" in run(bench, "--from", "last").stdout

    filled = json.loads(run(bench, *flags, "--fill", "--compare", "last", "--json").stdout)
    assert [row["stretched"] for row in filled["results"]] == [False, False]
    assert computed(filled["results"][1]) == [(DEPTH, 32)] * 2
    assert [len(each["ratios"]) for each in filled["comparison"]] == [2, 0]
    assert "really filled, and the other stretched" in filled["comparison"][1]["obstacles"][0]


def test_bench_fills_a_quick_depth_unless_its_sweep_has_stretched_it(dense, monkeypatch):
    verdicts = [False, False, False, True, False, False]  # two depths, on each of three engines
    monkeypatch.setattr(shortcut, "takes_minutes", lambda depth, speed: verdicts.pop(0))
    flags = ("-p", "16", "-n", "0", "-d", f"1100,{DEPTH}", "-ub", "128,256,512")
    rows, _ = results(dense, *QUICK, *flags)
    assert [row["stretched"] for row in rows] == [False, False, False, True, False, True]
    assert [computed(row)[0] for row in rows] == [(1100, 16), (DEPTH, 16)] * 3


def test_bench_stretches_only_beyond_a_window_that_its_short_prompt_does_not_fill(
    gpt_oss, slow, tmp_path
):
    reader = gguf.GGUFReader(wide := shutil.copy(gpt_oss, tmp_path), "r+")
    reader.fields["gpt-oss.attention.sliding_window"].parts[-1][0] = 1200
    reader.data.flush()
    rows, said = results(wide, *QUICK, "-p", "64", "-n", "0", "-d", f"1100,{DEPTH}")
    assert [row["stretched"] for row in rows] == [False, True]
    assert (computed(rows[1]), "instead" in said) == ([(DEPTH, 64)] * 2, False)


def test_recall_and_an_ids_file_are_never_stretched(dense, slow, tmp_path):
    (ids := tmp_path / "a.ids").write_text("300 301 " * DEPTH, encoding="utf-8")
    flags = ("--corpus", ids, "-p", "16", "--suite", "recall", "-d", DEPTH)
    rows, _ = results(dense, *QUICK, *flags, status=1)
    assert [(row["stretched"], row["error"]) for row in rows] == [(False, None)] * 2


def test_drafts_get_no_figures_from_a_stretched_context(tiny_mtp, slow):
    (row,), _ = results(tiny_mtp, *QUICK, "-p", "0", "-n", "0", "-pg", "32,16", "-d", DEPTH)
    assert (row["stretched"], computed(row)) == (True, [(DEPTH, 32)] * 2)
    assert (row["decode_tps"], row["draft_acceptance"]) == (None, None)
    assert "use --spec-type none or --fill" in run(bench, "--from", "last").stdout


def not_those_tokens(source, target, depth, window):
    return stretch(source, target, depth, window)[::-1]


def not_a_state(source, target, depth, window):
    tokens = stretch(source, target, depth, window)
    target.write_bytes(b"nothing")
    return tokens


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (cut_short, "The state is cut short"),
        (not_a_state, "did not restore the state"),
        (not_those_tokens, "computed the stretched state's tokens again"),
    ],
)
def test_bench_says_why_it_cannot_stretch_and_really_fills(dense, slow, faulty, cause, monkeypatch):
    monkeypatch.setattr(stretcher, "stretch", faulty)
    rows, said = results(dense, *QUICK, "-p", "16,32", "-n", "0", "-d", DEPTH)
    assert [(row["stretched"], computed(row)[0]) for row in rows] == [
        *((False, (DEPTH, 16)), (False, (DEPTH, 32)))
    ]
    assert (cause in said, said.count("Really filling 1,500 tokens instead.")) == (True, 1)


@pytest.mark.parametrize(
    ("context", "window", "speed", "seconds", "is_worth"),
    [
        (100_000, 0, 20, 10**6, True),
        (100_000, 0, 2000, 600, False),
        (100_000, 0, 2000, 100, True),
        (512, 0, 1, 10, False),
        (4096, 4096, 1, 10, False),
    ],
)
def test_tune_stretches_what_takes_minutes_or_does_not_fit_its_time(
    context, window, speed, seconds, is_worth
):
    deadline = time.monotonic() + seconds
    assert (
        worth_stretching(context, window, TrialSize(256, 4), TrialOutcome(speed, 5), deadline)
        is is_worth
    )


class SimulatedStretcher:
    """A token's time is all attention, and ten times that in the first `spills` deep prompts."""

    least_depth, drafts = 32, False

    def __init__(self, spills):
        self._spills, self._depth = spills, 0
        self.save_short = self.try_out = self.restore = lambda *arguments: None

    def write(self, depth):
        self._depth = depth

    def complete(self, more, generate, seed):
        seconds = len(more) * (self._depth + len(more) / 2) / 10**5
        if self._depth > 10_000 and self._spills:
            seconds, self._spills = 10 * seconds, self._spills - 1
        return Sample(len(more), self._depth, seconds, generate, 1, seconds)


@pytest.mark.parametrize(
    ("spills", "depth", "collapses"), [(0, 65_536, False), (1, 65_536, False), (9, 16_384, True)]
)
def test_probes_tell_a_spill_from_attention_and_from_a_busy_moment(spills, depth, collapses):
    runner = SimpleNamespace(
        target=SimpleNamespace(context=65_536 + LEFT_FREE),
        run=lambda workload, repetition: None,
        prompt=lambda length, repetition: [300] * length,
    )
    terms = TrialSize(256, 4), TrialOutcome(780, 10), math.inf, lambda depth: None
    outcome = Probes(runner, *terms, SimulatedStretcher(spills)).to_the_end()
    assert (outcome.depth, has_collapsed(outcome.curve)) == (depth, collapses)


def lab_for(path, fill=False):
    goal, journal = Goal({"threads": 1, "context": 2048}), Journal("test")
    found, journal.trial_size = survey(load_model(path), goal, Setup()), TrialSize(64, 4)
    trial_runner = TrialRunner(
        Candidates(found, goal, found.plan(goal)), journal, time.monotonic() + 500, 30, fill
    )
    trial_runner.trial({}, False)
    return trial_runner


@pytest.mark.parametrize(("model", "decodes"), [("gpt_oss", True), ("tiny_mtp", False)])
def test_a_deep_trial_doubles_a_stretched_depth_to_the_end(model, decodes, slow, request):
    outcome = lab_for(request.getfixturevalue(model)).trial({}, True)
    assert [point.depth for point in outcome.curve] == [224, 448, 896, 1792]
    assert (outcome.stretched, outcome.depth, outcome.decode_tps > 0) == (True, 1792, decodes)


@pytest.mark.parametrize("fill", [True, False])
def test_a_deep_trial_really_fills_when_told_to_or_unable_to_stretch(
    dense, fill, slow, monkeypatch
):
    monkeypatch.setattr(stretcher, "stretch", cut_short)
    trial_runner, said = lab_for(dense, fill), []
    trial_runner.on_notice = said.append
    outcome = trial_runner.trial({}, True)
    assert (outcome.stretched, outcome.depth) == (False, 1792)
    assert ["Really filling the context instead" in each for each in said] == [True] * (not fill)


def test_a_profile_says_that_its_depth_was_stretched(dense, slow, monkeypatch):
    space_of = session.space_of
    monkeypatch.setattr(session, "space_of", lambda *terms: replace(space_of(*terms), axes=()))
    done = run(tune, dense, "-t", "1", "--context", "2k", "--time", "5m")
    assert "at 1,792 tokens (stretched)" in done.stdout
    assert "Confirmed: stretched to 1,792, with a context of 2,048 tokens." in done.stdout
    ((_, profile),) = stored_profiles(pytest.fail)
    assert (profile.filled_to, profile.stretched_to) == (0, 1792)

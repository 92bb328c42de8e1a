"""`tune` reports a gain only after fresh pairs of trials have confirmed it."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.rigs import ALL, Restless, Rig, cliff_at_depth
from tightfit.plan.turn import MIXES
from tightfit.report import tuning as report
from tightfit.tune.figures import figures_of
from tightfit.tune.results import TrialResults
from tightfit.tune.search import search
from tightfit.tune.trial import Axis, Rung, Space, TrialOutcome

CHANGE = {"knob": 1}
ONE_CHANGE = Space(Rung({}, 0, 1), axes=[Axis("knob", [[CHANGE]])])


def scripted(plan, changed, most=math.inf, fill=False):
    """In the search the change halves a turn. The fresh trials take these seconds, or crash."""

    def taking(seconds):
        return (
            TrialOutcome(1e12, 512 / seconds, spread=0.01)
            if seconds
            else TrialOutcome(failure="no")
        )

    def trial(candidate, deep):
        return replace(taking(50 if candidate else 100), depth=9 * deep)

    fresh = {False: itertools.cycle(plan), True: itertools.cycle(changed)}
    results = TrialResults(
        MIXES["chat"],
        trial,
        lambda: most - len(results.trials),
        lambda candidate, _: taking(next(fresh[bool(candidate)])),
    )
    return search(ONE_CHANGE, results, fill), results


def figures(winner, results, start=None):
    return figures_of(results, start or {}, winner)


@pytest.fixture
def verdict(monkeypatch):
    monkeypatch.setattr(report, "changes", lambda tuning, candidate: "--knob")

    def words(winner, results, start=None):
        tuning, profile = SimpleNamespace(results=results), figures(winner, results, start)
        return " ".join(report._verdict(tuning, winner, profile))

    return words


@pytest.mark.parametrize("noise", [0.03, 0.1, 0.2])
def test_where_nothing_gains_a_gain_is_hardly_ever_claimed(noise):
    runs = [Restless(noise).tune(seed) for seed in range(300)]
    assert sum(bool(winner.paired_runs) for winner, _ in runs) > 30  # the search was misled
    assert sum(bool(winner.candidate) for winner, _ in runs) <= 6
    assert all(bool(figures(*run).gain) == bool(run[0].candidate) for run in runs)


@pytest.mark.parametrize(("noise", "gain"), [(0.03, 1.1), (0.1, 1.3)])
def test_a_real_gain_is_confirmed_at_about_its_size(noise, gain):
    claims = [figures(*Restless(noise, gain).tune(seed)).gain for seed in range(200)]
    confirmed = list(filter(None, claims))
    assert len(confirmed) > 170
    assert sum(confirmed) / len(confirmed) == pytest.approx(gain, rel=0.03)


def test_the_figures_come_from_interleaved_fresh_trials_alone(verdict):
    winner, results = scripted([100], [80])
    assert [trial.candidate for trial in results.trials if trial.fresh] == [CHANGE, {}] * 2
    found = figures(winner, results)
    assert (found.before.trials, found.after.trials) == (2, 2)
    turns = found.before.turn_seconds, found.after.turn_seconds
    assert (*turns, found.gain) == pytest.approx((100, 80, 1.25))
    assert "Chosen: --knob, at 1.25 times the speed in 2 fresh pairs" in verdict(winner, results)


@pytest.mark.parametrize(
    ("plan", "changed", "why"),
    [
        ([100], [104], "2 fresh pairs of trials showed no gain"),
        ([100, 110], [89, 115], "6 fresh pairs of trials showed no gain"),
        ([100], [99.5], "6 fresh pairs of trials showed no gain"),
        ([200, 100, 100, 100], [100.5], "2 fresh pairs of trials showed no gain"),
        ([100], [50, None], "it failed when it ran again"),
    ],
)
def test_a_gain_that_does_not_repeat_is_neither_kept_nor_reported(plan, changed, why, verdict):
    winner, results = scripted(plan, changed)
    found = figures(winner, results)
    assert (winner.candidate, winner.deep.candidate, found.gain) == ({}, {}, None)
    assert found.after == found.before
    assert f"Not kept: --knob. It seemed faster, but {why}" in verdict(winner, results)


def test_a_stall_of_the_plan_neither_hides_a_gain_nor_swells_it():
    assert figures(*scripted([100, 300, 100], [80])).gain == pytest.approx(1.25)


@pytest.mark.parametrize("first", range(5))
def test_a_gain_shows_through_a_drift_of_the_whole_machine(first):
    # Granite on two threads and on one, while other programs came and went.
    plan, changed = [38.3, 59.6, 66.8, 68.9, 59.4, 62.4], [16.7, 26.3, 29.5, 39.4, 29.7, 34.3]
    gain = figures(*scripted(plan[first:] + plan[:first], changed[first:] + changed[:first])).gain
    assert gain == pytest.approx(2, rel=0.2)


def test_a_stall_of_the_change_does_not_hide_a_large_gain():
    assert 1.4 < figures(*scripted([100], [50, 100, 50, 50, 50, 50])).gain < 2


def test_a_change_is_kept_without_a_gain_if_the_plan_crashes(verdict):
    winner, results = scripted([None], [100])
    found = figures(winner, results)
    assert (winner.candidate, found.before, found.gain) == (CHANGE, None, None)
    assert "because the plan's settings failed. No gain" in verdict(winner, results)


@pytest.mark.parametrize("fill", [False, True])
def test_the_pairs_stay_within_the_time_and_without_them_nothing_is_kept(fill, verdict):
    kept = []
    for most in range(1, 12):
        winner, results = scripted([100], [50], most, fill)
        assert sum(not (fill and trial.deep) for trial in results.trials) <= most
        assert bool(figures(winner, results).gain) == bool(winner.candidate)
        assert winner.candidate or "a longer --time" in verdict(winner, results)
        kept.append(bool(winner.candidate))
    assert (kept[0], kept[-1]) == (False, True)


def test_trials_that_grow_a_little_longer_do_not_cost_the_pairs():
    def trial(candidate, deep):
        return TrialOutcome(1e12, 2 if candidate else 1, spread=0.01, depth=9 * deep)

    def trials_left():
        return 8 - len(results.trials) - 0.3 * (len(results.trials) > 1)

    results = TrialResults(MIXES["chat"], trial, trials_left)
    assert search(ONE_CHANGE, results).candidate == CHANGE


def test_a_retreat_from_a_spill_is_kept_and_is_no_gain(verdict):
    rig = Rig(start=(ALL, 30), capacity=4800)
    winner, results = rig.tune()
    start = rig.space().start.change
    found = figures(winner, results, start)
    assert not rig.spills(winner.candidate)
    assert (found.before, found.gain, found.after.trials) == (None, None, 1)
    assert "No gain over the plan is confirmed" in verdict(winner, results, start)


def test_a_retreat_at_depth_does_not_inherit_the_gain_of_the_fuller_placement():
    seen = set()
    for seed, most in itertools.product(range(40), (14, 30)):
        rig = cliff_at_depth(seed)
        winner, results = rig.tune(seed, most)
        start = rig.space().start.change
        if any(trial.deep and trial.fault for trial in results.trials):
            pairs = sum(trial.fresh for trial in results.of(winner.candidate))
            has_gain = figures(winner, results, start).gain is not None
            assert pairs >= 2 or not has_gain
            seen.add(has_gain)
    assert seen == {False, True}

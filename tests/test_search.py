"""The tuner's search, on simulated machines."""

import math
import random

import pytest

from support.rigs import ALL, Rig, cliff_at_depth, cliff_elsewhere, slower_drafts
from tightfit.plan.turn import MIXES
from tightfit.tune.results import TrialResults
from tightfit.tune.search import search
from tightfit.tune.trial import Axis, Point, Rung, Space, TrialOutcome, has_collapsed


@pytest.mark.parametrize(
    ("ngl", "moe", "prefill", "decode"),
    [
        (12, 34, None, 12.78),
        (16, 30, 200.73, 14.52),
        (ALL, 36, 189.95, 18.28),
        (ALL, 32, 200.29, 18.06),
        (ALL, 30, 19.78, 10.63),
        (12, 25, 21.16, None),
        (16, 24, 18.31, None),
    ],
)
def test_the_simulated_p2000_follows_its_owners_table(ngl, moe, prefill, decode):
    rig = Rig(noise=0)
    outcome = rig.trial_function(0)(rig.rung(ngl, moe).change, False)
    assert outcome.prefill_tps == pytest.approx(prefill or outcome.prefill_tps, rel=0.1)
    assert outcome.decode_tps == pytest.approx(decode or outcome.decode_tps, rel=0.03)
    assert rig.trial_function(0)(rig.rung(ALL, 24).change, False).failure


@pytest.mark.parametrize("make", [lambda _: Rig(), cliff_elsewhere, cliff_at_depth, slower_drafts])
def test_twelve_noisy_trials_and_two_pairs_end_near_the_best_and_never_on_a_spill(make):
    for seed in range(100):
        rig = make(seed)
        winner, results = rig.tune(seed)
        assert len(results.trials) <= 12 + 2 * 2
        assert not rig.spills(winner.candidate), seed
        assert rig.turn(winner.candidate) <= 1.03 * rig.best_turn(), seed
        assert winner.deep.outcome.depth


@pytest.mark.parametrize("most_trials", [10, 12])
@pytest.mark.parametrize("make", [lambda _: Rig(), cliff_elsewhere, cliff_at_depth, slower_drafts])
def test_with_fewer_trials_it_still_ends_on_no_spill_and_no_slower_than_the_plan(make, most_trials):
    for seed in range(50):
        rig = make(seed)
        winner, results = rig.tune(seed, most_trials)
        start = rig.space().start.change
        assert len(results.trials) <= most_trials
        assert not rig.spills(winner.candidate), seed
        assert rig.spills(start) or rig.turn(winner.candidate) <= 1.02 * rig.turn(start), seed


@pytest.mark.parametrize("mix", list(MIXES))
def test_a_start_that_already_spills_is_found_out(mix):
    for seed in range(50):
        rig = Rig(start=(ALL, 30), capacity=4800)
        winner, _ = rig.tune(seed, mix=mix)
        assert not rig.spills(winner.candidate)
        assert rig.turn(winner.candidate, mix) <= 1.03 * rig.best_turn(mix)


def test_used_vram_that_stops_growing_is_an_overflow_though_the_speed_holds():
    rig = Rig(overflow="flattens", decode_by_experts=((0, 40), (1, 3)), noise=0.001)
    winner, results = rig.tune()
    assert "used VRAM stopped growing" in [trial.fault for trial in results.trials]
    assert winner.candidate["moe"] == 31


def test_on_a_plateau_it_takes_the_side_with_more_headroom():
    flat = Rig(decode_by_experts=((0, 40), (1, 1)), prefill_by_experts=((0, 40), (190, 190)))
    steep = Rig(decode_by_experts=((0, 40), (1, 3)))
    flat.noise = steep.noise = 0.001
    assert steep.tune()[0].candidate["moe"] == 31
    assert flat.tune()[0].candidate["moe"] >= 33


def knob_search(speeds, noise, seed, most=math.inf, fails_deep=()):
    """Over one knob, whose values have these decode speeds. It starts at the first."""

    chance = random.Random(seed)

    def trial(candidate, deep):
        value = candidate.get("knob", 0)
        if speeds[value] is None or (deep and value in fails_deep):
            return TrialOutcome(failure="it crashed")
        return TrialOutcome(
            1e9, speeds[value] * chance.gauss(1, noise), spread=noise, depth=9 * deep
        )

    results = TrialResults(MIXES["chat"], trial, lambda: most - len(results.trials))
    steps = [{"knob": value} for value in range(1, len(speeds))]
    winner = search(Space(Rung({}, 0, 1), axes=[Axis("knob", [steps])]), results)
    return winner and winner.candidate.get("knob", 0)


def test_a_change_is_kept_only_when_its_gain_exceeds_the_noise():
    kept_by_chance = sum(knob_search([10, 10], 0.1, seed) for seed in range(200))
    assert kept_by_chance < 0.12 * 200
    assert {knob_search([10, 10.5], 0.005, seed) for seed in range(50)} == {1}
    assert {knob_search([10, 10.05], 0.0001, seed) for seed in range(50)} == {0}


def test_a_gain_that_does_not_repeat_costs_one_more_pair_of_trials():
    turns = iter([153.2, 130.7, 131.7, 133.5])  # as measured, with a cold first trial
    results = TrialResults(
        MIXES["chat"], lambda *_: TrialOutcome(1e9, 512 / next(turns)), lambda: 99
    )
    results.run({})
    assert not results.beats({"readers": 16}, {})
    assert len(results.trials) == 4


def test_one_stalled_trial_neither_wins_a_change_nor_counts_as_noise():
    turns = {4: iter([200]), 2: iter([272.2, 131]), 1: iter([152.7])}
    results = TrialResults(
        MIXES["chat"],
        lambda each, _: TrialOutcome(1e9, 512 / next(turns[each["threads"]])),
        lambda: 99,
    )
    results.run({"threads": 4})
    results.run({"threads": 2})
    assert not results.beats({"threads": 1}, {"threads": 2})
    assert results.noise < 0.05


def test_a_change_that_stalls_on_its_repeat_is_not_kept():
    turns = iter([100, 88, 100, 200])
    results = TrialResults(
        MIXES["chat"], lambda *_: TrialOutcome(1e9, 512 / next(turns)), lambda: 99
    )
    results.run({})
    assert not results.beats({"pool": 2}, {})


@pytest.mark.parametrize("share", [0.5, 0.75, 0.85])
@pytest.mark.parametrize("placed", [True, False])
def test_a_cold_first_trial_does_not_lose_the_plan_its_place(share, placed):
    """The plan is the best there is: the fullest placement that holds, on all cores."""
    rig = Rig(start=(ALL, 31), capacity=4550, first_trial=share)
    rig.decode_by_experts = ((0, 40), (1, 1.8))
    space = rig.space() if placed else Space(rig.space().start, axes=rig.space().axes)
    for seed in range(50):
        results = TrialResults(MIXES["chat"], rig.trial_function(seed), lambda: math.inf)
        assert rig.turn(search(space, results).candidate) <= 1.03 * rig.best_turn(), seed


def test_a_path_is_followed_until_it_stops_gaining_or_crashes():
    assert knob_search([10, 13, 16, 12, 30], 0.01, 0) == 2
    assert knob_search([10, 13, None, 30], 0.01, 0) == 1


def test_a_gain_that_fails_at_depth_is_given_back():
    assert knob_search([10, 13, 16], 0.01, 0, fails_deep=[2]) == 1
    assert knob_search([10, 13], 0.01, 0, fails_deep=[0, 1]) is None
    assert knob_search([None, 13], 0.01, 0) is None


def test_without_time_for_depth_the_winner_says_so_and_with_fill_it_goes_deep_anyway():
    rig = Rig()
    assert rig.tune(most_trials=1)[0].deep is None
    results = TrialResults(MIXES["chat"], rig.trial_function(0), lambda: 1 - len(results.trials))
    assert search(rig.space(), results, fill=True).deep.outcome.depth == 65_536


def test_attention_alone_is_no_collapse_but_a_gradual_spill_is():
    depths = range(512, 100_000, 512)
    slowing = [Point(depth, 1e5 / (depth - 256)) for depth in depths]
    spilling = [Point(d, 200 / (1 + max(min((d - 60_000) / 1000, 9), 0))) for d in depths]
    assert not has_collapsed(slowing)
    assert has_collapsed(spilling)
    assert has_collapsed([Point(512 * step, 200 if step == 1 else 20) for step in range(1, 9)])
    assert not has_collapsed([*slowing[:9], Point(5000, 0.1), *slowing[10:]])

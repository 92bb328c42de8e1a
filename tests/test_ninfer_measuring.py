"""`bench` and `tune` on the fake NInfer."""

import json

import pytest

from support.command import tightfit
from support.ninfer import REPORTED, FakeNinfer, without_cards, write_model

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture
def run(tmp_path):
    fake = FakeNinfer(tmp_path, available=[REPORTED], answer_tokens=None)
    model = write_model(tmp_path / "q.ninfer")

    def command(name, *flags):
        flags += ("--engine", fake.path, "--context", "128k", "--json")
        done = tightfit(name, model, *flags, env=without_cards())
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return command


def test_bench_takes_its_timings_from_the_request_log(run):
    flags = ("-p", "0", "-n", "0", "-pg", "2000,40", "-r", "2", "--spec-draft-n-max", "0,3")
    plain, drafting = run("bench", *flags)["results"]
    assert [each["clock"] for each in drafting["samples"]] == ["engine"] * 2
    assert drafting["samples"][0]["prompt_tokens"] == pytest.approx(2000, rel=0.05)
    assert (plain["draft_acceptance"], drafting["draft_acceptance"] > 0) == (None, True)
    assert drafting["decode_tps"] > plain["decode_tps"]


def test_tune_keeps_the_context_and_fills_it(run):
    tuned = run("tune", "--fill", "--time", "2m")
    assert tuned["quality"]["context"] == 131_072
    assert tuned["filled_to"] > 0.9 * 131_072
    assert "speculation" in [trial["stage"] for trial in tuned["trials"]]
    assert not [trial for trial in tuned["trials"] if trial["failure"] and trial["deep"]]
    assert tuned["after"]["turn_seconds"] <= tuned["before"]["turn_seconds"]

"""A pool that the system will not commit is made smaller, and the pager stays."""

import re
import shlex
from dataclasses import replace

import pytest

from support import native
from support.command import serving
from tightfit.engine.failures import EngineFailure, diagnose
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import load_model
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.launch import launch
from tightfit.runtime.recovery import recover
from tightfit.runtime.survey import Setup, survey
from tightfit.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("fresh_home")


def limited(server, folder):
    """Linux's limit on a process's data stands in for Windows' limit on committed memory."""
    native.need("prlimit")
    return native.launcher(folder, f'exec prlimit --data={1950 * MiB} {shlex.quote(server)} "$@"')


def test_the_engine_for_windows_starts_with_a_smaller_pool(windows_server, tiny, tmp_path):
    engine = limited(str(windows_server), tmp_path)
    with serving(tiny, "--context", "1k", "--expert-cache", "2G", "--engine", engine) as server:
        assert "refused the memory for an expert cache of 2.00 GiB. Starting" in server.printed
        assert len(server.complete("Hi").json()["tokens"]) == 24
        status = server.status()
        assert 0 < status["plan"]["settings"]["expert_cache"] < 2 * GiB
        assert status["pager"]["misses"] > 0

    goal = Goal({"context": 1024, "expert_cache": 2 * GiB})
    with pytest.raises(EngineFailure, match=r"refused 2048 MiB .* \d+ MiB left to commit"):
        launch(survey(load_model(tiny), goal, Setup(str(engine))), goal, replan=False)  # as `tune`


@pytest.fixture
def attempt(hollow_35b):
    """The 35B stand-in on a small PC, where the planner sizes the pool."""
    machine = Machine("PC", "windows", 16 * GiB, 12 * GiB, 6, (Gpu("card", 6 * GiB),))
    goal = Goal({"context": 32768})
    found = replace(survey(load_model(hollow_35b), goal, Setup("embedded")), machine=machine)
    return Attempt(found, goal, found.plan(goal))


def refused(attempt, clause=""):
    size = attempt.plan.settings.expert_cache // MiB
    line = f"tightfit: the pager cannot attach: the system refused {size} MiB for weights{clause}"
    said = []
    return recover(attempt, diagnose([line], 1), [line], said.append), said


def test_the_pool_leaves_room_for_all_else_that_the_engine_commits(attempt):
    smaller, (said,) = refused(attempt, ", with 9216 MiB left to commit")
    assert 9 * GiB - 64 * MiB < sum(tier.used for tier in smaller.plan.tiers.values()) <= 9 * GiB
    assert smaller.plan.settings.paged and smaller.plan.settings.context == 32768
    assert re.search(r"of [\d.]+ GiB\. Starting with [\d.]+ GiB.* page file", said)


def test_it_is_halved_until_none_is_left_and_only_then_given_up(attempt):
    pools = []
    while attempt.plan.settings.paged:
        pools.append(attempt.plan.settings.expert_cache)
        attempt, _ = refused(attempt)
    assert pools[1] == pytest.approx(pools[0] / 2, rel=0.02)
    assert 3 < len(pools) < 12 and pools[-1] < 64 * MiB
    assert "without the pager: the system refused" in " ".join(attempt.plan.notices)

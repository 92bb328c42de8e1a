"""How long OpenMP's threads spin, as LLVM's runtime inside build 9222 reports it."""

import re
from dataclasses import replace

import pytest

from tightfit.goal import Goal
from tightfit.model.model import load_model
from tightfit.runtime.launch import Listener, launch
from tightfit.runtime.survey import Setup, survey
from tightfit.units import MiB

pytestmark = pytest.mark.usefixtures("fresh_home")
USERS_OWN = {"KMP_BLOCKTIME": "7ms", "OMP_WAIT_POLICY": "ACTIVE"}


@pytest.mark.parametrize(
    ("system", "own", "expected"),
    [
        ("linux", {}, {"KMP_BLOCKTIME": "50us"}),
        ("windows", {}, {"KMP_BLOCKTIME": "50us", "OMP_WAIT_POLICY": "PASSIVE"}),
        ("windows", USERS_OWN, USERS_OWN),
    ],
)
def test_the_spin_is_short_unless_the_user_set_it(
    llama_server, tiny, system, own, expected, monkeypatch
):
    for name in USERS_OWN:
        monkeypatch.delenv(name, raising=False)
    for name, value in {"KMP_SETTINGS": "1", **own}.items():
        monkeypatch.setenv(name, value)
    goal, log = Goal({"context": 512, "expert_cache": MiB, "threads": 2}, vram=0), []
    found = survey(load_model(tiny), goal, Setup(llama_server))
    found = replace(found, machine=replace(found.machine, os=system))
    launch(found, goal, Listener(engine_log=log.append)).engine.stop()
    given, effective = "\n".join(log).split("Effective settings:")
    assert dict(re.findall(rf"({'|'.join(USERS_OWN)})=(\w+)", given)) == expected
    assert f"KMP_BLOCKTIME={expected['KMP_BLOCKTIME']}" in effective

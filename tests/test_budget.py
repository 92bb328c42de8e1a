"""The budget against what the real engine allocates."""

import json
import re
import sys
from pathlib import Path

import pytest

from support.command import serving, tightfit
from tightfit.goal import Goal
from tightfit.model.model import load_model
from tightfit.plan.calibration import Calibration, load_key
from tightfit.plan.plan import Tier
from tightfit.runtime.launch import launch
from tightfit.runtime.survey import Setup, survey
from tightfit.settings import Settings
from tightfit.units import MiB


def test_a_buffer_that_the_log_lacks_keeps_its_estimate():
    estimate, key = Tier(0, kv=3000 * MiB, compute=100 * MiB), load_key(Settings())
    learnt = Calibration().with_load(Settings(), {"RAM": estimate}, {"RAM": {"compute": 90 * MiB}})
    stored_earlier = Calibration({key: {"RAM": {"kv": 0, "compute": 90 * MiB}}})
    for each in (learnt, stored_earlier):
        assert each.correct(estimate, "RAM", key) == Tier(0, kv=3000 * MiB, compute=90 * MiB)


def logged(log, buffer):
    sizes = re.findall(rf"CPU {buffer} buffer size = +([\d.]+) MiB", "\n".join(log))
    return [float(size) * MiB for size in sizes]


@pytest.mark.parametrize(
    ("name", "pinned"),
    [
        ("granite", {"context": 4096, "repack": False}),
        ("granite", {"context": 2048, "repack": False, "flash_attention": "off"}),
        ("tiny", {"context": 30_000, "slots": 3, "kv_k": "q8_0"}),
        ("gpt_oss", {"context": 8192, "slots": 2}),
        ("gpt_oss", {"context": 8192, "slots": 4, "kv_unified": True, "kv_k": "q4_0"}),
        ("dense", {"ubatch": 2048}),
    ],
)
def test_buffers(name, pinned, request, monkeypatch, tmp_path):
    monkeypatch.setenv("TIGHTFIT_HOME", str(tmp_path))  # without earlier measurements
    model, goal = load_model(request.getfixturevalue(name)), Goal(pinned)
    running = launch(survey(model, goal, Setup("embedded")), goal)
    running.engine.stop()
    log, ram = list(running.engine.log), running.plan.budget.ram
    assert ram.kv == pytest.approx(sum(logged(log, "KV")), abs=0.02 * MiB)
    assert ram.state == pytest.approx(sum(logged(log, "RS")), abs=0.02 * MiB)
    compute = max(logged(log, "compute"))
    assert 0.9 * compute <= ram.compute <= 1.6 * compute


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water marks")
@pytest.mark.parametrize(("ceiling", "paged"), [(900, True), (2000, False)])
@pytest.mark.slow
def test_the_ceiling_holds(granite, ceiling, paged):
    with serving(granite, "--context", "2k", "--ram", f"{ceiling}M") as server:
        server.complete(list(range(1000, 1600))).raise_for_status()
        assert bool(server.status()["pager"]) == paged
        peaks = [
            int(re.search(rb"VmHWM:\s+(\d+)", Path(f"/proc/{each.pid}/status").read_bytes())[1])
            for each in (server.process, server.engine)
        ]
    assert 0.7 * ceiling < sum(peaks) / 1024 < ceiling


@pytest.mark.parametrize("name", ["tiny", "tiny_mtp", "gpt_oss"])
def test_checkpoints_at_a_full_context(name, request):
    flags = ("--context", "4k", "--ctx-checkpoints", "1", "-cram", "0")
    model = request.getfixturevalue(name)
    planned = json.loads(tightfit("plan", model, *flags, "--json").stdout)["ram"]["checkpoints"]
    log = tightfit("run", model, "x" * 4000, "-n", "1", "--verbose", *flags).stderr
    sizes = re.findall(r"created context checkpoint .* size = ([\d.]+) MiB", log)
    assert 0.1 * planned < max(map(float, sizes)) * MiB < 1.02 * planned


def test_a_load_corrects_the_next_plan(dense, monkeypatch, tmp_path):
    monkeypatch.setenv("TIGHTFIT_HOME", str(tmp_path))

    def planned(*flags):
        return json.loads(tightfit("plan", dense, "--json", "--no-side-slot", *flags).stdout)

    before = planned()
    log = tightfit("run", dense, "Hi", "-n", "1", "--verbose").stderr.splitlines()
    after = planned()
    assert (before["measured"], after["measured"]) == (False, True)
    assert before["ram"]["compute"] != after["ram"]["compute"] == round(logged(log, "compute")[0])
    assert not planned("-ub", "64")["measured"]

    (stored,) = (tmp_path / "measurements").iterdir()
    assert json.loads(stored.read_bytes())["format"] == 1
    stored.write_bytes(b'{"loads": {"": 1}')
    assert planned()["ram"]["compute"] == before["ram"]["compute"]


def test_check_compares_with_the_engines_projection(hollow_35b):
    done = tightfit("plan", hollow_35b, "--check", "--json", "--ram", "4G", "--context", "64k")
    rows = {row["part"]: row for row in json.loads(done.stdout)["check"]}
    assert done.returncode == 0
    for part, tolerance in {"weights": 0.001, "caches": 0.002, "compute": 0.1}.items():
        assert rows[part]["planned"] == pytest.approx(rows[part]["engine"], rel=tolerance)

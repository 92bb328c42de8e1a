"""The budget against what the real engine allocates."""

import re
import sys
from pathlib import Path

import pytest

from support.command import serving
from tightfit.model.model import load_model
from tightfit.runtime.launch import launch
from tightfit.settings import Goal
from tightfit.units import MiB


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
def test_buffers(name, pinned, request):
    running = launch(load_model(request.getfixturevalue(name)), Goal(pinned))
    running.engine.stop()
    log, ram = running.engine.log, running.plan.budget.ram
    assert ram.kv == pytest.approx(sum(logged(log, "KV")), abs=0.02 * MiB)
    assert ram.state == pytest.approx(sum(logged(log, "RS")), abs=0.02 * MiB)
    compute = max(logged(log, "compute"))
    assert 0.9 * compute <= ram.compute <= 1.6 * compute


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water marks")
@pytest.mark.parametrize(("ceiling", "paged"), [(900, True), (2000, False)])
def test_the_ceiling_holds(granite, ceiling, paged):
    with serving(granite, "--context", "2k", "--ram", f"{ceiling}M") as server:
        server.complete(list(range(1000, 1600))).raise_for_status()
        assert bool(server.status()["pager"]) == paged
        peaks = [
            int(re.search(rb"VmHWM:\s+(\d+)", Path(f"/proc/{each.pid}/status").read_bytes())[1])
            for each in (server.process, server.engine)
        ]
    assert 0.7 * ceiling < sum(peaks) / 1024 < ceiling

"""An external llama-server, with a real second device."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from support.command import serving, tightfit
from support.kernels import needs_kernels
from tightfit.engine.driver import Launch
from tightfit.engine.process import Engine
from tightfit.goal import Goal
from tightfit.model.model import load_model
from tightfit.native.job import Job
from tightfit.native.library import chosen_level
from tightfit.runtime.survey import Setup, survey
from tightfit.units import MiB

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.mark.parametrize(
    ("name", "pinned"),
    [
        ("granite", {"cpu_moe_layers": 20}),
        ("granite", {"gpu_layers": 7, "slots": 2}),
        ("granite", {"tensor_overrides": ((r"ffn_(up|down)_exps", "CPU"),), "gpu_layers": 12}),
        ("merged", {}),
        ("merged", {"gpu_layers": 6, "cpu_moe_layers": 5, "slots": 3, "kv_k": "q8_0"}),
        ("tiny_mtp", {"gpu_layers": 4, "spec_type": "none"}),
        ("gpt_oss", {"gpu_layers": 3, "cpu_moe_layers": 3}),
        ("dense", {"cpu_ffn_layers": 1}),
    ],
)
def test_the_plan_is_what_the_engine_allocates(llama_server, name, pinned, request):
    goal = Goal({"context": 2048, "ubatch": 64, "repack": False} | pinned)
    model = load_model(request.getfixturevalue(name))
    found = survey(model, goal, Setup(llama_server))
    plan = found.plan(goal)
    with Engine() as engine:  # stopped before its first token, which takes this device seconds
        command = found.driver.command(Launch(model, plan, name, engine.port, engine.key))
        engine.take_job(job := Job(level=chosen_level() if plan.settings.kernels else None))
        command = replace(command, environment={**command.environment, **job.environment})
        engine.start(command, until=lambda: "graph splits" in "".join(engine.log))
    log, tiers = "\n".join(engine.log), plan.tiers

    def logged(device, buffer):
        sizes = re.findall(rf" {device} +{buffer} buffer size = +([\d.]+) MiB", log)
        return pytest.approx(sum(map(float, sizes)) * MiB, rel=0.01, abs=0.01 * MiB)

    assert 0 < tiers["Vulkan0"].weights == logged("Vulkan0", "model")
    for device, tier in {"Vulkan0": tiers["Vulkan0"], "CPU": tiers["RAM"]}.items():
        assert (tier.kv, tier.state) == (logged(device, "KV"), logged(device, "RS"))


@pytest.mark.slow
def test_a_small_vram_ceiling_gives_a_working_split(llama_server, granite):
    with serving(granite, "--engine", llama_server, "--vram", "500M", "--context", "1k") as server:
        plan = server.status()["plan"]
        answer = server.complete("The capital of France is", temperature=0, n_predict=2).json()
    (gpu,) = plan["gpus"]
    assert gpu.pop("capacity") == 500 * MiB >= sum(gpu.values())
    assert 0 < plan["settings"]["cpu_moe_layers"] < 24
    assert "Paris" in answer["content"]


def test_it_is_found_on_the_path_and_chosen_for_its_gpu(llama_server, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(llama_server).parent}{os.pathsep}{os.environ['PATH']}")
    embedded, found = json.loads(tightfit("engine", "--json").stdout)["engines"]
    assert (embedded["default"], found["default"], found["path"]) == (False, True, llama_server)
    assert (found["capabilities"]["mtp"], found["capabilities"]["lean_buffers"]) == (True, False)
    assert [device["device"] for device in found["devices"]] == ["Vulkan0"]


def test_check_uses_its_projection(llama_server, granite):
    flags = ("--engine", llama_server, "--n-cpu-moe", "12", "--context", "4k")
    rows = json.loads(tightfit("plan", granite, *flags, "--check", "--json").stdout)["check"]
    weights, caches, _ = (row for row in rows if row["device"] == "Vulkan0")
    for row in (weights, caches):
        assert row["planned"] == pytest.approx(row["engine"], abs=MiB)


def test_check_passes_on_the_cpu_too(llama_server, tiny):
    assert (
        tightfit("plan", tiny, "--engine", llama_server, "--vram", "0", "--check").returncode == 0
    )


def wrapped(folder, llama_server, code):
    """The real server behind a script that can misbehave first, as only a real card would."""
    path = folder / "llama-server"
    path.write_text(
        f"#!{sys.executable}\nimport os, sys\nflags = dict(zip(sys.argv, sys.argv[1:]))\n"
        f"if '--model' in flags:\n    print(file=open({str(folder / 'launches')!r}, 'a'))\n"
        f"    {code}\nos.execv({llama_server!r}, sys.argv)\n",
        encoding="utf-8",
    )
    path.chmod(0o755)
    return path


OUT_OF_VRAM = "sys.exit('vk::Device::allocateMemory: ErrorOutOfDeviceMemory')"


def test_it_plans_again_after_running_out_of_vram(llama_server, merged, tmp_path):
    flags = (merged, "--vram", "122M", "--context", "1k", "-ub", "32", "--engine")
    first = json.loads(tightfit("plan", *flags, llama_server, "--json").stdout)["settings"]
    too_few = first["cpu_moe_layers"] + 1
    code = f"int(flags['--n-cpu-moe']) <= {too_few} and {OUT_OF_VRAM}"
    with serving(*flags, wrapped(tmp_path, llama_server, code)) as server:
        assert server.status()["plan"]["settings"]["cpu_moe_layers"] > too_few
    assert "ran out of VRAM. Planning again with less (1 of 3)" in server.printed


@pytest.mark.parametrize(
    ("pins", "launches"), [((), 4), (("-ngl", "99", "--n-cpu-moe", "12", "-ub", "64"), 1)]
)
def test_retries_are_bounded_and_change_no_pin(llama_server, granite, tmp_path, pins, launches):
    engine = wrapped(tmp_path, llama_server, OUT_OF_VRAM)
    done = tightfit("run", granite, "Hi", "--context", "1k", "--engine", engine, *pins)
    assert done.returncode == 1
    assert "The GPU ran out of memory" in done.stderr
    assert len((tmp_path / "launches").read_bytes()) == launches


def test_an_engine_that_ignores_the_pager_is_started_again_without(llama_server, tiny, tmp_path):
    engine = wrapped(tmp_path, llama_server, "os.environ.pop('GGML_BACKEND_PATH', None)")
    with serving(tiny, "--engine", engine, "--vram", "0", "--expert-cache", "1M") as server:
        assert server.status()["pager"] is None
    assert "without the pager: the engine did not load its library" in server.printed


@needs_kernels
def test_an_engine_that_ignores_the_kernels_is_started_again_without(llama_server, tiny, tmp_path):
    engine = wrapped(tmp_path, llama_server, "os.environ.pop('GGML_BACKEND_PATH', None)")
    with serving(tiny, "--engine", engine, "--vram", "0") as server:
        status = server.status()
    assert (status["kernels"], status["plan"]["settings"]["kernels"]) == (None, False)
    assert len((tmp_path / "launches").read_bytes()) == 2
    assert "the engine did not load its library" in " ".join(server.printed.split())

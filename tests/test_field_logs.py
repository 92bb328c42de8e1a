"""The budget against buffer sizes that people's real GPUs logged (data/gpu-memory.jsonl)."""

import json
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type

from standin import SHAPES
from support import headers
from tightfit.machine.machine import Gpu
from tightfit.parsers import ALL_LAYERS
from tightfit.plan.budget import budget_for
from tightfit.plan.plan import Capabilities
from tightfit.plan.rig import Rig
from tightfit.settings import Settings
from tightfit.units import GiB, MiB

LINES = (Path(__file__).parent / "data/gpu-memory.jsonl").read_bytes().splitlines()
LOGS = {log["id"]: log for log in map(json.loads, LINES)}
RECENT = [name for name, log in LOGS.items() if log.get("build", 0) >= 9501]


def shape_in(log):
    if log["arch"] in ("gemma4", "gpt-oss"):
        return headers.gemma4_12b() if log["arch"] == "gemma4" else headers.gpt_oss_20b()
    size = next(size for size in ("35B", "27B", "9B") if size in log["model"])
    shape = headers.QWEN_9B if size == "9B" else SHAPES[f"qwen{size.lower()}"]
    experts = Type.Q4_K if "Q4_K_S" in log.get("quant", "") else None
    return headers.qwen(shape, log.get("file_has_mtp", False), experts)


def budget_in(log):
    flags = log["flags"]
    slots, unified = flags.get("np", 1), flags.get("kv_unified", False)
    cpu_moe = flags.get("n_cpu_moe", 0)
    if log["id"] == "q36moe-5090l-fit":  # --fit placed them: 3,317 MiB hold three layers' experts
        cpu_moe = 37
    settings = Settings(
        context=flags["c"] if unified else flags["c"] // slots,
        slots=slots,
        kv_unified=unified,
        gpu_layers=log.get("layers_offloaded", flags.get("ngl", ALL_LAYERS)),
        cpu_moe_layers=ALL_LAYERS if cpu_moe == "all" else cpu_moe,
        kv_k=flags.get("ctk", "f16"),
        kv_v=flags.get("ctv", "f16"),
        ubatch=flags.get("ub", 512),
        batch=flags.get("b", 2048),
        draft_tokens=flags.get("draft_n_max", 0),
    )
    gpu = Gpu("card", 24 * GiB, device=f"{log['backend']}0")
    engine = Capabilities(lean_buffers=log.get("build", 0) >= 9501)
    return budget_for(Rig(shape_in(log), (gpu,), 64 * GiB, (gpu.vram,), engine), settings)


@pytest.mark.parametrize("name", LOGS)
def test_kv_and_state_on_each_device(name):
    log, budget, pairs = LOGS[name], budget_in(LOGS[name]), []
    for device, tier in {"gpu": budget.gpus[0], "host": budget.ram}.items():
        if "kv_mib" in log:
            both = sum(log.get(key, {}).get(device, 0) for key in ("kv_mib", "kv_swa_mib"))
            pairs.append((tier.kv, both))
        if "rs_mib" in log:
            pairs.append((tier.state, log["rs_mib"].get(device, 0)))
        key = "context" if device == "gpu" else "host_context"
        if key in log.get("breakdown", {}):
            pairs.append((tier.kv + tier.state, log["breakdown"][key]))
    assert pairs
    for planned, logged in pairs:
        assert planned / MiB == pytest.approx(logged, abs=1)


@pytest.mark.parametrize("name", RECENT)
def test_regression_of_the_compute_buffer(name):
    """`Graph.on_device` was fitted to these logs, so they show a change but prove no formula."""
    log = LOGS[name]
    logged = log["compute_mib"]["gpu"] if "compute_mib" in log else log["breakdown"]["compute"]
    planned = budget_in(log).gpus[0].compute / MiB
    assert planned == pytest.approx(logged, rel=0.15)
    assert planned >= logged - 64


def test_the_draft_context():
    log = LOGS["q38-27b-3090-vk-mtp"]
    logged = log["draft"]["kv"] + log["draft"]["compute"]
    assert logged <= budget_in(log).gpus[0].draft / MiB <= 1.2 * logged


def test_mla_caches_one_latent_row_and_no_values():
    rig = Rig(headers.glm_flash(), (), 64 * GiB, ())
    assert budget_for(rig, Settings(context=8192)).ram.kv == 8192 * 47 * 576 * 2

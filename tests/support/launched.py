"""Start a real engine on a plan, without the gateway, and read what it allocated."""

import re
from collections import Counter
from contextlib import contextmanager

import pytest

from tightfit.goal import Goal
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate
from tightfit.runtime.launch import launch
from tightfit.runtime.survey import Setup, survey
from tightfit.units import MiB

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|LoRA) buffer size = +([\d.]+) MiB")


@contextmanager
def launched(path, engine, vram=None, **pinned):
    goal = Goal({"context": 2048, "ubatch": 128, "threads": 1} | pinned, vram=vram)
    model = with_companions(locate(str(path)), goal.pinned)
    running = launch(survey(model, goal, Setup(engine)), goal)
    try:
        yield running
    finally:
        running.engine.stop()


def greedy(running, prompt=range(300, 340), **fields):
    request = {"prompt": [*prompt], "n_predict": 32, "temperature": 0, "ignore_eos": True}
    with running.engine.client() as client:
        request |= {"return_tokens": True, **fields}
        return client.post("/completion", json=request, timeout=300).raise_for_status().json()


def logged(running, draft=False):
    """The model's buffers, or its draft's, by the plan's name for the device and by kind."""
    parts = "\n".join(running.engine.log).split("loading draft model", 1)
    sizes = Counter()
    for buffer, kind, size in _BUFFER.findall(parts[draft]):
        sizes[buffer if buffer in running.plan.tiers else "RAM", kind] += float(size) * MiB
    return sizes


def about(size):
    """The log has two decimals."""
    return pytest.approx(size, rel=0.01, abs=0.02 * MiB)

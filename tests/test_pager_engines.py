"""The pager inside llama-server: build 9222, and any in TIGHTFIT_TEST_MORE_SERVERS."""

import os
import sys

import pytest

from support import models
from support.command import serving
from support.kernels import check_arithmetic, either_arithmetic
from tightfit.model.model import load_model

pytestmark = [pytest.mark.usefixtures("fresh_home"), either_arithmetic]

PROMPT = list(range(300, 340))  # enough for the engine to send it to a GPU


def answer(server, tokens=6):
    body = server.complete(PROMPT, n_predict=tokens, n_probs=3).raise_for_status().json()
    assert len(body["tokens"]) == tokens
    return body["tokens"], body["completion_probabilities"]


def compare(model, arithmetic, *flags, pool="1M"):
    """The pager's counters, once it has given the resident model's tokens and probabilities."""
    flags = (model, "--context", "1k", "--no-repack", arithmetic, *flags)
    with serving(*flags, "--no-pager") as stock:
        expected = answer(stock)
        check_arithmetic(stock, arithmetic)
    with serving(*flags, "--expert-cache", pool) as paged:
        assert answer(paged) == expected
        counters = paged.status()["pager"]
        check_arithmetic(paged, arithmetic)
    assert counters["evictions"] > 50
    return counters


def test_on_the_cpu(llama_server, merged, arithmetic):
    assert compare(merged, arithmetic, "--engine", llama_server, "--vram", "0")["dense_bytes"] > 0


@pytest.mark.parametrize(
    ("name", "pool"), [("granite", "80M"), ("split", "1M"), ("gpt_oss", "200K")]
)
def test_on_more_engines(further_server, name, pool, arithmetic, request):
    model = request.getfixturevalue(name)
    assert compare(model, arithmetic, "--engine", further_server, pool=pool)["dense_bytes"] > 0


def test_beside_a_gpu(llama_server, tmp_path, arithmetic):
    model = models.hybrid(tmp_path / "model.gguf", layers=4)
    flags = ("--engine", llama_server, "--n-cpu-moe", "4", "--no-op-offload")
    assert compare(model, arithmetic, *flags)["bytes_uploaded"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_a_gpu_gets_a_prompts_experts_from_the_pager_alone(llama_server, tmp_path, arithmetic):
    first = models.hybrid(tmp_path / "model.gguf", split=True, layers=4)
    experts_only = [load_model(first).shards[index].path for index in (0, 2)]
    flags = (first, "--engine", llama_server, "--context", "1k", "--n-cpu-moe", "4", "--no-repack")
    # One batch for each engine: Mesa 22 sometimes crashes on a later one, without the pager too.
    # A checkpoint would split the prompt in two.
    flags += ("--ctx-checkpoints", "0", arithmetic)
    with serving(*flags) as stock:
        expected = answer(stock, tokens=1)
    with serving(*flags, "--expert-cache", "1M") as paged:
        assert answer(paged, tokens=1) == expected
        assert paged.status()["pager"]["bytes_uploaded"] > experts_only[0].stat().st_size / 2
        mapped = {part.path: part.rss for part in paged.engine.memory_maps()}
        assert [mapped[str(path)] for path in experts_only] == [0, 0]
    with serving(*flags, "--expert-cache", "1M") as paged:
        os.truncate(experts_only[0], 4096)
        refused = paged.complete(PROMPT)
        assert "is shorter than when it was loaded" in refused.json()["error"]["message"]

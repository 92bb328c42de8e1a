"""The pager inside llama-server: build 9222, one for Windows, and TIGHTFIT_TEST_MORE_SERVERS."""

import pytest

from support import models
from support.command import serving
from support.kernels import check_arithmetic, either_arithmetic

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_home"), either_arithmetic]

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


@pytest.mark.parametrize(("name", "pool", "files"), [("granite", "80M", 1), ("split", "1M", 3)])
def test_on_the_engine_for_windows(windows_server, name, pool, files, arithmetic, request):
    """Granite's embeddings are also its output. Nothing may have brought a mapping back."""
    model = request.getfixturevalue(name)
    counters = compare(model, arithmetic, "--engine", windows_server, pool=pool)
    assert (counters["files_unmapped"], counters["mapped_for"]) == (files, None)


def test_beside_a_gpu(llama_server, tmp_path, arithmetic):
    model = models.hybrid(tmp_path / "model.gguf", layers=4)
    flags = ("--engine", llama_server, "--n-cpu-moe", "4", "--no-op-offload")
    assert compare(model, arithmetic, *flags)["bytes_uploaded"] == 0

"""Prompts that a GPU computes with experts from the pager, on the software Vulkan device."""

import os
import random
import sys

import pytest

from support import models
from support.command import serving
from support.kernels import check_arithmetic, either_arithmetic
from tightfit.model.model import load_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_home")]

BATCH = 32  # the smallest that the engine sends to a GPU
PAGED = ("--expert-cache", "1M")


def prompt(length, seed=0):
    return random.Random(seed).choices(range(300, models.TINY.vocab), k=length)


def answer(server, tokens, length=6):
    body = server.complete(tokens, n_predict=length, n_probs=3).raise_for_status().json()
    assert (body["timings"]["prompt_n"], len(body["tokens"])) == (len(tokens), length)
    return body["tokens"], body["completion_probabilities"]


def uploading(model, engine, batch):
    """Returns flags under which each batch of a prompt sends the experts to the GPU."""
    placement = ("-ngl", "99", "--n-cpu-moe", "4", "--no-repack")
    return model, "--engine", engine, *placement, "-ub", batch, "--context", "3k"


def answers(flags, prompts):
    with serving(*flags, "--no-pager") as resident:
        return [answer(resident, each) for each in prompts]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return models.narrow_moe(tmp_path_factory.mktemp("narrow") / "model.gguf")


@either_arithmetic
def test_many_batches_and_the_decoding_after_them_match_the_resident_model(
    uploading_server, narrow, arithmetic
):
    flags = (*uploading(narrow, uploading_server, BATCH), arithmetic)
    # Each later prompt meets a pool that decoding has filled.
    prompts = [prompt(10 * BATCH, seed) for seed in range(5)]
    expected = answers(flags, prompts)
    with serving(*flags, *PAGED) as paged:
        assert [answer(paged, each) for each in prompts] == expected
        assert paged.status()["pager"]["bytes_uploaded"] > 10 * narrow.stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
@either_arithmetic
def test_a_gpu_gets_a_prompts_experts_from_the_pager_alone(uploading_server, tmp_path, arithmetic):
    first = models.hybrid(tmp_path / "model.gguf", split=True, layers=4)
    experts_only = [load_model(first).shards[index].path for index in (0, 2)]
    # The engine computes a hybrid model's last four tokens apart, after a checkpoint.
    flags, tokens = (*uploading(first, uploading_server, BATCH), arithmetic), prompt(3 * BATCH + 4)
    expected = answers(flags, [tokens])
    with serving(*flags, *PAGED) as paged:
        assert [answer(paged, tokens)] == expected
        check_arithmetic(paged, arithmetic)
        uploaded = paged.status()["pager"]["bytes_uploaded"]
        assert uploaded > 1.5 * sum(path.stat().st_size for path in experts_only)
        mapped = {part.path: part.rss for part in paged.engine.memory_maps()}
        assert [mapped[str(path)] for path in experts_only] == [0, 0]
        os.truncate(experts_only[0], 4096)
        refused = paged.complete(tokens)
        assert "is shorter than when it was loaded" in refused.json()["error"]["message"]


def test_a_batch_of_2048_reads_at_most_a_third_as_much_for_each_token_as_one_of_512(
    uploading_server, narrow
):
    def likeliest(server):
        (place,) = answer(server, tokens, 1)[1]
        return place["top_logprobs"][0]["id"], place["top_logprobs"][0]["logprob"]

    tokens, read = prompt(2048), {}
    with serving(narrow, "--context", "3k", "--vram", "0") as on_the_cpu:
        expected = likeliest(on_the_cpu)
    for batch in (512, 2048):
        with serving(*uploading(narrow, uploading_server, batch), *PAGED) as paged:
            before = paged.status()["pager"]["bytes_read"]
            assert likeliest(paged) == pytest.approx(expected, abs=0.1)
            counters = paged.status()["pager"]
        read[batch] = (counters["bytes_read"] - before) / len(tokens)
        assert counters["bytes_uploaded"] > narrow.stat().st_size / 2  # the GPU did the work
    print(f"Bytes read for each token, by batch: {read}")
    assert 0 < read[2048] <= read[512] / 3

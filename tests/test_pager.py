"""The pager inside the real engine."""

import json
import os
import random
import subprocess
import sys

import pytest

from support import models
from support.command import serving, tightfit
from support.kernels import check_arithmetic, either_arithmetic
from tightfit.cache_file import CacheFile
from tightfit.machine.machine import Disk
from tightfit.model.model import holds_experts, load_model
from tightfit.native.job import Job
from tightfit.native.weights import Division, Extent, PagedLayer
from tightfit.plan.expert_cache import readers_for
from tightfit.units import MiB

pytestmark = pytest.mark.usefixtures("fresh_home")

POOLS = {"granite": "80M", "gpt_oss": "200K"}  # about a tenth of the experts, or less


def prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(300, 1000) for _ in range(length)]


def outcome(response):
    """The tokens and their exact probabilities, which show a difference before a token does."""
    answers = response.raise_for_status().json()
    answers = answers if isinstance(answers, list) else [answers]
    assert all(len(answer["tokens"]) == 24 for answer in answers)
    return [(answer["tokens"], answer["completion_probabilities"]) for answer in answers]


@either_arithmetic
@pytest.mark.parametrize("name", ["granite", "tiny", "merged", "split", "gpt_oss"])
@pytest.mark.slow
def test_it_never_changes_a_token(name, arithmetic, request):
    path = request.getfixturevalue(name)
    requests = [prompt(150), prompt(1), [prompt(40, seed=1), prompt(70, seed=2)]]
    flags = (path, "--context", "1k", "-np", "2", "-ub", "64", "--no-repack", "-cram", "0")
    flags += (arithmetic,)
    with serving(*flags, "--no-pager") as stock:
        expected = [outcome(stock.complete(each, n_probs=3)) for each in requests]
        assert stock.status()["pager"] is None
        check_arithmetic(stock, arithmetic)
    assert len({tuple(tokens) for answers in expected for tokens, _ in answers}) == 4

    with serving(*flags, "--expert-cache", POOLS.get(name, "1M")) as paged:
        assert [outcome(paged.complete(each, n_probs=3)) for each in requests] == expected
        counters = paged.status()["pager"]
        check_arithmetic(paged, arithmetic)
    experts = sum(t.size for t in load_model(path).tensors.values() if holds_experts(t))
    assert counters["bytes_read"] > 2 * experts
    assert counters["evictions"] > 0.9 * counters["misses"]
    assert counters["hits"] > 0


def test_it_serves_every_expert_of_prefill_and_decode(tiny):
    matrices_per_token = 4 * 2 * 3  # layers, experts used, and gate, up and down
    with serving(tiny, "--expert-cache", "1M") as server:

        def served(tokens, generate):
            before = server.status()["pager"]
            server.complete(prompt(tokens), n_predict=generate).raise_for_status()
            after = server.status()["pager"]
            return sum(after[key] - before[key] for key in ("hits", "misses"))

        assert served(1, generate=10) == 10 * matrices_per_token
        assert served(300, generate=1) > 4 * matrices_per_token


@either_arithmetic
@pytest.mark.parametrize("drafts", [("draft-mtp", "--spec-draft-n-max", "3"), ("ngram-simple",)])
@pytest.mark.slow
def test_draft_batches(tiny_mtp, drafts, arithmetic):
    flags = (tiny_mtp, "--context", "1k", "--no-repack", arithmetic, "--spec-type", *drafts)
    answers = []
    for pager in (["--no-pager"], ["--expert-cache", "1M"]):
        with serving(*flags, *pager) as server:
            # Only two words are allowed, so the text repeats and n-grams have something to draft.
            bias = [[400, 100], [401, 100]]
            answers.append(server.complete([400, 401] * 30, n_predict=200, logit_bias=bias).json())
    stock, paged = answers
    assert paged["tokens"] == stock["tokens"]
    assert paged["timings"]["draft_n"] == stock["timings"]["draft_n"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_the_dense_weights_are_resident_and_the_file_is_not_pulled_in(granite):
    with serving(granite, "--context", "1k", "--expert-cache", "100M") as server:
        server.complete(prompt(100), n_predict=4).raise_for_status()
        mapped = sum(part.rss for part in server.engine.memory_maps() if part.path == str(granite))
        dense_bytes = server.status()["pager"]["dense_bytes"]
    tensors = load_model(granite).tensors.values()  # its embeddings are its output matrix too
    assert dense_bytes == sum(tensor.size for tensor in tensors if not holds_experts(tensor))
    assert mapped == 0


def test_it_counts_each_experts_use(tiny):
    with serving(tiny, "--expert-cache", "1M") as server:
        before = server.status()["pager"]["layers"]
        server.complete(prompt(100), n_predict=10).raise_for_status()
        counters = server.status()["pager"]
    routed = [
        sum(b["uses"]) - sum(a["uses"]) for a, b in zip(before, counters["layers"], strict=True)
    ]
    # Each token chooses two. The last layer computes only those whose logits are wanted.
    assert routed == [2 * 109] * 3 + [2 * 10]
    assert [layer["layer"] for layer in counters["layers"]] == [0, 1, 2, 3]
    assert (
        0
        < counters["seconds_waited"] + counters["seconds_in_experts"]
        < counters["seconds_in_graphs"]
    )


def test_a_prompt_streams_and_leaves_the_hot_set(granite):
    def answer():
        before = server.status()["pager"]
        server.complete("Once upon a time", n_predict=12).raise_for_status()
        return server.status()["pager"]["misses"] - before["misses"]

    with serving(granite, "--context", "1k", "--expert-cache", "900M", "-ub", "64") as server:
        cold = answer()
        assert server.status()["pager"]["bytes_streamed"] == 0
        warm = [answer() for _ in range(3)][-1]
        server.complete(prompt(128), n_predict=1).raise_for_status()
        assert server.status()["pager"]["bytes_streamed"] > 10 * MiB
        assert answer() - warm < (cold - warm) / 3


def test_a_hot_set_that_an_earlier_release_saved_is_left_alone(tiny):
    earlier = CacheFile("hot-sets", load_model(tiny).identity, 1)
    earlier.write({"uses": {"0": [5, 3, 0, 1]}})
    saved = earlier.read()
    with serving(tiny, "--expert-cache", "1M") as server:
        server.complete(prompt(3), n_predict=2).raise_for_status()
        counters = server.status()["pager"]
    assert counters["bytes_read"] > 0 and counters["bytes_preloaded"] == 0
    assert saved and earlier.read() == saved


@pytest.mark.parametrize(
    ("disk", "readers"),
    [
        (Disk("ext4", 150e6), 2),
        (Disk("ntfs", 520e6), 4),
        (Disk("ext4", 3e9), 8),
        (Disk(), 8),
        (Disk("9p", 150e6), 8),
    ],
)
def test_the_readers_suit_the_disk(disk, readers):
    assert readers_for(disk) == readers


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be truncated there")
def test_a_failed_read_fails_the_request_and_no_other(tmp_path):
    first = models.hybrid(tmp_path / "model.gguf", split=True)
    experts_only = load_model(first).shards[2].path
    whole = experts_only.read_bytes()
    with serving(first, "--expert-cache", "1M") as server:
        expected = outcome(server.complete(prompt(50), n_probs=3))
        os.truncate(experts_only, len(whole) // 2)

        refused = server.complete(prompt(50))
        streamed = server.complete(prompt(50), stream=True)
        assert refused.status_code == 500
        for text in (refused.json()["error"]["message"], streamed.text):
            assert f"{experts_only.name} is shorter than when it was loaded" in text

        experts_only.write_bytes(whole)
        assert outcome(server.complete(prompt(50), n_probs=3)) == expected
        assert server.status()["pager"]["failures"] == 2


ATTACH = """
import ctypes, json, sys, xllamacpp
from tightfit.native.library import attach, symbols_of
real, swaps = symbols_of(xllamacpp.xllamacpp.__file__), json.loads(sys.argv[1])
cpu = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(real("ggml_backend_dev_by_name"))(b"CPU")
before = ctypes.string_at(cpu, 128)
attach(lambda name: real(swaps.get(name, name)))
print("untouched" if ctypes.string_at(cpu, 128) == before else "patched")
"""


@pytest.mark.parametrize(
    ("swaps", "expected"),
    [
        ({}, "patched"),
        ({"ggml_op_name": "gone"}, "the engine does not export ggml_op_name; untouched"),
        (
            {"ggml_tensor_overhead": "ggml_graph_overhead"},
            "tensor size is not as expected; untouched",
        ),
        ({"ggml_op_name": "ggml_op_symbol"}, "operations is not as expected; untouched"),
        ({"ggml_graph_nodes": "ggml_graph_size"}, "graph layout is not as expected; untouched"),
        (
            {"ggml_backend_dev_init": "ggml_time_us"},
            "device interface is not as expected; untouched",
        ),
    ],
)
def test_an_engine_that_it_cannot_prove_is_left_untouched(tiny, swaps, expected):
    """Swapping one of the real engine's functions for another makes it look like another build."""
    layer = PagedLayer(0, 2, [Extent("blk.0.ffn_up_exps.weight", tiny, 0, 8192)])
    job = Job(Division([layer]), MiB, readers=1)
    command = [sys.executable, "-c", ATTACH, json.dumps(swaps)]
    printed = subprocess.check_output(
        command, env=os.environ | job.environment, stderr=subprocess.STDOUT, text=True
    )
    job.remove_file()
    assert "; ".join(printed.splitlines()).endswith(expected)
    assert job.attached == (expected == "patched")


@pytest.mark.parametrize(
    ("library", "reason"),
    [(None, "was not compiled when tightfit was installed"), (b"junk", "library does not load")],
)
def test_without_the_library_it_says_so_and_runs_on_mmap(tiny, tmp_path, library, reason):
    path = tmp_path / "pager.so"
    if library:
        path.write_bytes(library)
    (tmp_path / "sitecustomize.py").write_text(  # reaches the engine's process too
        f"import pathlib, tightfit.native.library as a; a.LIBRARY = pathlib.Path({str(path)!r})",
        encoding="utf-8",
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = tightfit("run", tiny, "Hi", "-n", "4", "--expert-cache", "1M", env=environment)
    assert done.returncode == 0
    assert "Running on plain mmap" in done.stderr
    assert reason in done.stderr
    assert "4 generated" in done.stderr

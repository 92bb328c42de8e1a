"""Our operators inside the real engines."""

import os
import random

import numpy as np
import pytest

from support.command import eventually, serving, tightfit
from support.kernels import divergences, needs_kernels, operators_used
from support.models import TINY
from support.talk import FROM_DISK, Talk, once_saved, warnings, words
from tightfit.native.counters import OPERATORS
from tightfit.native.library import LEVEL_VARIABLE, cpu_levels

pytestmark = [pytest.mark.usefixtures("fresh_home"), needs_kernels]

TEXT = random.Random(0).choices(range(300, 1000), k=70)
PROMPTS = [TEXT, TEXT[1:4], TEXT[4:24]]
# Shares of the divergence between two prompts, about four times those that were measured.
CLOSE, WITH_MORE_ROUNDING = 0.002, 0.015
NO_DELTA_NET = ("attention", "experts", "matrices")
SMALL = ("--context", "1k", "--no-repack", "-cram", "0")


def in_order(candidates):
    """The log probabilities of the whole vocabulary, by token."""
    assert len(candidates) == TINY.vocab
    return [each["logprob"] for each in sorted(candidates, key=lambda each: each["id"])]


def predictions(server):
    """By prompt and step. The answer is forced, so that no sampled token can part two servers."""
    fields = {"n_predict": 4, "n_probs": TINY.vocab, "logit_bias": [[400, 100]]}
    answers = server.complete(PROMPTS, **fields).raise_for_status().json()  # at once, given slots
    steps = [answer["completion_probabilities"] for answer in answers]
    return np.array([[in_order(step["top_logprobs"]) for step in each] for each in steps])


def engines_own(*flags):
    with serving(*flags, "--no-kernels") as server:
        return predictions(server)


def assert_close(found, expected, share=CLOSE):
    """Rounding can tip a router now and then, whereas a wrong operator would spoil every step."""
    errors = divergences(expected, found)
    unrelated = divergences(expected[1:, 0], expected[:-1, 0]).mean()
    assert 0 < np.quantile(errors, 0.25) < share * unrelated
    assert errors.max() < 0.5 * unrelated


def compare(expected, *flags, operators=OPERATORS, share=CLOSE):
    with serving(*flags) as server:
        assert_close(predictions(server), expected, share)
        assert operators_used(server) == set(operators)
        return server.status()


@pytest.fixture(scope="module")
def expected(tiny):
    return engines_own(tiny, *SMALL)


def test_they_run_at_every_level_of_this_cpu(tiny, expected, monkeypatch):
    for level in cpu_levels():
        monkeypatch.setenv(LEVEL_VARIABLE, level)
        kernels = compare(expected, tiny, *SMALL)["kernels"]
        assert kernels["level"] == level
        assert not any(kernels["nodes_left_to_engine"].values())


@pytest.mark.parametrize(
    ("name", "flags", "operators"),
    [
        ("gpt_oss", ("-ctk", "q8_0", "-ctv", "q4_0"), NO_DELTA_NET),
        ("tiny", ("-np", "3"), OPERATORS),
        ("merged", ("-ctk", "q8_0", "-ctv", "q8_0", "-np", "2", "-kvu", "-t", "3"), OPERATORS),
    ],
)
@pytest.mark.slow
def test_other_models_and_caches(name, flags, operators, request):
    flags = (request.getfixturevalue(name), *SMALL, *flags)
    compare(engines_own(*flags), *flags, operators=operators, share=WITH_MORE_ROUNDING)


def test_beside_a_gpu(llama_server, merged):
    flags = (merged, *SMALL, "--engine", llama_server, "--no-op-offload")
    flags += ("-ngl", "2", "--n-cpu-moe", "8")  # the last layer, but for its experts
    # Build 9222 holds the recurrent state in another shape, so that node stays its own.
    status = compare(engines_own(*flags), *flags, operators=NO_DELTA_NET, share=WITH_MORE_ROUNDING)
    assert status["plan"]["gpus"][0]["weights"] > 0
    assert status["kernels"]["nodes_left_to_engine"]["delta_net"] > 0


@pytest.mark.parametrize("slots", [(), ("-np", "3"), ("-np", "3", "-kvu")], ids=" ".join)
def test_on_more_engines(further_server, tiny, slots):
    flags = (tiny, *SMALL, "--engine", further_server, *slots)
    compare(engines_own(*flags), *flags)


def test_on_the_engine_for_windows(windows_server, tiny):
    flags = (tiny, *SMALL, "--engine", windows_server)
    compare(engines_own(*flags), *flags)


def test_attaching_leaves_no_threads_behind(tiny):
    """Idle OpenMP workers would make the busy ones sleep at every barrier."""
    flags = (tiny, *SMALL, "--no-pager", "-t", "1")
    with serving(*flags) as attached, serving(*flags, "--no-kernels") as alone:
        assert attached.status()["kernels"]["level"]
        eventually(lambda: attached.engine.num_threads() == alone.engine.num_threads(), 5)


def test_nodes_left_to_the_engine_are_counted(tiny):
    def counts():
        kernels = server.status()["kernels"]
        kinds = kernels["nodes"], kernels["nodes_left_to_engine"]
        return np.array([[kind[name] for name in ("attention", "delta_net")] for kind in kinds])

    with serving(tiny, *SMALL, "-ctk", "q5_1", "-ctv", "q5_1") as server:  # which has no kernel
        before = counts()
        server.complete(TEXT[:1], n_predict=10).raise_for_status()
        # One of its four layers attends. A delta net also takes the two copies of its state.
        assert (counts() - before).tolist() == [[0, 90], [10, 0]]


def test_a_rejected_draft_leaves_no_trace_in_a_state_that_is_updated_in_place(tiny_mtp):
    def answer(*drafts):
        with serving(tiny_mtp, *SMALL, "--spec-type", *drafts) as server:
            return server.complete(TEXT, n_predict=60, temperature=0).raise_for_status().json()

    # Up to three tokens at once have the arithmetic of one.
    plain, drafted = answer("none"), answer("draft-mtp", "--spec-draft-n-max", "2")
    assert drafted["timings"]["draft_n"] > drafted["timings"]["draft_n_accepted"]
    assert len(set(plain["tokens"])) > 10
    assert drafted["tokens"] == plain["tokens"]


# An engine that computes Q4_1 otherwise than its table of dot products says.
ANOTHER_ENGINE = """
import ctypes
from tightfit.native import library

NAME, symbols_of = "ggml_get_type_traits_cpu", library.symbols_of
Traits = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)

def with_wrong_traits(path):
    global wrong
    real = symbols_of(path)
    wrong = Traits(lambda kind: Traits(real(NAME))(2 if kind == 3 else kind))
    return lambda name: ctypes.cast(wrong, ctypes.c_void_p).value if name == NAME else real(name)

library.symbols_of = with_wrong_traits
"""


def test_an_operator_that_fails_its_check_is_turned_off_with_a_notice(tiny, expected, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ANOTHER_ENGINE, encoding="utf-8")
    with serving(tiny, *SMALL, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        assert_close(predictions(server), expected)
        kernels = server.status()["kernels"]
    assert "are turned off: experts, matrices." in " ".join(server.printed.split())
    assert kernels["turned_off"] == ["experts", "matrices"]
    for name in OPERATORS:
        is_off = name in kernels["turned_off"]
        assert (kernels["nodes"][name] == 0) == is_off
        assert (kernels["nodes_left_to_engine"][name] > 0) == is_off


def test_a_wrong_level_is_refused_unless_the_kernels_are_off(tiny, monkeypatch):
    monkeypatch.setenv(LEVEL_VARIABLE, "sse2")
    command = ("run", tiny, "Hi", "-n", "2", *SMALL)
    refused = tightfit(*command)
    assert refused.returncode == 2
    message = " ".join(refused.stderr.split())
    assert "TIGHTFIT_KERNELS is 'sse2', and this CPU has kernels for avx2" in message
    assert tightfit(*command, "--no-kernels").returncode == 0


def next_turn(server, talk):
    messages = [*talk.messages, {"role": "user", "content": "?"}]
    request = {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": TINY.vocab}
    answer = server.http.post("/v1/chat/completions", json=request).raise_for_status().json()
    candidates = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return np.array(in_order(candidates)), answer["timings"]["cache_n"]


@pytest.mark.parametrize(
    ("saving", "restoring"), [("--kernels", "--no-kernels"), ("--no-kernels", "--kernels")]
)
def test_a_saved_state_restores_under_the_other_arithmetic(tiny, saving, restoring):
    talk, other = Talk(), Talk()
    with serving(tiny, *FROM_DISK, saving) as server:
        other.say(server, words(2, 300))
        unrelated, _ = next_turn(server, other)
        talk.say(server, words(1, 300))
        once_saved(server, talk)
        expected, _ = next_turn(server, talk)
    with serving(tiny, *FROM_DISK, restoring) as server:
        found, reused = next_turn(server, talk)
        assert server.status()["requests"][0]["restored"]
        assert warnings(server) == ""
    assert reused >= talk.length
    assert divergences(expected, found) < 0.25 * divergences(expected, unrelated)

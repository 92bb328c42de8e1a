"""On real models and text, our operators differ from the engine about as it does from itself."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from support import llama
from support.kernels import divergences, log_probabilities, needs_kernels
from tightfit.native.job import Job
from tightfit.native.library import chosen_level

pytestmark = [pytest.mark.slow, needs_kernels, pytest.mark.timeout(1200)]

PROMPT, DECODED, BATCH = 2048, 256, 256
TEXT = topics["types"]  # a chapter of Python's reference


def mean_divergences(path):
    """From the engine's plain kernels with flash attention, which is what --no-kernels is to us."""
    model, length = llama.Model(path), PROMPT + DECODED
    tokens = model.tokenize(" ".join(TEXT.split()))
    assert len(tokens) >= length
    plain = llama.Context(model, length)
    arms = {"no flash attention": llama.Context(model, length, flash_attention=False)}
    # On most CPUs the engine repacks no Q8_0, and that arm would take a quarter of the time for 0.
    repacked = llama.Model(path, repack=True)
    if not np.array_equal(*(llama.Context(each).logits(tokens[:8]) for each in (model, repacked))):
        arms["repacked"] = llama.Context(repacked, length)
    llama.attach()
    arms["kernels"] = llama.Context(model, length)

    def means(start, end, step):
        found = {name: [] for name in arms}
        for first in range(start, end, step):
            batch = tokens[first : first + step]
            reference = log_probabilities(plain.logits(batch))
            for name, context in arms.items():
                found[name].extend(divergences(reference, log_probabilities(context.logits(batch))))
        return {name: np.mean(each) for name, each in found.items()}

    return {"prompt": means(0, PROMPT, BATCH), "decoding": means(PROMPT, length, 1)}


@pytest.mark.parametrize("name", ["smollm", "granite"])
def test_the_divergence_is_at_most_twice_the_engines_own(name, request):
    job = Job(level=chosen_level())
    paths = llama.in_own_process(mean_divergences, request.getfixturevalue(name), job=job)
    print(paths)  # for `pytest -s`
    assert job.kernels.turned_off == []
    assert not any(job.kernels.nodes_left_to_engine.values())
    # One arm alone was ours: it has a node for each layer of each batch.
    layers = {"smollm": 30, "granite": 24}[name]
    assert job.kernels.nodes["attention"] == layers * (PROMPT // BATCH + DECODED)
    for means in paths.values():
        ours = means.pop("kernels")
        assert 0 < ours <= 2 * max(means.values())

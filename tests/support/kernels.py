"""What the tests of our operators inside an engine share."""

import numpy as np
import pytest

from tightfit.native.library import kernels_obstacle

needs_kernels = pytest.mark.skipif(
    kernels_obstacle() == "they need an x86-64 CPU with AVX2", reason="needs AVX2"
)
either_arithmetic = pytest.mark.parametrize(
    "arithmetic", [pytest.param("--kernels", marks=needs_kernels), "--no-kernels"]
)


def operators_used(server):
    """The names of those that have computed something. None may have failed its check."""
    kernels = server.status()["kernels"]
    assert kernels["turned_off"] == []
    return {name for name, count in kernels["nodes"].items() if count}


def check_arithmetic(server, flag):
    """For a server that has computed experts on its CPU."""
    if flag == "--kernels":
        assert "experts" in operators_used(server)
    else:
        assert server.status()["kernels"] is None


def log_probabilities(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergences(reference, other):
    """Kullback and Leibler's, in nats, for each row of log probabilities."""
    return (np.exp(reference) * (reference - other)).sum(axis=-1)

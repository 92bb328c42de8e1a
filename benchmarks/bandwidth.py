"""How fast this machine's cores read memory, and how much of it one token has to read."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.plan.caches import kv_bytes
from tightfit.settings import Settings
from tightfit.units import GiB


def memory_bandwidth() -> float:
    """The best of ten passes, in which every core finds the largest number in its part of 2 GiB."""
    cores = psutil.cpu_count(logical=False)
    numbers = np.ones(2 * GiB // 4, np.uint32)
    passes = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.max, np.array_split(numbers, cores)))
            passes.append(time.perf_counter() - start)
    return numbers.nbytes / min(passes)


def bytes_per_token(model: Path, depth: int) -> float:
    """The weights that it uses, the recurrent state, and a q8_0 cache of that depth, each once."""
    shape = shape_of(load_model(model))
    used = shape.experts_used / (shape.experts or 1)
    cache = Settings(context=depth, kv_k="q8_0", kv_v="q8_0")
    layers = sum(
        layer.dense_bytes + used * layer.expert_bytes + layer.state_bytes + kv_bytes(layer, cache)
        for layer in shape.layers
    )
    return layers + shape.tied_bytes + sum(tensor.size for tensor in shape.output)

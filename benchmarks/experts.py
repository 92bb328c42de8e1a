"""The experts alone, a layer at a time as beside a GPU: our operator against the engine's kernels.

    uv run python benchmarks/experts.py big.gguf

Prints tokens per second as JSON, scaled to all of the model's layers.
"""

import ctypes
import json
import os
import time
from ctypes import c_bool, c_int64, c_size_t, c_void_p

import numpy as np
import psutil
import xllamacpp

from harness import model_parser
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of
from tightfit.native.job import Job
from tightfit.native.library import attach, chosen_level, symbols_of
from tightfit.units import GiB

EVERY = 7  # layers; those are far more than a CPU's cache holds, with both types of down matrix
ROUNDS = 40
F32, I32 = 0, 26


class Parameters(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_data", c_bool))


def ggml(name: str, *arguments: object) -> c_void_p:
    function = getattr(ENGINE, f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


ENGINE = ctypes.CDLL(xllamacpp.xllamacpp.__file__)


def cpu_backend() -> c_void_p:
    backend = ggml("backend_dev_init", ggml("backend_dev_by_type", 0), None)
    ggml("backend_cpu_set_n_threads", backend, psutil.cpu_count(logical=False))
    return backend


def new_tensor(context: c_void_p, kind: int, *sizes: int) -> tuple[c_void_p, np.ndarray]:
    tensor = ggml("new_tensor", context, kind, len(sizes), (c_int64 * len(sizes))(*sizes))
    memory = ctypes.c_uint8 * ggml("nbytes", tensor).value
    return tensor, np.ctypeslib.as_array(memory.from_address(ggml("get_data", tensor).value))


def main() -> None:
    model = load_model(model_parser(__doc__).parse_args().model)
    shape, random = shape_of(model), np.random.default_rng(0)
    room = np.empty(4 * GiB, np.uint8)
    context = ggml("init", Parameters(room.size, room.ctypes.data, False))

    def weights(layer: int, name: str) -> c_void_p:
        source = model.tensors[f"blk.{layer}.ffn_{name}_exps.weight"]
        tensor, data = new_tensor(context, source.type, *source.shape)
        with model.path.open("rb") as file:
            file.seek(source.offset)
            file.readinto(data)
        return tensor

    def graph(gate: c_void_p, up: c_void_p, down: c_void_p, tokens: int) -> tuple:
        inputs, values = new_tensor(context, F32, shape.width, 1, tokens)
        values.view(np.float32)[:] = random.standard_normal(shape.width * tokens)
        ids, chosen = new_tensor(context, I32, shape.experts_used, tokens)
        halves = (ggml("mul_mat_id", context, each, inputs, ids) for each in (gate, up))
        result = ggml("mul_mat_id", context, down, ggml("swiglu_split", context, *halves), ids)
        whole = ggml("new_graph", context)
        ggml("build_forward_expand", whole, result)
        return whole, chosen.view(np.int32).reshape(tokens, -1)

    layers = [
        [weights(layer, name) for name in ("gate", "up", "down")]
        for layer in range(0, len(shape.layers), EVERY)
    ]
    backends = {"engine": cpu_backend()}  # made before the hooks, and so without them
    job = Job(level=chosen_level())
    os.environ.update(job.environment)
    assert attach(symbols_of(xllamacpp.xllamacpp.__file__))
    job.remove_file()
    backends["tightfit"] = cpu_backend()

    speeds = {}
    for tokens in (1, 4):
        graphs = [graph(*layer, tokens) for layer in layers]
        seconds = dict.fromkeys(backends, 0.0)
        for name, backend in ROUNDS * [*backends.items()]:
            for _, chosen in graphs:
                for row in chosen:
                    row[:] = random.choice(shape.experts, len(row), replace=False)
            start = time.perf_counter()
            for whole, _ in graphs:
                ENGINE.ggml_backend_graph_compute(backend, whole)
            seconds[name] += time.perf_counter() - start
        passes = ROUNDS * len(graphs) / len(shape.layers)
        speeds |= {f"{name} {tokens}": tokens * passes / each for name, each in seconds.items()}
    assert job.kernels.nodes["experts"], "the operator did not run"
    print(json.dumps(speeds))


if __name__ == "__main__":
    main()

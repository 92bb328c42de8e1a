"""The hooks, in processes that use the embedded engine as no server does."""

import ctypes
import shutil
import sys
from ctypes import c_int, c_int64, c_size_t, c_void_p

import gguf
import numpy as np
import pytest

from support import llama
from support.kernels import needs_kernels
from support.llama import call
from tightfit.engine.process import Engine
from tightfit.model.model import load_model
from tightfit.native import library
from tightfit.native.job import Job
from tightfit.native.weights import divide
from tightfit.settings import Settings
from tightfit.units import MiB

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="its engine exports nothing")

TOKENS = list(range(300, 340))
# In pointers, as in the pinned build's ggml-backend-impl.h.
BACKEND_SLOTS, DEVICE_SLOTS, BUFFER_SLOTS, BUFFER_TYPE_SLOTS, REGISTRY_SLOTS = 19, 17, 18, 10, 6
SET_TENSOR, COMPUTE_GRAPH, INIT_BACKEND = 3, 13, 5
TwoPointers = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)


def paging(path):
    return Job(divide(load_model(path), Settings(expert_cache=MiB), ()), MiB, readers=2)


def which_models_keep_their_logits(*paths):
    def logits():
        contexts = [llama.Context(model) for model in list(map(llama.Model, paths))]
        return [context.logits(TOKENS) for context in contexts]

    alone = logits()
    assert not np.array_equal(*alone)
    llama.attach()
    return [np.array_equal(*pair) for pair in zip(alone, logits(), strict=True)]


def test_a_second_model_with_the_same_tensor_names_keeps_its_own_weights(tiny, tmp_path):
    twin = shutil.copy(tiny, tmp_path / "twin.gguf")
    for tensor in gguf.GGUFReader(twin, "r+").tensors:
        if "_exps" in tensor.name or "_shexp" in tensor.name:
            tensor.data[:] = tensor.data[::-1].copy()
    job = paging(tiny)
    assert llama.in_own_process(which_models_keep_their_logits, tiny, twin, job=job) == [True, True]
    assert job.pager.dense_bytes > 0
    assert [sum(layer.uses) for layer in job.pager.layers] == [2 * len(TOKENS)] * 4


class GgmlParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", ctypes.c_bool))


def stranger(handle, slots):
    """A copy of one of the engine's objects has our hooks, which throw at not knowing it."""
    return (c_void_p * slots)(*ctypes.cast(handle, ctypes.POINTER(c_void_p))[:slots])


def results_of_hooks_that_throw(path):
    cpu = call("ggml_backend_dev_by_name", b"CPU")
    backend = stranger(call("ggml_backend_dev_init", cpu, None), BACKEND_SLOTS)
    # A GPU is a further device whose backend copies asynchronously.
    copy = ctypes.CFUNCTYPE(None, *[c_void_p] * 5)(lambda *_: None)
    start = TwoPointers(lambda *_: ctypes.addressof(backend))
    device = stranger(cpu, DEVICE_SLOTS)
    backend[SET_TENSOR] = ctypes.cast(copy, c_void_p)
    device[INIT_BACKEND] = ctypes.cast(start, c_void_p)
    call("ggml_backend_device_register", device)
    llama.attach()

    context = call("ggml_init", GgmlParams(MiB))
    graph = call("ggml_new_graph", context)
    tensor = call("ggml_new_tensor_1d", context, 0, c_int64(1))
    mapped = np.memmap(path, mode="r")
    memory = c_void_p(mapped.ctypes.data), c_size_t(4096), c_size_t(4096)
    buffer = call("ggml_backend_dev_buffer_from_host_ptr", cpu, *memory)
    registry = stranger(call("ggml_backend_dev_backend_reg", cpu), REGISTRY_SLOTS)
    buffer_type = stranger(call("ggml_backend_dev_buffer_type", cpu), BUFFER_TYPE_SLOTS)
    on_cpu, on_gpu = (call("ggml_backend_dev_init", each, None) for each in (cpu, device))
    other_cpu, other_gpu = (stranger(each, BACKEND_SLOTS) for each in (on_cpu, on_gpu))
    other_device, other_buffer = stranger(cpu, DEVICE_SLOTS), stranger(buffer, BUFFER_SLOTS)

    def compute(where):
        return call("ggml_backend_graph_compute_async", where, graph, returns=c_int)

    pointers = [
        call("ggml_backend_dev_init", other_device, None),
        call("ggml_backend_dev_buffer_from_host_ptr", other_device, *memory),
        call("ggml_backend_buft_alloc_buffer", buffer_type, c_size_t(64)),
        call("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads"),
    ]
    statuses = [
        call("ggml_backend_buffer_init_tensor", other_buffer, tensor, returns=c_int),
        compute(other_cpu),
        compute(other_gpu),
    ]
    call("ggml_backend_tensor_set_async", other_gpu, tensor, memory[0], c_size_t(), c_size_t(4))
    return [each.value for each in pointers], statuses, [compute(on_gpu), compute(on_gpu)]


@pytest.fixture(scope="module")
def thrown(tiny):
    job = paging(tiny)
    return job, llama.in_own_process(results_of_hooks_that_throw, tiny, job=job)


def test_no_hook_throws_into_the_engine(thrown):
    job, (pointers, statuses, graphs_after_a_failed_copy) = thrown
    assert (pointers, statuses) == ([None] * 4, [-1] * 3)
    assert graphs_after_a_failed_copy == [-1, 0]
    assert job.failures == 8


def test_an_old_failure_does_not_explain_a_new_one(thrown):
    job, _ = thrown
    with Engine() as engine:
        engine.take_job(job)
        assert job.pager.last_failure in engine.explain("Compute error.", job.failures - 1)
        assert engine.explain("Compute error.", job.failures) == "Compute error."


def attach_to_an_engine_that_differs_at(operation):
    """Its results of that operation are a tenth larger."""
    symbols, alive, backends = library.symbols_of(llama.ENGINE), [], []
    Compute = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)

    def spoil(backend):
        slots = ctypes.cast(backend, ctypes.POINTER(c_void_p))
        original = Compute(slots[COMPUTE_GRAPH])

        def compute(backend, graph):
            status, node = original(backend, graph), call("ggml_graph_node", c_void_p(graph), 0)
            if call("ggml_op_desc", node, returns=ctypes.c_char_p).decode() == operation:
                data = call("ggml_get_data", node, returns=ctypes.POINTER(ctypes.c_float))
                count = call("ggml_nelements", node, returns=c_int64)
                np.ctypeslib.as_array(data, (count,))[:] *= 1.1
            return status

        alive.append(Compute(compute))
        slots[COMPUTE_GRAPH] = ctypes.cast(alive[-1], c_void_p)

    @TwoPointers
    def start(device, params):
        backend = TwoPointers(symbols("ggml_backend_dev_init"))(device, params)
        backends.extend(filter(None, [backend]))
        if len(backends) == 2:  # the first proves the layout, and this one runs the checks
            spoil(backend)
        return backend

    swapped = {"ggml_backend_dev_init": ctypes.cast(start, c_void_p).value}
    return library.attach(lambda name: swapped.get(name) or symbols(name))


@needs_kernels
@pytest.mark.parametrize(
    ("operation", "turned_off"),
    [
        ("FLASH_ATTN_EXT", ["attention"]),
        ("MUL_MAT_ID", ["experts"]),
        ("MUL_MAT", ["experts", "matrices"]),  # they have the same kernels
        ("GATED_DELTA_NET", ["delta_net"]),
    ],
)
def test_each_operators_check_notices_a_difference(operation, turned_off):
    job = Job(level=library.chosen_level())
    assert llama.in_own_process(attach_to_an_engine_that_differs_at, operation, job=job)
    assert job.kernels.turned_off == turned_off

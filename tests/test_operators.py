"""Every kernel at every level against plain double-precision arithmetic, with 1 to 16 threads.

The weights are quantised from random floats by the engine, and decoded by the gguf package. A level
that this CPU lacks runs with its few VNNI instructions emulated.
"""

import ctypes
import platform
import struct
import subprocess
import sys
from contextlib import ExitStack

import gguf
import numpy as np
import pytest
import xllamacpp
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from support import native
from tightfit.native.library import LEVELS, cpu_levels

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="builds with GCC for x86-64"
)

WEIGHTS = ["F32", "Q4_0", "Q5_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
WEIGHTS += ["IQ4_NL", "IQ4_XS", "MXFP4"]
CACHES = [Type.F16, Type.Q8_0, Type.Q4_0]
SEEDS, THREADS = st.integers(0, 2**32), st.integers(1, 16)
VNNI_TABLES = {"avx-vnni": ("kAvxVnniKernels", 8), "avx512-vnni": ("kAvx512VnniKernels", 16)}
MULTIPLY, ATTEND, RECUR = range(3)


def table(level):
    if level in cpu_levels():
        return native.TABLES[level]
    name, lanes = VNNI_TABLES[level]
    return [native.TESTS / "emulated_vnni.cpp", f"-DTABLE={name}", f"-DLANES={lanes}", "-Wno-psabi"]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Builds the driver in one of three ways, when that is first asked for."""
    folder, built = tmp_path_factory.mktemp("operators"), {}
    parts = [*native.sources("operators"), native.TESTS / "operators_driver.cpp"]
    driver = native.as_one_file(folder / "driver.cpp", parts)
    only_avx2 = [driver, native.TABLES["avx2"]]
    aliases = [
        f"-Wl,--defsym={mangled(name)}={mangled('kAvx2Kernels')}"
        for name, _ in VNNI_TABLES.values()
    ]

    def program(kind):
        target = folder / f"{kind}.exe"
        if kind == "windows":
            start = stack.enter_context(native.wine(folder))
            flags = ["-O2", "-static", "-Wa,-muse-unaligned-vector-move"]
            return [*start, native.build(target, native.MINGW, only_avx2, flags, aliases)]
        units, linking = (
            (only_avx2, aliases) if kind == "thread" else ([*map(table, LEVELS), driver], [])
        )
        flags = ["-O1", *native.sanitized(kind)]
        return [*native.fixed_addresses(), native.build(target, "c++", units, flags, linking)]

    with ExitStack() as stack:
        yield lambda kind: built.get(kind) or built.setdefault(kind, program(kind))


def mangled(name):
    return f"_ZN8tightfit9operators{len(name)}{name}E"


@pytest.fixture(
    scope="module",
    params=[
        *(("address,undefined", level) for level in LEVELS),
        ("thread", "avx2"),
        ("windows", "avx2"),
    ],
    ids="-".join,
)
def run(request, programs):
    """Sends numbers and arrays to the driver, and returns its floats."""
    kind, level = request.param
    command = [*programs(kind), str(LEVELS[level])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:

        def exchange(*fields):
            for field in fields:
                array = field if isinstance(field, np.ndarray) else np.array(field, np.uint64)
                driver.stdin.write(struct.pack("<Q", array.nbytes) + array.tobytes())
            driver.stdin.flush()
            (size,) = struct.unpack("<Q", driver.stdout.read(8))
            return np.frombuffer(driver.stdout.read(size), np.float32)

        yield exchange
    assert driver.returncode == 0


def quantised(floats, kind):
    """The bytes of each row, and the numbers that they stand for."""
    floats, (values, size) = np.ascontiguousarray(floats, np.float32), gguf.GGML_QUANT_SIZES[kind]
    columns = floats.shape[-1]
    data = np.empty((*floats.shape[:-1], columns // values * size), np.uint8)
    counts = map(ctypes.c_int64, (0, floats.size // columns, columns))
    engine = ctypes.CDLL(xllamacpp.xllamacpp.__file__)
    engine.ggml_quantize_chunk(int(kind), floats.ctypes, data.ctypes, *counts, None)
    return data, gguf.dequantize(data, kind).astype(np.float64)


def uneven(random, *shape, spread=1.0):
    """Noise whose size differs from one run of 16 to the next, with a few outliers."""
    sizes = random.lognormal(0, spread, (*shape[:-1], shape[-1] // 16)).repeat(16, -1)
    outliers = 1 + 10 * spread * (random.random(shape) < 0.005)
    return (random.standard_normal(shape) * sizes * outliers).astype(np.float32)


def with_strides(array):
    """For an array by stream, row and head. One stream serves all."""
    array = np.ascontiguousarray(array)
    return array, [array.strides[1], array.strides[2], array.strides[0] * (len(array) > 1)]


# Matrices.


def in_eight_bits(inputs):
    groups = inputs.reshape(-1, 32)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    steps = np.rint(groups * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return (steps * largest.astype(np.float64) / 127).reshape(inputs.shape)


def multiply(run, threads, kind, inputs, batches):
    """A batch is a list of matrices, each with the inputs that it is to multiply."""
    fields = [MULTIPLY, threads, int(kind), inputs.shape[1], inputs, len(batches)]
    for batch in batches:
        fields += [len(batch), *(f for data, uses in batch for f in (len(data), data, uses))]
    return run(*fields)


def check_products(run, threads, kind, inputs, matrices, uses):
    blocks = [quantised(matrix, kind) for matrix in matrices]
    work = [(data, used) for (data, _), used in zip(blocks, uses, strict=True)]
    got = multiply(run, threads, kind, inputs, [work])

    rounded = inputs.astype(np.float64) if kind == Type.F32 else in_eight_bits(inputs)
    pairs = [(rounded[used], weights) for (_, weights), used in zip(blocks, uses, strict=True)]
    expected = np.concatenate([(x @ w.T).ravel() for x, w in pairs])
    # What rounding in single precision can add: the offsets are as large as the largest weight.
    sizes = np.concatenate([np.outer(abs(x).sum(1), abs(w).max(1)).ravel() for x, w in pairs])
    assert (abs(got - expected) <= 1e-6 * sizes).all()
    # As paged experts come: one at a time. And on one thread.
    assert multiply(run, 1, kind, inputs, [[each] for each in work]).tobytes() == got.tobytes()


@pytest.mark.parametrize("name", WEIGHTS)
@settings(max_examples=10)
@given(seed=SEEDS, threads=THREADS)
@pytest.mark.slow
def test_matrices(run, name, seed, threads):
    kind, random = Type[name], np.random.default_rng(seed)
    step = max(gguf.GGML_QUANT_SIZES[kind][0], 32)
    columns = step * random.integers(1, 768 // step + 1)
    inputs = uneven(random, 15, columns)
    inputs[0, :32] = 0
    counts = [*random.permutation(4), *random.integers(4, 14, 2)]
    matrices = [uneven(random, random.integers(1, 70), columns) for _ in counts]
    uses = [list(random.choice(len(inputs), count)) for count in counts]
    check_products(run, threads, kind, inputs, matrices, uses)


@pytest.mark.parametrize("name", WEIGHTS)
def test_rows_longer_than_a_panel_and_more_inputs_than_a_share(run, name):
    kind, random = Type[name], np.random.default_rng(0)
    long = 4096 + max(gguf.GGML_QUANT_SIZES[kind][0], 96)
    check_products(run, 3, kind, uneven(random, 5, long), [uneven(random, 33, long)], [[*range(5)]])
    check_products(
        run, 5, kind, uneven(random, 131, 256), [uneven(random, 35, 256)], [[*range(131)]]
    )


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_largest_values_overflow_no_sum(run, name):
    inputs = np.float32([[1] * 256, [-1] * 256] * 3)
    matrix = np.float32([[1] * 256, [-1] * 256] * 4)
    matrix[
        2:4, ::16
    ] *= -1.2  # so that the other values are at the top of the range, with an offset
    matrix[4:6, ::16] *= -1
    check_products(run, 2, Type[name], inputs, [matrix] * 2, [[0, 1], [*range(6)]])


# Attention.


def attend(run, threads, queries, keys, values, kinds, mask=None, cells=None, sinks=None, cap=0.0):
    """Returns our result, and the exact one. The arrays are by stream, row and head."""
    streams, tokens, heads, key_width = queries.shape
    (key_bytes, keys), (value_bytes, values) = map(quantised, (keys, values), kinds)
    depth, scale = keys.shape[1] if cells is None else cells.shape[1], key_width**-0.5
    sizes = [
        streams,
        tokens,
        heads,
        keys.shape[2],
        depth,
        key_width,
        values.shape[3],
        *map(int, kinds),
    ]
    fields = [f for array in (queries, key_bytes, value_bytes) for f in with_strides(array)]
    fields += with_strides(np.zeros((1, 0, 1, 0)) if mask is None else mask[:, :, None])
    fields += [np.int32([] if cells is None else cells), np.float32([] if sinks is None else sinks)]
    got = run(ATTEND, threads, sizes, *fields, np.float32([scale, cap]))

    if cells is not None:
        keys, values = keys[0][cells], values[0][cells]
    keys, values = (
        np.nan_to_num(each, posinf=0, neginf=0)
        .repeat(heads // each.shape[2], 2)
        .transpose(0, 2, 1, 3)
        for each in (keys, values)
    )
    scores = queries.transpose(0, 2, 1, 3) @ keys.transpose(0, 1, 3, 2) * scale
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores = scores if mask is None else scores + mask[:, None]
    sink = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
    top = np.maximum(scores.max(-1, keepdims=True), np.maximum(sink, -1e30)[:, None, None])
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sink[:, None, None] - top)
    expected = (weights / np.where(total > 0, total, 1) @ values).transpose(0, 2, 1, 3)
    return got.reshape(expected.shape), expected


def assert_close(got, expected, tolerance=3e-3):
    """For each query alone. A q8_0 cache by itself costs about 1e-2."""
    errors, sizes = (np.linalg.norm(each, axis=-1) for each in (got - expected, expected))
    assert (errors <= tolerance * sizes).all()


def random_mask(random, streams, tokens, depth):
    """Causal, with a window, with holes, with a bias, or with a token that sees nothing."""
    age = np.arange(tokens)[:, None] + random.integers(0, depth) - np.arange(depth)
    mask = np.zeros((streams, tokens, depth), np.float16)
    mask[:, age < 0] = -np.inf
    kind = random.integers(5)
    if kind == 1:
        mask[:, age > random.integers(1, 200)] = -np.inf
    elif kind == 2:
        mask[random.random(mask.shape) < 0.5] = -np.inf
    elif kind == 3:
        mask += random.standard_normal(mask.shape).astype(np.float16)
    elif kind == 4:
        mask[:, random.integers(tokens)] = -np.inf
    return mask


@pytest.mark.parametrize("kind", CACHES, ids=lambda kind: kind.name)
@settings(max_examples=25)
@given(seed=SEEDS, threads=THREADS)
@pytest.mark.slow
def test_attention(run, kind, seed, threads):
    random = np.random.default_rng(seed)
    streams, kv_heads, group = random.integers(1, 3), random.integers(1, 4), random.integers(1, 10)
    tokens, depth = random.choice([1, 1, 2, 3, 5, 17]), random.integers(1, 600)
    key_width, value_width = random.choice([32, 64, 96, 128, 256, 288, 576], 2)
    listed = random.random() < 0.2
    cache = (1 if listed else streams, depth, kv_heads)
    arrays = [
        (streams, tokens, kv_heads * group, key_width),
        (*cache, key_width),
        (*cache, value_width),
    ]
    arrays = [uneven(random, *shape, spread=0.3) for shape in arrays]
    kinds = kind, kind if random.random() < 0.7 else CACHES[random.integers(3)]
    extras = {}
    if listed or random.random() < 0.85:
        extras["mask"] = random_mask(random, streams, tokens, depth)
    if listed:
        extras["cells"] = cells = random.integers(-1, depth, (streams, depth))
        extras["mask"][np.broadcast_to(cells[:, None] < 0, extras["mask"].shape)] = -np.inf
    if random.random() < 0.3:
        extras["sinks"] = 3 * random.standard_normal(kv_heads * group, np.float32)
    if random.random() < 0.3:
        extras["cap"] = 4.0

    got, expected = attend(run, threads, *arrays, kinds, **extras)
    assert_close(got, expected)
    assert attend(run, 1, *arrays, kinds, **extras)[0].tobytes() == got.tobytes()


@pytest.mark.parametrize("kind", CACHES, ids=lambda kind: kind.name)
@pytest.mark.slow
def test_attention_at_a_real_models_shape_and_depth(run, kind):
    random = np.random.default_rng(0)
    queries = uneven(random, 1, 1, 16, 256, spread=0.3)
    keys, values = (uneven(random, 1, 5000, 2, 256, spread=0.3) for _ in range(2))
    assert_close(*attend(run, 4, queries, keys, values, (kind, kind)))


@pytest.mark.parametrize("kind", CACHES, ids=lambda kind: kind.name)
def test_attention_on_the_largest_values_overflows_no_sum(run, kind):
    queries, cache = np.ones((1, 2, 2, 1024), np.float32), -np.ones((1, 128, 1, 1024), np.float32)
    cache[:, ::2] *= 0.97
    assert_close(*attend(run, 2, queries, cache, cache, (kind, kind)))


@pytest.mark.parametrize("kind", CACHES, ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_a_masked_cell_holds_changes_nothing(run, kind):
    random = np.random.default_rng(0)
    queries, cache = uneven(random, 1, 2, 4, 64), uneven(random, 1, 128, 2, 64)
    mask = np.zeros((1, 2, 128), np.float16)
    mask[:, :, 90:] = -np.inf
    clean, _ = attend(run, 2, queries, cache, cache, (kind, kind), mask)
    cache[:, 90:] *= 1e12  # beyond f16
    assert attend(run, 2, queries, cache, cache, (kind, kind), mask)[0].tobytes() == clean.tobytes()


# The delta rule.


@settings(max_examples=25)
@given(seed=SEEDS, threads=THREADS)
def test_the_delta_rule(run, seed, threads):
    random = np.random.default_rng(seed)
    streams, tokens, key_heads, group, kept = random.integers(1, [3, 9, 3, 4, 5])
    heads, width = key_heads * group, 32 * random.integers(1, 5)
    queries, keys = random.standard_normal((2, streams, tokens, key_heads, width), np.float32)
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    values = random.standard_normal((streams, tokens, heads, width), np.float32)
    gates, betas = random.random((2, streams, tokens, heads, 1), np.float32)
    first = random.standard_normal((streams, heads, width, width), np.float32)
    fields = [f for each in (queries, keys, values, -gates, betas) for f in with_strides(each)]
    got = run(RECUR, threads, [streams, tokens, heads, key_heads, width, kept], *fields, first)

    state, outputs, states = first.astype(np.float64), [], []
    for token in range(tokens):
        query, key = (np.tile(each[:, token], (1, group, 1))[..., None] for each in (queries, keys))
        state = state * np.exp(-gates[:, token, :, None].astype(np.float64))
        delta = (values[:, token, ..., None] - state @ key) * betas[:, token, :, None]
        states.insert(0, state := state + delta * key.swapaxes(2, 3))
        outputs.append((state @ query)[..., 0] / np.sqrt(width))
    unwritten = [np.full_like(state, np.nan)] * kept
    expected = [np.stack(outputs, 1), *(states + unwritten)[:kept]]
    np.testing.assert_allclose(got, np.concatenate([each.ravel() for each in expected]), atol=2e-5)

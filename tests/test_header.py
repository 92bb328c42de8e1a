import io
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit.errors import BadInput
from tightfit.model.header import LongArray, parse_header, read_header
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of

Kind = gguf.GGUFValueType
Type = gguf.GGMLQuantizationType
SCALARS = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{
        Kind[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        for bits in (8, 16, 32, 64)
    },
    Kind.FLOAT32: st.floats(width=32, allow_nan=False),
    Kind.FLOAT64: st.floats(allow_nan=False),
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}


@st.composite
def values(draw):
    kind = draw(st.sampled_from(list(SCALARS)))
    items = draw(st.lists(SCALARS[kind], min_size=1, max_size=5))
    return kind, draw(st.sampled_from([items[0], items, items * 1025]))


metadata = st.dictionaries(st.text(min_size=1).map("test.{}".format), values(), max_size=6)
tensors = st.lists(
    st.tuples(st.sampled_from(list(Type)), st.lists(st.integers(1, 3), min_size=1, max_size=4)),
    min_size=1,
    max_size=5,
)


def write(path, keys, layout, alignment=32):
    """With the gguf package's writer; tensor number N is filled with the byte N + 1."""
    writer = gguf.GGUFWriter(path, "test")
    writer.add_custom_alignment(alignment)
    for key, (kind, value) in keys.items():
        if isinstance(value, list):
            writer.add_key_value(key, value, Kind.ARRAY, sub_type=kind)
        else:
            writer.add_key_value(key, value, kind)
    for number, (kind, shape) in enumerate(layout):
        rows = (*shape[:-1], shape[-1] * gguf.GGML_QUANT_SIZES[kind][1])
        writer.add_tensor(f"t{number}", np.full(rows, number + 1, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


def parse(data):
    return parse_header(io.BytesIO(data), len(data), "model.gguf")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("header") / "model.gguf"


@pytest.fixture(scope="module")
def sample(scratch):
    keys = {"words": (Kind.STRING, ["a"] * 1030), "sizes": (Kind.INT32, [1, 2])}
    return write(scratch, keys, [(Type.Q8_0, [2, 3]), (Type.F32, [8])])


@given(metadata, tensors, st.sampled_from([8, 32, 4096]))
def test_it_reads_what_the_gguf_package_writes(scratch, keys, layout, alignment):
    data = write(scratch, keys, layout, alignment)
    header = parse(data)
    for key, (_, value) in keys.items():
        if isinstance(value, list):
            value = LongArray(len(value)) if len(value) > 1024 else tuple(value)
        assert header.metadata[key] == value
    for number, (tensor, (kind, shape)) in enumerate(zip(header.tensors, layout, strict=True)):
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        assert tensor.shape == (shape[-1] * block, *shape[-2::-1])
        expected = bytes([number + 1]) * (int(np.prod(shape)) * block_bytes)
        assert data[tensor.offset : tensor.offset + tensor.size] == expected


@settings(max_examples=300)
@given(st.data())
def test_every_truncation_is_refused(sample, data):
    with pytest.raises(BadInput, match=r"truncated|not a GGUF"):
        parse(sample[: data.draw(st.integers(0, len(sample) - 1))])


@settings(max_examples=1500)
@given(st.data())
def test_damage_is_refused_or_leaves_the_tensors_inside_the_file(sample, data):
    # Most of the sample is its word list; the counts and the tensor table lie at its ends.
    place = data.draw(st.integers(0, 200) | st.integers(len(sample) - 420, len(sample) - 240))
    junk = data.draw(st.binary(min_size=1, max_size=8) | st.just(b"\xff" * 8))
    damaged = sample[:place] + junk + sample[place + len(junk) :]
    try:
        header = parse(damaged)
    except BadInput as error:
        assert "model.gguf" in str(error)
    else:
        assert all(0 < t.offset <= t.offset + t.size <= len(damaged) for t in header.tensors)


@pytest.mark.parametrize(
    ("counts", "claim"), [((2**60, 0), "tensors"), ((0, 2**40), "metadata keys")]
)
def test_absurd_counts_fail_without_reading_on(counts, claim):
    stream = io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, *counts) + bytes(2**22))
    with pytest.raises(BadInput, match=f"claims {max(counts):,} {claim}"):
        parse_header(stream, 2**35, "model.gguf")
    assert stream.tell() < 2**10


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (struct.pack("<Q", 80) + b'{"__metadata__"', "safetensors"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
    ],
)
def test_foreign_files_are_named(start, cause):
    with pytest.raises(BadInput, match=cause):
        parse(start)


def test_a_type_newer_than_the_gguf_package_gets_the_room_up_to_the_next_tensor(sample):
    entry = b"t0" + struct.pack("<IQQ", 2, 96, 2)
    newer = sample.replace(entry + struct.pack("<I", Type.Q8_0), entry + struct.pack("<I", 99))
    first, second = parse(newer).tensors
    assert (first.type, first.offset + first.size) == (99, second.offset)


def test_it_agrees_with_the_gguf_package_on_a_model(tiny):
    theirs = [(t.name, t.data_offset, t.n_bytes) for t in gguf.GGUFReader(tiny).tensors]
    assert [(t.name, t.offset, t.size) for t in read_header(tiny).tensors] == theirs


class Counted(io.BytesIO):
    read_in_all = 0

    def read(self, size=-1):
        self.read_in_all += len(data := super().read(size))
        return data


WORDS = [f"word {number}" for number in range(100_000)]


@pytest.mark.parametrize(
    ("words", "is_skipped"),
    [
        (WORDS, True),
        ([*WORDS[:500], "a longer word than before", *WORDS[501:]], False),
        ([*WORDS[:500], "", *WORDS[501:]], False),
        ([*WORDS[:100], *[""] * 99_900], False),  # the other's end lies beyond this file's
        ([*WORDS, "one more"], False),
    ],
)
def test_a_vocabulary_is_read_once_and_another_is_not_taken_for_it(scratch, words, is_skipped):
    def file_with(name, words):
        keys = {"name": (Kind.STRING, name), "words": (Kind.STRING, words)}
        keys |= {"kinds": (Kind.INT32, [1] * 20_000), "last": (Kind.UINT8, 7)}
        return write(scratch, keys, [(Type.Q8_0, [2, 3])])

    seen = {}
    first, second = file_with("first", WORDS), file_with("the second", words)
    parse_header(io.BytesIO(first), len(first), "first.gguf", seen)
    stream = Counted(second)
    assert parse_header(stream, len(second), "model.gguf", seen) == parse(second)
    assert (stream.read_in_all < 2000) == is_skipped


@pytest.mark.parametrize(
    ("kind", "length", "size"), [(Kind.UINT8, 1024, 1), (Kind.STRING, 2**21, 8)]
)
def test_a_header_of_countless_arrays_is_refused_early(kind, length, size):
    entry = struct.pack("<Q1sIIQ", 1, b"k", Kind.ARRAY, kind, length) + bytes(length * size)
    stream = io.BytesIO(
        struct.pack("<4sIQQ", b"GGUF", 3, 0, 20_000) + entry * (2**25 // len(entry) + 2)
    )
    with pytest.raises(BadInput, match="arrays hold over"):
        parse_header(stream, 2**35, "model.gguf")
    assert stream.tell() < 2 * len(entry) + 2**21


@pytest.mark.parametrize(
    ("key", "value", "flaw"),
    [
        ("attention.head_count", 0, "0 heads"),
        ("expert_count", 0, "of 0 experts"),
        ("expert_used_count", 999, "uses 999 of"),
        ("expert_used_count", "many", "uses 0 of"),
        ("embedding_length", 0, "width of 0"),
    ],
)
def test_counts_that_contradict_the_tensors_are_refused(tiny, key, value, flaw):
    model = load_model(tiny)
    (file,) = model.shards
    header = replace(
        file.header, metadata={**file.header.metadata, f"{model.architecture}.{key}": value}
    )
    with pytest.raises(BadInput, match=f"damaged header: .*{flaw}"):
        shape_of(replace(model, shards=(replace(file, header=header),)))

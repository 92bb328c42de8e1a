"""Hollow stand-ins of one model in many quantisations, as a repository would hold them."""

import struct
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import standin
from support.hub import Hollow

# After llama.cpp's recipes: most matrices, those that get more bits, the embeddings, the output.
RECIPES = {
    "IQ1_M": "IQ1_M IQ2_XXS Q2_K Q5_K",
    "IQ2_XXS": "IQ2_XXS Q2_K Q2_K Q5_K",
    "IQ2_M": "IQ2_S IQ3_S IQ3_S Q5_K",
    "Q2_K": "Q2_K Q4_K Q2_K Q6_K",
    "IQ3_XXS": "IQ3_XXS IQ3_S IQ3_S Q5_K",
    "Q3_K_S": "Q3_K Q3_K Q3_K Q6_K",
    "Q3_K_M": "Q3_K Q5_K Q3_K Q6_K",
    "IQ4_XS": "IQ4_XS IQ4_XS IQ4_XS Q6_K",
    "IQ4_NL": "IQ4_NL IQ4_NL IQ4_NL Q6_K",
    "Q4_0": "Q4_0 Q4_0 Q4_0 Q6_K",
    "Q4_1": "Q4_1 Q4_1 Q4_1 Q6_K",
    "Q4_K_S": "Q4_K Q4_K Q4_K Q6_K",
    "Q4_K_M": "Q4_K Q6_K Q4_K Q6_K",
    "Q5_K_S": "Q5_K Q5_K Q5_K Q6_K",
    "Q5_K_M": "Q5_K Q6_K Q5_K Q6_K",
    "Q6_K": "Q6_K Q6_K Q6_K Q6_K",
    "Q8_0": "Q8_0 Q8_0 Q8_0 Q8_0",
    "BF16": "BF16 BF16 BF16 BF16",
    "F32": "F32 F32 F32 F32",
    "UD-Q2_K_XL": "Q2_K Q3_K Q4_K Q6_K",
    "UD-Q3_K_XL": "Q3_K Q4_K Q4_K Q6_K",
    "UD-Q4_K_XL": "Q4_K Q6_K Q8_0 Q8_0",
    "UD-Q5_K_XL": "Q5_K Q6_K Q8_0 Q8_0",
    "UD-Q8_K_XL": "Q8_0 BF16 BF16 BF16",
}
SIX = ("IQ2_M", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_PLACEHOLDER = "vocabulary"


def repository(shape, quants, stem="model"):
    return {f"{stem}-{quant}.gguf": quantised(shape, quant)[0] for quant in quants}


def split(shape, quant, count, stem="model"):
    names = (f"{quant}/{stem}-{quant}-{n + 1:05}-of-{count:05}.gguf" for n in range(count))
    return dict(zip(names, quantised(shape, quant, count), strict=True))


@cache
def quantised(shape, quant, shards=1):
    layout = [_retyped(each, quant) for each in standin.tensors(shape, shape.layers)]
    return [_file(shape, quant, layout[n::shards], n, shards) for n in range(shards)]


def mtp_file(shape):
    blocks, own = shape.layers + 1, f"blk.{shape.layers}."
    tensors = standin.tensors(shape, blocks)
    layout = [each for each in tensors if each[0].startswith(own) or "blk" not in each[0]]
    return _file(shape, "MTP", layout, blocks=blocks)


def projector():
    """It has the size of Qwen3.6's."""
    return _written(gguf.GGUFWriter(None, "clip"), [("v.weight", (1024, 439_000), Type.F16)])


def _retyped(tensor, quant):
    name, dims, kind = tensor
    most, more, embeddings, output = (Type[each] for each in RECIPES[quant].split())
    if kind == Type.F32:
        return tensor
    special = {"token_embd.weight": embeddings, "output.weight": output}
    if quant.startswith("UD-") and "ffn" not in name:  # Unsloth keeps attention more precise
        special.setdefault(name, max(Type.Q5_K, more, key=lambda t: standin.byte_size(dims, t)))
    return name, dims, special.get(name, more if kind == Type.Q6_K else most)


def _file(shape, quant, layout, number=0, shards=1, blocks=None):
    writer = gguf.GGUFWriter(None, shape.arch)
    if number == 0:
        writer.add_basename(f"stand-in {quant}")  # so that the vocabulary's place differs
        standin.describe(writer, replace(shape, vocab=1024), blocks or shape.layers)
        for key in ("tokens", "token_type", "scores"):
            del writer.kv_data[0][f"tokenizer.ggml.{key}"]
        writer.add_string(_PLACEHOLDER, _PLACEHOLDER)
    if shards > 1:
        writer.add_uint16("split.no", number)
        writer.add_uint16("split.count", shards)
    return _written(writer, layout, _vocabulary(shape.vocab) if number == 0 else b"")


def _written(writer, layout, vocabulary=b""):
    for name, dims, kind in layout:
        size = standin.byte_size(dims, kind)
        writer.add_tensor_info(name, dims[::-1], np.dtype(np.float32), size, kind)
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(path := Path(folder) / "header")
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    parts = (header,)
    if vocabulary:  # the writer would take seconds for each file
        before, after = header.split(struct.pack("<I", 8).join([_string(_PLACEHOLDER)] * 2))
        keys = struct.pack("<Q", struct.unpack_from("<Q", before, 16)[0] + 2)
        parts = before[:16] + keys + before[24:], vocabulary, after
    sizes = (sum(map(len, parts)), *(standin.byte_size(*each[1:]) for each in layout))
    return Hollow(parts, sum(size + -size % 32 for size in sizes))


@cache
def _vocabulary(size):
    """Three keys of 11 MB in all at Qwen's size: the tokens, their types and the merges."""

    def array(key, kind, items):
        head = _string(f"tokenizer.ggml.{key}") + struct.pack("<IIQ", 9, kind, len(items))
        return head + b"".join(items)

    return (
        array("tokens", 8, [_string(f"token {n}") for n in range(size)])
        + array("token_type", 5, [struct.pack("<i", 1)] * size)
        + array("merges", 8, [_string(f"merged {n}") for n in range(size - 700)])
    )


def _string(text):
    return struct.pack("<Q", len(text)) + text.encode()

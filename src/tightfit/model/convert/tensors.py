"""The tensors that the engine expects, and where in the checkpoint each one's values lie."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, get_tensor_name_map
from numpy.typing import NDArray

from tightfit.errors import BadInput
from tightfit.model.convert.config import Config
from tightfit.model.convert.files import CONFIG, unconvertible
from tightfit.model.convert.safetensors import Stored
from tightfit.units import round_up

_PIECE_VALUES = 2**18  # bounds the memory, whatever the size of a tensor
_OUTPUT = "lm_head.weight"

Shape = tuple[int, ...]  # the slowest dimension first, as safetensors and numpy have it
Piece = Callable[[], NDArray[np.float32]]


@dataclass(frozen=True)
class Planned:
    name: str
    shape: Shape
    pieces: tuple[Piece, ...]  # each reads the next whole rows

    @property
    def type(self) -> GGMLQuantizationType:
        # A router's rounding errors would pick other experts.
        if len(self.shape) == 1 or self.name.endswith("ffn_gate_inp.weight"):
            return GGMLQuantizationType.F32
        block_values, _ = GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]
        if self.shape[-1] % block_values:
            return GGMLQuantizationType.F16
        return GGMLQuantizationType.Q8_0

    @property
    def size(self) -> int:
        block_values, block_size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_size


def plan_tensors(config: Config, stored: Mapping[str, Stored], source: str) -> list[Planned]:
    shapes = dict(_expected_shapes(config))
    _check_tensors(config, shapes, stored, source)
    planned = []
    if (divisors := config.rope.frequency_divisors(config.head_size)) is not None:
        planned.append(Planned("rope_freqs.weight", divisors.shape, (divisors.copy,)))
    names = get_tensor_name_map(config.architecture, config.layers)
    for tensor in (stored[name] for name in shapes if name in stored):
        if tensor.name.endswith("input_linear.weight"):
            planned += _split_gate_and_up(tensor)
            continue
        name = str(names.get_name(tensor.name, try_suffixes=(".weight", ".bias")))
        if ".attn_q." in name or ".attn_k." in name:
            pieces = _paired_for_rope(tensor, config.head_size)
        else:
            pieces = _rows(tensor, 0, math.prod(tensor.shape))
        planned.append(Planned(name, tensor.shape, tuple(pieces)))
    return planned


def _expected_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    width, inner = config.width, config.feed_forward
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
    }
    unbiased: dict[str, Shape] = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    if config.granite:
        experts = config.granite.experts
        unbiased["block_sparse_moe.router.layer"] = (experts, width)
        unbiased["block_sparse_moe.input_linear"] = (experts, 2 * inner, width)
        unbiased["block_sparse_moe.output_linear"] = (experts, width, inner)
    else:
        projections["mlp.gate_proj"] = projections["mlp.up_proj"] = (inner, width)
        projections["mlp.down_proj"] = (width, inner)

    yield "model.embed_tokens.weight", (config.vocabulary, width)
    for layer in range(config.layers):
        for name, shape in {**projections, **unbiased}.items():
            yield f"model.layers.{layer}.{name}.weight", shape
            if name in projections:
                yield f"model.layers.{layer}.{name}.bias", shape[:1]
    yield "model.norm.weight", (width,)
    yield _OUTPUT, (config.vocabulary, width)


def _check_tensors(
    config: Config, shapes: Mapping[str, Shape], stored: Mapping[str, Stored], source: str
) -> None:
    for name in stored:
        if name not in shapes and not name.endswith("rotary_emb.inv_freq"):  # an old cache
            raise unconvertible(source, f"its {CONFIG} leaves no place for the tensor {name}")
    for name, shape in shapes.items():
        found = stored.get(name)
        optional = name.endswith(".bias") or (name == _OUTPUT and config.tied_embeddings)
        if found.shape != shape if found else not optional:
            actual = f"has the shape {found.shape}" if found else "is missing"
            raise BadInput(
                f"The weights in {source} do not match its {CONFIG}: {name} should have the "
                f"shape {shape}, and {actual}. Download the whole model again."
            )


def _rows(tensor: Stored, first: int, count: int, unit: int = 0) -> Iterator[Piece]:
    """Read `count` values from the `first` on, in multiples of `unit`, or else of a row."""
    step = round_up(_PIECE_VALUES, unit or tensor.shape[-1])
    for done in range(0, count, step):
        yield partial(tensor.read, first + done, min(step, count - done))


def _paired_for_rope(tensor: Stored, head_size: int) -> Iterator[Piece]:
    """transformers rotates row i of a head with row i + half; the engine rotates neighbours."""
    row = math.prod(tensor.shape[1:])

    def interleave(heads: Piece) -> NDArray[np.float32]:
        return heads().reshape(-1, 2, head_size // 2, row).transpose(0, 2, 1, 3).ravel()

    for heads in _rows(tensor, 0, math.prod(tensor.shape), unit=head_size * row):
        yield partial(interleave, heads)


def _split_gate_and_up(tensor: Stored) -> Iterator[Planned]:
    """Granite stores each expert's gate rows, then its up rows; the engine wants two stacks."""
    experts, rows, width = tensor.shape
    layer, half = tensor.name.split(".")[2], rows // 2 * width
    for position, role in enumerate(("gate", "up")):
        starts = ((2 * expert + position) * half for expert in range(experts))
        pieces = tuple(piece for start in starts for piece in _rows(tensor, start, half))
        yield Planned(f"blk.{layer}.ffn_{role}_exps.weight", (experts, rows // 2, width), pieces)

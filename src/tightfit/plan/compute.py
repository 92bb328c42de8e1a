"""The size of a device's compute buffer.

The engine reserves it for the worst case: a whole batch at the end of a full context. The
attention masks live through the whole graph. The rest is reused from stage to stage, so the
largest stage counts: attention, the recurrent step, the FFN, or the logits.
"""

from dataclasses import dataclass
from functools import lru_cache

from tightfit.model.shape import Layer, Shape
from tightfit.plan.caches import block_values, cells, kv_bytes, streams
from tightfit.plan.plan import Capabilities
from tightfit.settings import Settings

_RESIDUAL_COPIES = 4  # the input, the stream, its norm and a branch's result
_CONVERTING_BACKENDS = ("CUDA", "ROCm", "MUSA")


@dataclass(frozen=True)
class Graph:
    """What one context's graph holds, in bytes."""

    inputs: int  # the masks and the embedded tokens, which are filled in on the host
    masks: int
    attention: int
    recurrent: int
    ffn: int
    logits: int
    f16_copy: int  # of one layer's quantised K and V
    layer_cache: int  # the largest layer's

    def on_device(self, backend: str, weights_copy: int = 0, cache_copy: bool = False) -> int:
        """With the weights, and perhaps the cache, that it copies in for a prompt's batch."""
        scratch = self.f16_copy if backend in _CONVERTING_BACKENDS else 0
        attention = self.attention + scratch + (self.layer_cache if cache_copy else 0)
        ffn = self.ffn + weights_copy
        # The allocator never moves a tensor, so the scratch may have to sit above the hole that
        # the other stage left, or may fill it. Logs show both; this takes the middle.
        hole = min(scratch, ffn, attention) // 2
        return max(self.masks + max(attention, self.recurrent, ffn) + hole, self.logits)


def outputs_of(settings: Settings) -> int:
    """Return how many of a batch's tokens get logits."""
    return (
        settings.batch if settings.pooling else settings.engine_slots * (1 + settings.draft_tokens)
    )


def graph_of(
    shape: Shape, layers: tuple[Layer, ...], settings: Settings, engine: Capabilities
) -> Graph:
    lean = engine.lean_buffers
    tokens = min(settings.ubatch, settings.batch, settings.total_context)
    kinds, mixing, recurrent, ffn = _summary(layers)
    # The layers with a window have a mask of their own, even if it is as long as the others'.
    lengths = [size for _, size in {(bool(each.window), cells(each, settings)) for each in kinds}]
    if settings.flash_attention == "off":  # an f32 mask, and the scores of every head
        mask = host_mask = 4
        mixing += shape.heads * max(lengths, default=0)
    else:
        mask, host_mask = (2, 2) if lean else (6, 4)
    scoring = max((_scoring(layer, tokens, settings) for layer in kinds), default=0)
    residual = _RESIDUAL_COPIES * shape.width
    outputs = outputs_of(settings) if lean else tokens
    outputs *= any(layer.caches for layer in layers)  # an encoder computes no logits
    return Graph(
        inputs=tokens * (host_mask * sum(lengths) + 8 * shape.width),
        masks=tokens * mask * sum(lengths),
        attention=4 * tokens * (mixing + residual) + scoring,
        recurrent=4 * tokens * (recurrent + residual),
        ffn=4 * tokens * (ffn + residual),
        logits=4 * outputs * (shape.vocabulary + shape.width),
        f16_copy=max((_f16_copy(layer, settings) for layer in kinds), default=0),
        layer_cache=max((kv_bytes(layer, settings) for layer in kinds), default=0),
    )


@lru_cache(maxsize=16)
def _summary(layers: tuple[Layer, ...]) -> tuple[list[Layer], int, int, int]:
    """One layer of each kind of cache, and the largest activations."""
    kinds = {each.kv: each for each in layers}
    return (
        [layer for layer in kinds.values() if layer.key_width],
        max((layer.mixing_activations for layer in layers if layer.key_width), default=0),
        max((layer.mixing_activations for layer in layers if not layer.key_width), default=0),
        max(layer.ffn_activations for layer in layers),
    )


def _scoring(layer: Layer, tokens: int, settings: Settings) -> int:
    per_query, per_slot = layer.scoring
    return int(settings.context * max(per_query * tokens, per_slot * settings.engine_slots))


def _f16_copy(layer: Layer, settings: Settings) -> int:
    halves = ((layer.key_width, settings.kv_k), (layer.value_width, settings.kv_v))
    width = sum(width for width, kv_type in halves if block_values(kv_type) > 1)
    return 2 * width * cells(layer, settings) * streams(settings)

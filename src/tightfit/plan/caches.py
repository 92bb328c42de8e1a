"""The sizes of the KV cache and the recurrent state, by the engine's own rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tightfit.model.attention import Cache
from tightfit.model.quants import QUANTS
from tightfit.model.shape import Layer, Shape
from tightfit.settings import Settings
from tightfit.units import round_up

CELL_STEP = 256  # the engine pads every cache to a multiple of this many tokens


def block_values(kv_type: str) -> int:
    return QUANTS[kv_type].values


@cache
def _row_bytes(width: int, kv_type: str) -> int:
    _, values, size = QUANTS[kv_type]
    return round_up(width, values) // values * size


def streams(settings: Settings) -> int:
    return 1 if settings.kv_unified else settings.slots


def cells(layer: Layer, settings: Settings) -> int:
    """Tokens that one stream of this layer's cache holds."""
    return rows(Cache(layer.key_width, window=layer.window), settings)


def rows(kv: Cache, settings: Settings) -> int:
    tokens = settings.context
    if kv.window and not settings.swa_full:
        sharing = settings.engine_slots if settings.shares_context and kv.unifies else 1
        tokens = min(tokens, kv.window * sharing + settings.ubatch)
    return round_up(-(-tokens // kv.stride), CELL_STEP)


def cache_bytes(kv: Cache, settings: Settings) -> int:
    row = _row_bytes(kv.key_width, settings.kv_k) + _row_bytes(kv.value_width, settings.kv_v)
    return row * rows(kv, settings) * (streams(settings) if kv.unifies else settings.engine_slots)


def kv_bytes(layer: Layer, settings: Settings) -> int:
    """All of a layer's caches: an indexer's and compressed ones too."""
    return sum(cache_bytes(kv, settings) for kv in layer.kv) if layer.caches else 0


def extra_kv_bytes(shape: Shape, settings: Settings, devices: Sequence[int]) -> Counter[int]:
    """By device, the idle caches, and the copies of those that its layers borrow from elsewhere."""
    borrowed = {
        (device, *layer.borrowed)
        for layer, device in zip(shape.layers, devices, strict=False)
        if layer.borrowed and devices[layer.borrowed[0]] != device
    }
    sizes: Counter[int] = Counter()
    for device, _, kv in borrowed:
        sizes[device] += cache_bytes(kv, settings)
    for block, kv in shape.idle_caches:
        sizes[devices[block]] += cache_bytes(kv, settings)
    return sizes


def state_bytes(layer: Layer, settings: Settings) -> int:
    """Each token that MTP drafts keeps a copy of the state, to go back to if it is rejected."""
    return layer.state_bytes * settings.engine_slots * (1 + settings.mtp_tokens)


def checkpoint_bytes(shape: Shape, settings: Settings) -> int:
    """One checkpoint holds what cannot be rewound: recurrent state and sliding windows.

    Builds until late 2026 also put the draft context's whole cache into each.
    """
    windows = (kv for layer in shape.layers if layer.caches for kv in layer.kv if kv.window)
    sliding = sum(cache_bytes(kv, settings) for kv in windows)
    own = sum(layer.state_bytes for layer in shape.layers)
    own += sliding // settings.engine_slots if own or not settings.swa_full else 0
    return own and own + draft_kv_bytes(shape, settings) // streams(settings)


def draft_settings(settings: Settings) -> Settings:
    """Drafts are made in a second context, whose cache has types of its own."""
    return replace(settings, kv_k=settings.draft_kv_k, kv_v=settings.draft_kv_v)


def draft_kv_bytes(shape: Shape, settings: Settings) -> int:
    layers = shape.draft_layers if settings.mtp_tokens else ()
    if shape.draft_model and settings.spec_type == "draft-simple":
        layers = shape.draft_model.layers
    return sum(kv_bytes(layer, draft_settings(settings)) for layer in layers)

"""How small the pager's pool may be."""

from functools import lru_cache

from tightfit.model.model import holds_experts
from tightfit.model.shape import Layer, Shape
from tightfit.plan.layout import loaded_layers
from tightfit.settings import Settings
from tightfit.units import KiB, round_up

_SECTOR = 4 * KiB


def smallest_expert_cache(shape: Shape, settings: Settings) -> int:
    """Room for one token's experts in two layers; 0 for a model without experts."""
    return _smallest(loaded_layers(shape, settings), shape.experts_used)


@lru_cache(maxsize=16)
def _smallest(layers: tuple[Layer, ...], experts_used: int) -> int:
    slots = [
        [
            round_up(tensor.size // tensor.shape[2], _SECTOR) + _SECTOR
            for tensor in filter(holds_experts, layer.tensors)
        ]
        for layer in layers
    ]
    one_of_each_size = sum({size for layer in slots for size in layer})
    return max(one_of_each_size, 2 * experts_used * max(map(sum, slots)))

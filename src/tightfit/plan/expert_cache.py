"""How small the pager's pool may be, and how many threads fill it."""

from functools import lru_cache

from tightfit.machine.machine import Disk
from tightfit.model.model import holds_experts
from tightfit.model.shape import Layer, Shape
from tightfit.plan.layout import loaded_layers
from tightfit.settings import Settings
from tightfit.units import KiB, round_up

_SECTOR = 4 * KiB
# A hard disk and a SATA SSD, by bandwidth. More reads than fill a disk only delay the first one.
_READERS_BELOW = ((300e6, 2), (600e6, 4))


def readers_for(disk: Disk) -> int:
    """A remote disk is slow for its latency, which more readers hide."""
    bandwidth = None if disk.remote else disk.bandwidth
    slow = (readers for limit, readers in _READERS_BELOW if bandwidth and bandwidth < limit)
    return next(slow, Settings().pager_readers)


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

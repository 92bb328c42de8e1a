"""Put as much of the model on the GPUs as they hold, the most read weights first."""

from collections.abc import Iterator
from dataclasses import replace

from tightfit.plan.budget import gpu_tiers
from tightfit.plan.caches import kv_bytes, state_bytes
from tightfit.plan.layout import (
    HOST,
    cache_devices,
    layer_count,
    layer_devices,
    loaded_layers,
    model_gpu_count,
    placed_groups,
)
from tightfit.plan.rig import Rig
from tightfit.plan.search import last_true
from tightfit.settings import Settings
from tightfit.units import MiB

_FILL_STEPS = 256

Step = dict[str, int]


def fill_gpus(rig: Rig, settings: Settings, pinned: frozenset[str]) -> Settings:
    """The fullest placement that fits; or, if none does, the emptiest."""
    steps = list(retreat(rig, settings, pinned))[::-1]

    def attempt(index: int) -> Settings:
        return _split(rig, replace(settings, **steps[index]), pinned)  # type: ignore[arg-type]

    best = last_true(lambda index: _fits(rig, attempt(index)), 0, len(steps) - 1)
    if best is None and settings.op_offload and "op_offload" not in pinned:
        return fill_gpus(rig, replace(settings, op_offload=False), pinned)
    return attempt(best or 0)


def retreat(rig: Rig, settings: Settings, pinned: frozenset[str]) -> Iterator[Step]:
    """Placements from the fullest to the emptiest, within what is pinned.

    Experts leave first, since a token reads few of them; in a dense model the FFNs, which have no
    cache to take along. Then whole layers follow.
    """
    layers, count = loaded_layers(rig.shape, settings), layer_count(rig.shape)
    step = {} if "gpu_layers" in pinned else {"gpu_layers": count}
    yield step
    name = "cpu_moe_layers" if any(layer.expert_bytes for layer in layers) else "cpu_ffn_layers"
    fewest = 0
    if name not in pinned:
        for kept_back in range(1, len(layers) + 1):
            yield (step := {**step, name: kept_back})
    elif getattr(settings, name) < len(layers):  # the pin puts the later layers on the GPU
        fewest = count - getattr(settings, name)
    if "gpu_layers" not in pinned:
        for gpu_layers in reversed(range(fewest, count)):
            yield {**step, "gpu_layers": gpu_layers}


def with_all_dense_layers(rig: Rig, settings: Settings, pinned: frozenset[str]) -> Settings:
    """The emptiest placement that gives up no dense weights."""
    fullest, *others = retreat(rig, settings, pinned)
    moves = (
        step for step in others if {**step, "cpu_moe_layers": 0} == {**fullest, "cpu_moe_layers": 0}
    )
    return _split(rig, replace(settings, **[fullest, *moves][-1]), pinned)  # type: ignore[arg-type]


def _fits(rig: Rig, settings: Settings) -> bool:
    return all(tier.free >= 0 for tier in gpu_tiers(rig, settings))


def _split(rig: Rig, settings: Settings, pinned: frozenset[str]) -> Settings:
    """Share the layers so that each GPU is filled to about the same fraction of its room.

    The engine's own split goes by layer counts, though layers with experts weigh far more.
    """
    if len(rig.gpus) == 1 or "tensor_split" in pinned or not settings.gpu_layers:
        return settings
    costs, cards = _layer_costs(rig, settings), model_gpu_count(settings, rig.gpus)
    # With a layer on each GPU, what is not weights or caches is that GPU's fixed cost.
    evenly = gpu_tiers(rig, replace(settings, tensor_split=(1,) * cards))
    fixed = [tier.used - tier.weights - tier.kv - tier.state for tier in evenly]
    rooms = [capacity - (own or max(fixed)) for capacity, own in zip(rig.vram, fixed, strict=True)]
    del rooms[cards:]
    if settings.split_mode in ("row", "tensor") and max(rooms) >= MiB:
        return replace(settings, tensor_split=tuple(max(room, 0) // MiB for room in rooms))

    def deal(unused_steps: int) -> list[int]:
        counts: list[int] = []
        left = list(costs)
        for room in reversed(rooms):
            room, count = room * (_FILL_STEPS - unused_steps) // _FILL_STEPS, 0
            while left and left[-1] <= room:
                room, count = room - left.pop(), count + 1
            counts.insert(0, count)
        return counts

    unused = last_true(lambda steps: sum(deal(steps)) == len(costs), 0, _FILL_STEPS - 1)
    counts = deal(unused or 0)
    counts[rooms.index(max(rooms))] += len(costs) - sum(counts)  # to show as its shortfall
    return replace(settings, tensor_split=tuple(counts))


def _layer_costs(rig: Rig, settings: Settings) -> list[int]:
    """The bytes that each offloaded layer brings to its GPU."""
    devices = layer_devices(rig.shape, replace(settings, tensor_split=()), 1)
    costs = [
        0 if home == HOST else kv_bytes(layer, settings) + state_bytes(layer, settings)
        for layer, home in zip(rig.shape.layers, cache_devices(settings, devices), strict=False)
    ]
    costs += [0] * (rig.shape.blocks - len(costs)) + [rig.shape.tied_bytes]
    for index, group, device in placed_groups(rig.shape, settings, rig.gpus, devices):
        if device != HOST:
            costs[index] += group.size
    return costs[devices.count(HOST) :]

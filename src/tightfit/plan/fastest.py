"""Among the settings that fit, choose those with the shortest turn."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tightfit.machine.link import link_bandwidth
from tightfit.machine.machine import Machine
from tightfit.plan.budget import budget_for
from tightfit.plan.choice import NEGLIGIBLE
from tightfit.plan.concessions import DRAFTS, KV_TYPE, UBATCH, VISION_ON_CPU, ConcessionRule
from tightfit.plan.layout import loaded_layers
from tightfit.plan.placement import Placer
from tightfit.plan.speed import Timing
from tightfit.plan.turn import Mix
from tightfit.settings import Settings
from tightfit.units import MiB

Values = list[dict[str, Any]]
TRADED = (UBATCH, VISION_ON_CPU, DRAFTS, KV_TYPE)
_LARGER_BATCHES = (1024, 2048, 4096)
# How much shorter a turn must be for each of these to be worth it. The estimate cannot see what
# they cost: a buffer whose size is less certain, a little precision, and slow pictures.
_FOR_EACH_DOUBLING, _FOR_A_COARSER_CACHE, _FOR_VISION_ON_CPU = 1.02, 1.03, 1.2
# Where the GPU expert cache was measured to beat whole layers; see docs/gpus.md.
_LEAST_CACHED, _LEAST_LINK, _CPU_SHARE = 0.25, link_bandwidth(4, 16), 0.9


@dataclass(frozen=True)
class Stopwatch:
    placer: Placer
    machine: Machine
    mix: Mix

    def seconds(self, placed: Settings) -> float:
        rig = self.placer.rig
        return Timing(rig, self.machine, placed, budget_for(rig, placed)).turn_seconds(self.mix)


def fastest(watch: Stopwatch, fitting: Settings, requested: Settings) -> Settings:
    """Choose the batch, drafts, KV type and projector's place together. Weights take the rest."""
    placer = watch.placer
    is_spilled = placer.dense_spilled(fitting) > 0
    caches, drafts = (
        _caches(placer, fitting, requested),
        _values(placer, DRAFTS, fitting, requested),
    )

    def lost_precision(settings: Settings) -> int:
        return caches.index({"kv_k": settings.kv_k, "kv_v": settings.kv_v})

    def cost(settings: Settings) -> float:
        return (
            watch.seconds(placer.place(settings))
            * math.pow(_FOR_EACH_DOUBLING, abs(math.log2(settings.ubatch / requested.ubatch)))
            * _FOR_A_COARSER_CACHE ** lost_precision(settings)
            * (_FOR_VISION_ON_CPU if settings.vision and not settings.vision_on_gpu else 1)
        )

    def is_sound(settings: Settings) -> bool:
        return (
            placer.fits(settings)
            and (is_spilled or not placer.dense_spilled(settings))
            and placer.place(settings).op_offload >= placer.place(fitting).op_offload
        )

    def makes_room(settings: Settings, richer: Settings) -> bool:
        before, after = placer.displaced(richer), placer.displaced(settings)
        return not is_sound(richer) or before - after > NEGLIGIBLE or before > after == 0

    def is_justified(settings: Settings) -> bool:
        """Precision and drafts go only to make room. Whether drafts pay is for `tune` to see."""
        finer = replace(settings, **caches[max(lost_precision(settings) - 1, 0)])
        richer = (finer, replace(settings, **drafts[0]))
        return all(each == settings or makes_room(settings, each) for each in richer)

    every = (
        replace(fitting, **cache, **drafting, **projector, **batch)
        for cache, drafting, projector, batch in product(
            caches,
            drafts,
            _values(placer, VISION_ON_CPU, fitting, requested) if fitting.vision else [{}],
            _batches(placer, fitting, requested),
        )
    )
    return min((each for each in every if is_sound(each) and is_justified(each)), key=cost)


def _values(placer: Placer, rule: ConcessionRule, fitting: Settings, requested: Settings) -> Values:
    """Return what is open of a rule's steps, the best first."""
    is_open = not rule.names & placer.pinned
    options = rule.options(placer.rig.shape, fitting, requested) if is_open else [fitting]
    return [{name: getattr(each, name) for name in rule.names} for each in options]


def _caches(placer: Placer, fitting: Settings, requested: Settings) -> Values:
    """q8_0 is open where weights lack room, and q4_0 only where nothing else would fit."""
    caches = _values(placer, KV_TYPE, fitting, requested)
    needed = caches.index({"kv_k": fitting.kv_k, "kv_v": fitting.kv_v})
    return caches[: max(needed, placer.displaced(fitting) > 0) + 1]


def _batches(placer: Placer, fitting: Settings, requested: Settings) -> Values:
    usual = _values(placer, UBATCH, fitting, requested)
    batches = [each for each in usual if each["ubatch"] >= fitting.ubatch]
    if "ubatch" in placer.pinned:
        return batches
    longest = min(requested.batch, fitting.context) if "batch" in placer.pinned else fitting.context
    larger = (size for size in _LARGER_BATCHES if size <= longest)
    return [*batches, *({"ubatch": size, "batch": max(size, requested.batch)} for size in larger)]


def with_gpu_expert_cache(watch: Stopwatch, settings: Settings) -> Settings:
    """Place `settings`, with a cache in place of expert layers where that is known to be faster."""
    placer, rig = watch.placer, watch.placer.rig
    placed = placer.place(settings)
    if not (
        rig.engine.gpu_expert_cache
        and [(gpu.link or 0) >= _LEAST_LINK for gpu in rig.gpus] == [True]
        and placed.cpu_moe_layers
        and not placer.pinned & {"cpu_moe_layers", "gpu_expert_cache", "tensor_overrides"}
        and not (placed.mmap or placer.dense_spilled(settings))
    ):
        return placed
    layers = loaded_layers(rig.shape, settings)
    emptied = replace(placed, cpu_moe_layers=len(layers))
    cached = replace(emptied, gpu_expert_cache=budget_for(rig, emptied).gpus[0].free // MiB * MiB)
    if rig.engine.gpu_cache_cpu_share and "gpu_cache_cpu_share" not in placer.pinned:
        cached = replace(cached, gpu_cache_cpu_share=_CPU_SHARE)
    experts = sum(layer.expert_bytes for layer in layers)
    is_proven = _LEAST_CACHED * experts <= cached.gpu_expert_cache and experts <= rig.pinnable
    if is_proven and budget_for(rig, cached).fits:
        return min(placed, cached, key=watch.seconds)
    return placed

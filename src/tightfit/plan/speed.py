"""Estimate the decoding speed, from the bytes that a token reads and attention's arithmetic."""

from itertools import pairwise

from tightfit.model.shape import Shape
from tightfit.plan.layout import HOST, layout_of
from tightfit.plan.plan import Plan, Speed

# The share of a memory's rated bandwidth that decoding reaches.
_EFFICIENCY = 0.55
# What one core gets through in a second, with our operators and with the engine's.
_BYTES_PER_CORE = {True: 8.5e9, False: 6e9}
_PRODUCTS_PER_CORE = {True: 27e9, False: 2.2e9}  # attention's multiplications
_USUAL = {"RAM": 35e9, "GPU": 200e9, "disk": 1.5e9}
# The share of experts that is cached, and the share of uses that then hit, on real routing.
_HIT_RATES = ((0.0, 0.0), (0.125, 0.65), (0.25, 0.85), (0.375, 0.9), (1.0, 1.0))
_MMAP_SLOWDOWN = 5  # page faults read far more than they need


def estimate_speed(shape: Shape, plan: Plan) -> Speed:
    machine, settings, budget = plan.machine, plan.settings, plan.budget
    layout = layout_of(shape, settings, machine.gpus)
    used = shape.experts_used / shape.experts if shape.experts else 0
    assumed: set[str] = set()

    def rate(kind: str, known: float | None) -> float:
        if not known:
            assumed.add(kind)
        return known or _USUAL[kind]

    cores = _BYTES_PER_CORE[settings.kernels] * settings.threads
    ram = min(_EFFICIENCY * rate("RAM", machine.ram_bandwidth), cores)
    rates = {HOST: ram}
    rates |= {
        index: ram if gpu.remote else _EFFICIENCY * rate("GPU", gpu.bandwidth)
        for index, gpu in enumerate(machine.gpus)
    }
    read = {device: layout.dense[device] + used * layout.experts[device] for device in rates}
    if layout.devices[-1] == HOST:
        read[HOST] += shape.tied_bytes
    in_ram = layout.experts[HOST]
    if settings.gpu_expert_cache and in_ram:
        hits = used * in_ram * _hit_rate(settings.gpu_expert_cache / in_ram)
        read[HOST], read[0] = read[HOST] - hits, read[0] + hits

    tiers = {HOST: budget.ram, **dict(enumerate(budget.gpus))}
    seconds = sum((read[device] + 2 * tiers[device].state) / rates[device] for device in rates)
    if budget.experts_on_disk:
        misses = used * in_ram * (1 - _hit_rate(1 - budget.experts_on_disk / in_ram))
        reading = misses / rate("disk", machine.disk.bandwidth)
        meanwhile = used * in_ram / ram  # the pager reads while the experts are computed
        seconds += max(reading - meanwhile, 0) if settings.paged else reading * _MMAP_SLOWDOWN
    conversations = settings.total_context / settings.context
    attention = {device: tiers[device].kv / conversations / rates[device] for device in rates}
    products = sum(
        layer.attention_products * min(layer.window or settings.context, settings.context)
        for layer, device in zip(shape.layers, layout.devices, strict=False)
        if device == HOST
    )
    computing = products / (_PRODUCTS_PER_CORE[settings.kernels] * settings.threads)
    attention[HOST] = max(attention[HOST], computing)
    return Speed(1 / seconds, 1 / (seconds + sum(attention.values())), tuple(sorted(assumed)))


def _hit_rate(cached: float) -> float:
    for (low, at_low), (high, at_high) in pairwise(_HIT_RATES):
        if cached <= high:
            return at_low + (at_high - at_low) * (cached - low) / (high - low)
    return 1.0

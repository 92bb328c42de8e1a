"""Too much on the GPU, or too little."""

from collections.abc import Iterator
from dataclasses import replace

from tightfit.doctor.finding import Finding, Severity
from tightfit.doctor.outcome import PLACEMENT, budget_of
from tightfit.doctor.rules.case import Case
from tightfit.goal import Goal
from tightfit.plan.layout import HOST, layout_of
from tightfit.plan.overrun import desktop_gives_up
from tightfit.plan.rig import Rig, vram_capacities
from tightfit.plan.vram import fill_gpus
from tightfit.settings import Settings
from tightfit.units import MiB, format_size

_WORTH_MOVING = 768 * MiB
# What a long prompt adds, as a share of the compute buffers. With about 190 MiB to spare, an
# RTX 3060 Ti spilled beside 1,010 MiB of them, and a P2000 did not beside 418 MiB.
_GROWTH = 0.25
_WORTH_A_SLOT = 512 * MiB


def vram_overflow(case: Case) -> Iterator[Finding]:
    rig, budget = case.outcome.rig, case.outcome.budget
    if not (rig and budget):
        return
    safe = vram_capacities(replace(case.machine, gpus=rig.gpus), Goal())
    for gpu, tier, room in zip(rig.gpus, budget.gpus, safe, strict=True):
        if tier.used <= room:
            continue
        need = f"An estimated {format_size(tier.used)} go on the {gpu.name}"
        parts = f"weights {format_size(tier.weights)}, KV cache {format_size(tier.kv)}"
        parts += f", vision {format_size(tier.vision)}" * bool(tier.vision)
        parts += f", drafts {format_size(tier.draft)}" * bool(tier.draft)
        on_windows = case.machine.is_on_windows
        if (spare := tier.free + desktop_gives_up(case.machine, gpu)) >= 0:
            rest = (
                f"leaves {format_size(tier.free)}"
                if tier.free >= 0
                else f"fits only if the desktop gives up {format_size(-tier.free)}"
            )
            message = (
                f"{need}, which {rest}. A long prompt, a picture or a newer build can take more."
                + " If prompts turn ten times slower, it has spilled into RAM." * on_windows
            )
            if spare < tier.compute * _GROWTH:
                effect = "spill into RAM" if on_windows else "run out of memory"
                message = f"{need}, which {rest}. A long prompt is likely to {effect}"
                message += ", and then runs ten times slower." if on_windows else "."
                yield Finding(
                    "vram-tight", "warning", message, _advice(case, rig), harmful=PLACEMENT
                )
            else:
                yield Finding("vram-tight", "info", message, _advice(case, rig))
            continue
        effect = (
            "Windows spills the rest into RAM without a message, and prompts get ten times slower."
            if on_windows
            else "It runs out of memory, at the start or during a long prompt."
        )
        if (placed := case.written(*PLACEMENT)) and case.launch.fits_itself:
            effect += f" llama.cpp's own fit moves no weights beside {placed}."
        # What other programs take may change. The card's size does not.
        severity: Severity = "error" if tier.used > gpu.vram else "warning"
        yield Finding(
            "vram-overflow",
            severity,
            f"{need} ({parts}): {format_size(-tier.free)} more than the "
            f"{format_size(tier.capacity)} that are free. {effect}",
            _advice(case, rig),
            harmful=(*PLACEMENT, "gpu_expert_cache"),
        )


def vram_unused(case: Case) -> Iterator[Finding]:
    rig, budget = case.outcome.rig, case.outcome.budget
    if not (rig and budget and rig.gpus and case.launch.pins.keys() & set(PLACEMENT)):
        return
    rewrite = _refilled(case, rig)
    gain = _in_ram(rig, case.settings) - _in_ram(rig, rewrite)
    if gain >= _WORTH_MOVING and not budget.vram_shortfall:
        used, free = (sum(getattr(tier, part) for tier in budget.gpus) for part in ("used", "free"))
        yield Finding(
            "vram-unused",
            "warning",
            f"An estimated {format_size(used)} of VRAM are used and {format_size(free)} are left, "
            f"which could hold {format_size(gain)} more of the "
            f"{'experts' if rig.shape.experts else 'weights'}.",
            _advice(case, rig),
            harmful=PLACEMENT,
        )


def default_slots(case: Case) -> Iterator[Finding]:
    rig, budget, settings = case.outcome.rig, case.outcome.budget, case.settings
    if not (rig and budget) or "slots" in case.launch.pins:
        return
    alone = budget_of(rig, replace(settings, slots=1))
    cost = sum(four.used - one.used for four, one in zip(budget.gpus, alone.gpus, strict=True))
    if cost >= _WORTH_A_SLOT and (budget.vram_shortfall or _in_ram(rig, settings)):
        yield Finding(
            "default-slots",
            "warning",
            f"Without -np there are {settings.slots} slots, each with its own state. They take an "
            f"estimated {format_size(cost)} of VRAM that weights could have.",
            "Add -np 1, unless several conversations run at once.",
        )


def _in_ram(rig: Rig, settings: Settings) -> int:
    layout = layout_of(rig.shape, replace(settings, tensor_split=()), rig.gpus)
    return layout.dense[HOST] + layout.experts[HOST]


def _refilled(case: Case, rig: Rig) -> Settings:
    """As the planner would place the weights, with the script's other settings."""
    safe = replace(rig, vram=vram_capacities(replace(case.machine, gpus=rig.gpus), Goal()))
    unplaced = replace(
        case.settings,
        context=case.outcome.allocated_context or case.settings.context,
        vision=rig.shape.projector_bytes > 0,
        **{name: getattr(Settings(), name) for name in PLACEMENT},
    )
    return fill_gpus(safe, unplaced, frozenset({"op_offload"}))


def _advice(case: Case, rig: Rig) -> str:
    placed = _refilled(case, rig)
    if budget_of(rig, placed).vram_shortfall or not placed.gpu_layers:
        return "Use a shorter context, a q8_0 KV cache or a smaller -ub."
    flags = f"-ngl {placed.gpu_layers}"
    flags += f" --n-cpu-moe {placed.cpu_moe_layers}" * bool(placed.cpu_moe_layers)
    flags += f" --n-cpu-ffn {placed.cpu_ffn_layers}" * bool(placed.cpu_ffn_layers)
    flags += f" -ts {','.join(map(str, placed.tensor_split))}" * bool(placed.tensor_split)
    return f"Place the weights with {flags} instead, or leave that to tightfit."


RULES = (vram_overflow, vram_unused, default_slots)

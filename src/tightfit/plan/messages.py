"""What a plan has to tell the user, beyond its figures."""

from collections.abc import Iterator
from dataclasses import replace

from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.model.shape import Shape
from tightfit.parsers import flag_in
from tightfit.plan.plan import RAM, Capabilities, Plan
from tightfit.plan.rig import vram_capacities
from tightfit.settings import KNOBS, as_flags
from tightfit.units import MiB, format_size

_SLOW_DISK = 300e6


def explain_shortfall(plan: Plan, goal: Goal) -> str:
    budget, settings = plan.budget, plan.settings
    lines = []
    for device, tier in plan.tiers.items():
        if tier.free < 0:
            where = "RAM" if tier is budget.ram else f"VRAM on {device}"
            lines.append(
                f"Even with every concession, {settings.context:,} tokens of context need "
                f"{format_size(tier.used)} of {where}: {-(tier.free // MiB):,} MiB more than "
                f"the {format_size(tier.capacity)} it may use. Of that, "
                f"{format_size(tier.weights)} are weights that must stay there, and "
                f"{format_size(tier.kv)} the KV cache at {settings.kv_k}."
            )
    lines += _what_fits(plan)
    ways = []
    if budget.ram_shortfall:
        limited = goal.ram and budget.ram.capacity in (goal.ram, goal.room and goal.room.ram)
        needed = -(-((goal.ram or 0) - budget.ram.free) // MiB)
        ways.append(f"raise --ram to {needed}M" if limited else _more_ram(plan.machine))
    if budget.vram_shortfall:
        ways.append(_more_vram(plan, goal))
    if not plan.nearest:
        ways.append("use a smaller model or quantisation")
    lines.append(f"{'Or' if plan.nearest else 'To make it fit,'} {', or '.join(ways)}.")
    lines.append("If you know that it runs, --force starts it anyway.")
    return "\n".join(lines)


def overrun_warning(plan: Plan) -> Iterator[str]:
    """Yield the warning for a plan that starts with more memory than the planner would take."""
    if plan.budget.fits:
        return
    over = " and ".join(
        f"{-(tier.free // MiB):,} MiB more {RAM if device == RAM else f'VRAM on {device}'}"
        for device, tier in plan.tiers.items()
        if tier.free < 0
    )
    lack = "than fits, and start only because of --force" if plan.is_forced else "than is safe"
    spills = plan.budget.vram_shortfall and plan.machine.is_on_windows
    risk = (
        "If prompts turn ten times slower, the card has spilled into RAM."
        if spills
        else "The engine may run out of memory, at the start or in a long prompt."
    )
    yield " ".join(
        [f"Warning: these settings take an estimated {over} {lack}.", risk, *_what_fits(plan)]
    )


def _what_fits(plan: Plan) -> list[str]:
    return [f"It fits with {'; or with '.join(map(as_flags, plan.nearest))}."] * bool(plan.nearest)


def _more_vram(plan: Plan, goal: Goal) -> str:
    """A higher --vram helps only while the cards have more to give."""
    limited, free = (
        sum(vram_capacities(plan.machine, each)) for each in (goal, replace(goal, vram=None))
    )
    closing = "close programs that use the GPU"
    if limited == free:
        return closing
    if limited + plan.budget.vram_shortfall > free:
        return f"leave out --vram and {closing}"
    return f"raise --vram to {-(-((goal.vram or 0) + plan.budget.vram_shortfall) // MiB)}M"


def _more_ram(machine: Machine) -> str:
    if machine.in_container:
        return "raise the container's memory limit"
    if machine.os == "wsl2":
        return "raise `memory=` in %UserProfile%\\.wslconfig, which caps WSL2"
    return "close other programs"


def notices(shape: Shape, plan: Plan, goal: Goal, engine: Capabilities) -> Iterator[str]:
    settings, budget = plan.settings, plan.budget
    yield from overrun_warning(plan)
    if not (shape.known or budget.measured or settings.pooling):
        yield (
            "tightfit does not know this architecture, so its cache sizes may be off. "
            "`tightfit plan --check` asks the engine."
        )
    if goal.ram and min(goal.ram, goal.room.ram if goal.room else goal.ram) > budget.ram.capacity:
        yield (
            f"--ram allows {format_size(goal.ram)}, but only {format_size(budget.ram.capacity)} "
            "can be spared now, so the plan uses that."
        )
    vram = sum(tier.capacity for tier in budget.gpus)
    if goal.vram and 0 < vram < min(goal.vram, goal.room.vram if goal.room else goal.vram):
        yield f"--vram allows {format_size(goal.vram)}, but only {format_size(vram)} can be used."
    if budget.gpus and not any(tier.used for tier in budget.gpus):
        yield "Nothing is put on the GPU."
    if not budget.gpus and (settings.gpu_layers or goal.vram):
        yield "The engine has no GPU to use, so everything runs on the CPU."
    in_ram = (
        settings.cpu_moe_layers
        or settings.cpu_ffn_layers
        or settings.gpu_layers <= len(shape.layers)
    )
    if in_ram and not (settings.op_offload or {"op_offload", "draft_devices"} & {*goal.pinned}):
        yield "There is no VRAM to copy weights into, so the CPU reads prompts for those in RAM."
    if budget.gpus and settings.kv_k != settings.kv_v:
        yield "With unequal K and V types, most GPU builds compute attention on the CPU."
    if settings.context > shape.trained_context:
        yield (
            f"The model was trained for {shape.trained_context:,} tokens. YaRN stretches that to "
            f"{settings.context:,}, at some cost in quality at every length."
        )
    asked = goal.pinned.get("context") or goal.total_context or 0
    if settings.pooling and asked > settings.context:
        yield f"This model takes at most {settings.context:,} tokens, so that is its context."
    elif goal.total_context is not None and settings.total_context > settings.context:
        yield (
            f"-c is split among {settings.slots} slots, so each conversation gets "
            f"{settings.context:,} tokens. --context sets what each one gets."
        )
    if goal.pinned.get("gpu_cache_cpu_share") and not settings.gpu_cache_cpu_share:
        yield "--moe-cache-cpu-share is not used, since this engine lacks it."
    elif settings.gpu_cache_cpu_share and not settings.gpu_expert_cache:
        yield "--moe-cache-cpu-share does nothing without --moe-cache-mib."
    if settings.engine_args:
        flags = " ".join(filter(None, map(flag_in, settings.engine_args))) or "what follows --"
        yield f"llama-server gets {flags} unchanged. The plan does not count what that changes."
    if settings.image_min_tokens or settings.image_max_tokens:
        yield (
            "The plan counts the same room for pictures, whatever their number of tokens."
            if settings.vision
            else "No vision projector is loaded, so the limits on pictures do nothing."
        )
    yield from _unused_flags(shape, plan, goal)
    wants_pager = goal.pager and (budget.experts_on_disk or "expert_cache" in goal.pinned)
    if engine.no_pager and wants_pager:
        yield f"Running on plain mmap, without the pager: {engine.no_pager}."
    wants_kernels = goal.pinned.get("kernels", True) and (budget.ram.kv or in_ram)
    if engine.no_kernels and wants_kernels:
        yield f"Running without tightfit's CPU operators: {engine.no_kernels}."
    if budget.experts_on_disk:
        yield from _disk_notices(plan, goal)


def _unused_flags(shape: Shape, plan: Plan, goal: Goal) -> Iterator[str]:
    settings = plan.settings

    def given(*names: str) -> str:
        return " and ".join(KNOBS[name].flags[-1] for name in names if name in goal.pinned)

    places = "draft_gpu_layers", "draft_devices"
    others = "draft_model", "draft_kv_k", "draft_kv_v", "fewest_draft_tokens", "draft_min_p"
    if not settings.draft_tokens and (flags := given(*others, *places)):
        yield f"Neither a draft model nor MTP is used, so nothing comes of {flags}."
    elif settings.mtp_tokens and not shape.draft_file and (flags := given(*places)):
        yield f"This model's MTP block lies with its last layer, so nothing comes of {flags}."
    elif len(settings.draft_devices) > 1:
        yield f"A draft is kept on one GPU, so it gets {settings.draft_devices[0]}."
    if settings.main_gpu and settings.split_mode not in ("none", "row"):
        yield "As in llama.cpp, -mg needs `-sm none` or `-sm row`, and does nothing here."
    if settings.split_mode in ("row", "tensor") and len(plan.for_the_engine()[1]) < 2:
        yield f"-sm {settings.split_mode} does nothing with fewer than two GPUs."
    if settings.swa_full and not any(layer.window for layer in shape.layers):
        yield "--swa-full does nothing, since this model has no sliding window."


def _disk_notices(plan: Plan, goal: Goal) -> Iterator[str]:
    beyond = " It also caches as much of the file as it likes, beyond --ram." if goal.ram else ""
    if not plan.settings.paged:
        yield f"Without the pager the OS pages the experts, several times slower.{beyond}"
    disk = plan.machine.disk
    if disk.remote:
        yield (
            f"Experts are read all the time, and the model is on a slow kind of file system "
            f"({disk.filesystem}). Move it to a local SSD; under WSL2, out of /mnt."
        )
    elif disk.bandwidth and disk.bandwidth < _SLOW_DISK:
        yield (
            f"Experts are read all the time, and the model's disk reads only "
            f"{disk.bandwidth / 1e6:,.0f} MB/s. An SSD would be faster."
        )

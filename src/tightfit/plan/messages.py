"""What a plan has to tell the user, beyond its figures."""

from collections.abc import Iterator

from tightfit.machine.machine import Machine
from tightfit.model.shape import Shape
from tightfit.plan.plan import Budget, Capabilities
from tightfit.settings import Goal, Settings
from tightfit.units import MiB, format_size

_SLOW_DISK = 300e6


def explain_shortfall(
    closest: Settings, budget: Budget, machine: Machine, goal: Goal, longest: int | None
) -> str:
    ram = budget.ram
    ways = []
    if longest:
        ways.append(f"use --context {longest}, the longest that fits")
    if "expert_cache" in goal.pinned:
        ways.append("leave out --expert-cache")
    if goal.pinned.get("repack"):
        ways.append("leave out --repack")
    if goal.ram == ram.capacity:
        ways.append(f"raise --ram to {-(-ram.used // MiB)}M")
    else:
        ways.append(_more_ram(machine))
    if not longest:
        ways.append("use a smaller model or quantisation")
    advice = "; or ".join(ways)
    return (
        f"With {closest.context:,} tokens of context, this needs {format_size(ram.used)} of RAM, "
        f"{format_size(budget.shortfall)} more than the {format_size(ram.capacity)} it may use. "
        f"Of that, {format_size(ram.weights)} are weights that must stay in RAM, and "
        f"{format_size(ram.kv)} the KV cache at {closest.kv_k}.\n"
        f"{advice[0].upper()}{advice[1:]}."
    )


def _more_ram(machine: Machine) -> str:
    if machine.in_container:
        return "raise the container's memory limit"
    if machine.os == "wsl2":
        return "raise `memory=` in %UserProfile%\\.wslconfig, which caps WSL2"
    return "close other programs"


def notices(
    shape: Shape,
    settings: Settings,
    budget: Budget,
    machine: Machine,
    goal: Goal,
    engine: Capabilities,
) -> Iterator[str]:
    if not shape.known:
        yield "tightfit does not know this architecture, so its cache sizes may be off."
    if goal.ram and goal.ram > budget.ram.capacity:
        yield (
            f"--ram allows {format_size(goal.ram)}, but only {format_size(budget.ram.capacity)} "
            "can be spared now, so the plan uses that."
        )
    if settings.context > shape.trained_context:
        yield (
            f"The model was trained for {shape.trained_context:,} tokens. YaRN stretches that to "
            f"{settings.context:,}, at some cost in quality at every length."
        )
    if goal.total_context is not None and settings.total_context > settings.context:
        yield (
            f"-c is split among {settings.slots} slots, so each conversation gets "
            f"{settings.context:,} tokens. --context sets what each one gets."
        )
    wants_pager = goal.pager and (budget.experts_on_disk or "expert_cache" in goal.pinned)
    if engine.no_pager and wants_pager:
        yield f"Running on plain mmap, without the pager: {engine.no_pager}."
    if budget.experts_on_disk:
        yield from _disk_notices(settings, machine, goal)


def _disk_notices(settings: Settings, machine: Machine, goal: Goal) -> Iterator[str]:
    if not settings.paged:
        yield "Without the pager the OS pages the experts, several times slower." + (
            " It also caches as much of the file as it likes, beyond --ram." if goal.ram else ""
        )
    disk = machine.disk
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

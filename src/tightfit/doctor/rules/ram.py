"""What does not fit in RAM, and what the system then does."""

from collections.abc import Iterator

from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import UNLIMITED
from tightfit.doctor.rules.case import Case
from tightfit.knob import Group
from tightfit.plan.plan import Tier
from tightfit.settings import members
from tightfit.units import format_size

_CACHES = members(Group.RAM_CACHES)
_PAGER = "tightfit's pager keeps the hot experts in RAM and reads the cold ones from the file."


def unlimited_prompt_cache(case: Case) -> Iterator[Finding]:
    if case.settings.prompt_cache == UNLIMITED:
        yield Finding(
            "ram-overflow",
            "warning",
            "With --cache-ram -1 the prompt cache has no limit. It keeps every conversation, "
            "until the system swaps or kills the server.",
            "Give --cache-ram a size in MiB. tightfit sizes it from the RAM that is spare.",
            harmful=("prompt_cache",),
        )


def ram_overflow(case: Case) -> Iterator[Finding]:
    if not (budget := case.outcome.budget) or budget.ram.free + budget.ram.repack >= 0:
        return
    ram, at_start = budget.ram, _at_start(budget.ram)
    # Mapped weights can be dropped and read again. Repacking, on a CPU, makes private copies.
    droppable = case.launch.load_mode in ("auto", "mmap") and (
        bool(budget.gpus) or not case.settings.repack
    )
    available = f"the {format_size(ram.capacity)} available"
    if case.launch.invocation.memory_cap == ram.capacity:
        available += " under the memory cap that the script sets"
    elif case.machine.os == "wsl2":
        available += " under WSL2's cap, which `memory=` in .wslconfig raises"
    if at_start > ram.capacity:
        effect = (
            "The system reads weights from disk again and again, in small pages."
            if droppable
            else "The system swaps, or kills the server."
        )
        has_experts = case.outcome.rig and case.outcome.rig.shape.experts
        yield Finding(
            "ram-overflow",
            "warning" if droppable else "error",
            f"It needs an estimated {format_size(at_start)} of RAM, "
            f"{format_size(at_start - ram.capacity)} more than {available}. {effect}",
            _PAGER if has_experts else "Use a smaller quantisation or a shorter context.",
            harmful=("repack", *_CACHES),
        )
        return
    fatal = ram.used - ram.repack - ram.weights * droppable > ram.capacity
    yield Finding(
        "ram-overflow" if fatal else "caches-crowd-ram",
        "warning" if fatal else "info",
        f"It starts in an estimated {format_size(at_start)} of RAM. The prompt cache can add "
        f"{format_size(ram.prompt_cache)} and checkpoints {format_size(ram.checkpoints)}, which "
        f"passes {available}: after some turns "
        + ("it may be killed." if fatal else "they push weights out, and it slows."),
        "Lower --cache-ram and --ctx-checkpoints. tightfit sizes both from the RAM that is spare.",
        harmful=_CACHES,
    )


def swap_as_tier(case: Case) -> Iterator[Finding]:
    budget, others = case.outcome.budget, case.launch.others
    if case.launch.load_mode not in ("none", "dio"):
        return
    # --no-mmap with the experts in RAM is the forums' recipe for a tier, and is named even while
    # they fit. --load-mode none is how a plan that fits is written.
    recipe = "--no-mmap" in others and case.keeps_experts_in_ram
    if budget:
        crowded = recipe and budget.ram.weights > budget.ram.capacity // 2
        if not (crowded or _at_start(budget.ram) > budget.ram.capacity):
            return
    elif not recipe:
        return
    weights = f"{format_size(budget.ram.weights)} of weights" if budget else "the experts"
    swap = "the page file" if case.machine.os == "windows" else "swap"
    flags = [flag for flag in ("--no-mmap", "--direct-io", "--load-mode") if flag in others]
    yield Finding(
        "swap-as-tier",
        "warning",
        f"{case.written(*flags)} copies {weights} into private memory. That makes no hot and cold "
        f"tier: whenever RAM is short, the system writes a second copy to {swap} and reads it "
        "back in small pages.",
        f"{_PAGER} Set its size with --ram or --expert-cache.",
        harmful=tuple(flags),
    )


def _at_start(ram: Tier) -> int:
    return ram.used - ram.prompt_cache - ram.checkpoints - ram.repack


RULES = (unlimited_prompt_cache, ram_overflow, swap_as_tier)

"""Ask for less after an engine has run out of RAM, VRAM or pinned memory."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tightfit.engine.failures import EngineFailure
from tightfit.goal import Goal
from tightfit.model.shape import shape_of
from tightfit.plan.expert_cache import smallest_expert_cache
from tightfit.plan.plan import PINNED, RAM, Plan
from tightfit.plan.rig import pinnable
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.survey import survey
from tightfit.units import MiB, format_size

MOST_REPLANS = 3
OUT_OF_MEMORY = {"out-of-vram": "VRAM", "out-of-ram": RAM, "killed": RAM}
# What is left of a device's load after its first, second and third failure.
_KEPT = (0.9, 0.8, 0.6)
# Other programs pin memory too, and the limit in WSL2 is lower by an unknown amount.
_NEAR_PINNED_LIMIT = {"windows": 0.8, "wsl2": 0.25}
# From native/cache/pool.cpp. Only Windows tells what is left.
_REFUSED_POOL = re.compile(r"refused \d+ MiB for weights(?:, with (\d+) MiB left to commit)?")


def with_smaller_pool(
    attempt: Attempt, failure: EngineFailure, say: Callable[[str], None]
) -> Attempt | None:
    """Return None unless the system refused the pool, and a smaller one would serve."""
    settings = attempt.plan.settings
    if shrunk := _shrunk(attempt, failure):
        sizes = format_size(settings.expert_cache), format_size(shrunk.plan.settings.expert_cache)
        is_windows = attempt.plan.machine.os == "windows"
        say(
            f"The system refused the memory for an expert cache of {sizes[0]}. Starting with "
            f"{sizes[1]}, so more experts come from disk. To keep the full size, close other "
            f"programs or {'enlarge the page file' if is_windows else 'raise the memory limit'}."
        )
    return shrunk


def with_less_memory(
    attempt: Attempt, failure: EngineFailure, log: Sequence[str], say: Callable[[str], None]
) -> Attempt:
    """Raises `failure` if memory was not its cause, or if asking for less has not helped."""
    settings = attempt.plan.settings
    if _has_pinned_too_much(attempt.goal, attempt.plan, failure, log):
        say(
            "The engine ran out of memory, probably at Windows' limit on pinned RAM. Starting it "
            "without pinning, so prompts are read more slowly."
        )
        goal = _unpinned(attempt.goal)
        return replace(attempt, goal=goal, plan=attempt.survey.plan(goal))
    if failure.code in OUT_OF_MEMORY and attempt.replans < MOST_REPLANS:
        smaller = _replanned(attempt, _exhausted(attempt.plan, failure, log))
        if smaller.plan.fits and smaller.plan.settings != settings:
            say(
                f"The engine ran out of {OUT_OF_MEMORY[failure.code]}. Planning again with less "
                f"({smaller.replans} of {MOST_REPLANS})."
            )
            return smaller
        if smaller.plan.problem:
            raise EngineFailure(failure.code, f"{failure}\n{smaller.plan.problem}")
    raise failure


def lacks_memory(failure: EngineFailure) -> bool:
    return failure.code in OUT_OF_MEMORY or bool(_REFUSED_POOL.search(failure.evidence))


def after_running_out(goal: Goal, plan: Plan, failure: EngineFailure, log: Sequence[str]) -> Goal:
    """For an engine that ended while serving. Anyone can kill one, so that proves nothing."""
    if failure.code not in ("out-of-vram", "out-of-ram"):
        return goal
    if _has_pinned_too_much(goal, plan, failure, log):
        return _unpinned(goal)
    return _lowered(goal, plan, _exhausted(plan, failure, log), _KEPT[0])


def _has_pinned_too_much(
    goal: Goal, plan: Plan, failure: EngineFailure, log: Sequence[str]
) -> bool:
    """The engine pins weights until Windows refuses, and CUDA then reports any lack as VRAM."""
    if failure.code != "out-of-vram" or PINNED in goal.ceilings:
        return False
    machine = plan.machine
    near_limit = _NEAR_PINNED_LIMIT.get(machine.os, math.inf) * pinnable(machine, goal)
    return (
        any(gpu.backend in ("CUDA", "ROCm") for gpu in machine.gpus)
        and not (plan.settings.mmap or _blamed(log))
        and plan.budget.ram.weights > near_limit
    )


def _unpinned(goal: Goal) -> Goal:
    return replace(goal, ceilings={**goal.ceilings, PINNED: 0})


def _blamed(log: Sequence[str]) -> list[str]:
    return re.findall(r"to allocate (\w+\d) buffer", "\n".join(log))


def _exhausted(plan: Plan, failure: EngineFailure, log: Sequence[str]) -> list[str]:
    """The device that the log blames; if it blames none, all that it could be."""
    if OUT_OF_MEMORY[failure.code] == RAM:
        return [RAM]
    gpus = [gpu.device for gpu in plan.machine.gpus if not gpu.remote]
    return [device for device in gpus if device in _blamed(log)] or list(plan.tiers)[:-1]


def _shrunk(attempt: Attempt, failure: EngineFailure) -> Attempt | None:
    plan, goal, pool = attempt.plan, attempt.goal, attempt.plan.settings.expert_cache
    if not (refusal := _REFUSED_POOL.search(failure.evidence)):
        return None
    # The engine commits the rest later, and Windows also backs a card's memory with its own.
    cards = zip(plan.machine.gpus, plan.budget.gpus, strict=True)
    rest = plan.budget.ram.used - pool + sum(tier.used for gpu, tier in cards if not gpu.remote)
    room = int(refusal[1]) * MiB - rest if refusal[1] else pool
    smaller = (room if room < _KEPT[0] * pool else pool // 2) // MiB * MiB
    smaller = max(smaller, smallest_expert_cache(shape_of(attempt.survey.model), plan.settings))
    if "expert_cache" in goal.pinned:
        goal = replace(goal, pinned={**goal.pinned, "expert_cache": smaller})
    else:
        goal = replace(goal, ceilings={**goal.ceilings, RAM: plan.budget.ram.used - pool + smaller})
    plan = attempt.survey.plan(goal)
    has_shrunk = plan.fits and 0 < plan.settings.expert_cache < pool
    return replace(attempt, goal=goal, plan=plan) if has_shrunk else None


def _replanned(attempt: Attempt, devices: Sequence[str]) -> Attempt:
    """Measure again, since another program may have taken the memory; and ask for less anyway."""
    before = attempt.survey
    fresh = survey(before.model, attempt.goal, before.setup)
    if reason := before.description.capabilities.no_pager:
        fresh = fresh.without_library(reason)
    goal = _lowered(attempt.goal, attempt.plan, devices, _KEPT[attempt.replans])
    return Attempt(fresh, goal, fresh.plan(goal), attempt.environment, attempt.replans + 1)


def _lowered(goal: Goal, plan: Plan, devices: Sequence[str], kept: float) -> Goal:
    ceilings = dict(goal.ceilings)
    for device in devices:
        tier = plan.tiers[device]
        ceilings[device] = int((tier.used - tier.prompt_cache - tier.checkpoints) * kept)
    return replace(goal, ceilings=ceilings)

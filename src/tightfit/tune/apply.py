"""Use a stored profile, while what it was measured on still holds."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightfit.measure import facts
from tightfit.plan.plan import Plan
from tightfit.plan.wishes import pinned_names
from tightfit.runtime.relaunch import keeping
from tightfit.runtime.survey import Survey
from tightfit.settings import KNOBS, Goal, as_flags
from tightfit.tune.candidates import (
    DRAFTS,
    GPU_CACHE,
    MARGIN,
    PLACEMENT,
    QUALITY,
    Candidates,
    values_of,
    vram_used,
    with_quality_of,
)
from tightfit.tune.profile import Profile, stored_profiles
from tightfit.tune.trial import Candidate
from tightfit.units import MiB, format_size

Say = Callable[[str], None]
_SAME_SIZE = 0.03  # the OS's figure for the same memory differs from boot to boot
_SAME_VRAM = 64 * MiB
_LIMITING = (*PLACEMENT, "tensor_overrides", "expert_cache")
_TOGETHER = ({"threads", "batch_threads"}, {"ubatch", "batch"}, set(DRAFTS))


def limits_of(goal: Goal) -> dict[str, Any]:
    """By flag. What is fastest under these says little about what is without them."""
    limits = {KNOBS[n].flags[0]: str(goal.pinned[n]) for n in _LIMITING if n in goal.pinned}
    ceilings = {"--ram": goal.ram, "--vram": goal.vram}
    limits |= {flag: f"{size // MiB}M" for flag, size in ceilings.items() if size is not None}
    return limits | ({} if goal.pager else {"--no-pager": ""})


def profiles_of(survey: Survey, say: Say) -> list[tuple[Path, Profile]]:
    """The newest first. A file that was moved keeps its profiles."""
    stored = list(stored_profiles(say))
    if not (stored and survey.model.path.exists()):
        return []
    digest, place = facts.model_facts(survey)["digest"], place_of(survey)
    own = [
        each for each in stored if place == each[1].path or digest == each[1].model.get("digest")
    ]
    return sorted(own, key=lambda each: each[1].time, reverse=True)


def place_of(survey: Survey) -> str:
    return os.path.normcase(survey.model.path.resolve())


def profile_terms(candidates: Candidates, winner: Candidate) -> dict[str, Any]:
    """The fields by which a profile is matched and applied."""
    goal, changes = candidates.goal, dict(winner)
    if MARGIN in changes:
        changes[MARGIN] = candidates.vram_left(winner)
    again = Candidates(candidates.survey, goal, candidates.start).plan(changes)
    return {
        "limits": limits_of(goal),
        "quality": values_of(candidates.start.settings, QUALITY),
        "context_given": "context" in pinned_names(goal),
        "changes": changes,
        "planned_vram": vram_used(again or candidates.start),
    }


def tuned_goal(survey: Survey, goal: Goal, say: Say) -> Goal:
    """`goal` itself if no profile changes it."""
    profiles = [profile for _, profile in profiles_of(survey, say)]
    if not (profiles and (plan := survey.plan(goal)).fits):
        return goal
    quality, limits, reasons = values_of(plan.settings, QUALITY), limits_of(goal), []
    for profile in sorted(
        profiles, key=lambda each: (each.limits != limits, each.quality != quality)
    ):
        reason = _changed(profile, survey)
        if not reason and profile.limits != limits:
            flags = " ".join(f"{flag} {value}".strip() for flag, value in profile.limits.items())
            reason = f"it was measured with {flags or 'no ' + ' and no '.join(limits)}"
        if not reason and (tuned := _applied(profile, survey, goal, plan, say)):
            return tuned
        reasons.append(reason or "the memory that it needs is no longer free")
    say(f"The tuned profile is not used: {reasons[0]}. `tightfit tune` measures again.")
    return goal


def _changed(profile: Profile, survey: Survey) -> str | None:
    if profile.model.get("digest") != facts.model_facts(survey)["digest"]:
        return "the model's file has changed"
    if profile.engine != facts.engine_facts(survey):
        return (
            f"it was measured on another engine, {' for '.join(map(str, profile.engine.values()))}"
        )
    same = _alike(profile.machine, facts.machine_facts(survey.machine))
    return None if same else "the hardware has changed"


def _alike(then: Any, now: Any) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return all(_alike(value, now.get(name)) for name, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_alike, then, now))
    if isinstance(then, int) and isinstance(now, int):
        return abs(then - now) <= _SAME_SIZE * then
    return bool(then == now)


def _applied(profile: Profile, survey: Survey, goal: Goal, plan: Plan, say: Say) -> Goal | None:
    """The weights are placed anew, with the margin that the trials found."""
    pinned = pinned_names(goal)
    aside = pinned.union(*(group for group in _TOGETHER if group & pinned))
    changes = {name: value for name, value in profile.changes.items() if name not in aside}
    if MARGIN in changes and (kept := _with_its_quality(profile, survey, goal)):
        goal, plan = kept, survey.plan(kept)
    quality = values_of(plan.settings, QUALITY)
    message = f"Using the profile tuned for {profile.mix}"
    if profile.quality != quality:
        changes.pop(MARGIN, None)  # the planner's error is another there
        message += f" with {_differences(profile, quality)}"
    candidates = Candidates(survey, goal, plan)
    tuned = None
    with suppress(TypeError, ValueError):  # of a file that was edited
        tuned = candidates.plan(changes)
    if not tuned or _is_squeezed(profile, tuned, plan):
        return None
    say(f"{message} ({profile.confirmed}).")
    if (
        profile.quality == quality
        and abs(more := vram_used(tuned) - profile.planned_vram) > _SAME_VRAM
    ):
        say(
            f"Its placement is dropped for one with {format_size(abs(more))} "
            f"{'more' if more > 0 else 'less'} in VRAM, which suits what is free now. That one has "
            "not been tried at depth."
        )
    if not changes:
        return goal
    pins = {
        name: value for name, value in candidates.pins(changes).items() if name not in PLACEMENT
    }
    if GPU_CACHE in changes:
        pins |= values_of(tuned.settings, PLACEMENT)
    return replace(with_quality_of(plan.settings, goal, pins), vram_margin=changes.get(MARGIN))


def _with_its_quality(profile: Profile, survey: Survey, goal: Goal) -> Goal | None:
    """The planner's context and cache type follow the free memory, which moves by the hour."""
    if profile.context_given and "context" not in pinned_names(goal):
        return None
    names = ["kv_k", "kv_v", *["context"] * (goal.total_context is None)]
    return keeping(survey, goal, {name: profile.quality.get(name) for name in names})


def _is_squeezed(profile: Profile, tuned: Plan, plain: Plan) -> bool:
    """Whether, in less VRAM than they had, its settings now push dense weights off the card."""
    spills = [any(c.code == "dense-on-cpu" for c in plan.concessions) for plan in (tuned, plain)]
    return spills == [True, False] and vram_used(tuned) < profile.planned_vram - _SAME_VRAM


def _differences(profile: Profile, quality: dict[str, Any]) -> str:
    other = {name: value for name, value in profile.quality.items() if quality.get(name) != value}
    vision = ["vision on" if other.pop("vision") else "vision off"] if "vision" in other else []
    return " ".join([as_flags(other), *vision]).strip()

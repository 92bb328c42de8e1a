"""Add a stored profile's changes to a goal."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from tightfit.goal import Goal
from tightfit.knob import Affects, Group
from tightfit.plan.defaults import pinned_names
from tightfit.plan.plan import Plan
from tightfit.plan.turn import MIXES
from tightfit.runtime.continuity import keeping
from tightfit.runtime.profiles.candidates import (
    CPU_SHARE,
    GPU_CACHE,
    MARGIN,
    PLACEMENT,
    QUALITY,
    Candidates,
    values_of,
    vram_used,
    with_quality_of,
)
from tightfit.runtime.profiles.matching import Say, limits_of, profiles_of, what_changed
from tightfit.runtime.profiles.profile import Profile
from tightfit.runtime.survey import Survey
from tightfit.settings import affecting, as_flags, members, with_groups
from tightfit.units import MiB, format_size

_SAME_VRAM = 64 * MiB


def tuned_goal(survey: Survey, goal: Goal, say: Say) -> Goal:
    """`goal` itself if no profile changes it."""
    profiles = [profile for _, profile in profiles_of(survey, say)]
    if not (profiles and (plan := survey.plan(goal)).fits):
        return goal
    quality, limits, reasons = values_of(plan.settings, QUALITY), limits_of(goal), []
    for profile in sorted(
        profiles, key=lambda each: (each.limits != limits, each.quality != quality)
    ):
        reason = what_changed(profile, survey, goal)
        if not reason and (tuned := _applied(profile, survey, goal, plan, say)):
            return tuned
        reasons.append(reason or "the memory that it needs is no longer free")
    say(f"The tuned profile is not used: {reasons[0]}. `tightfit tune` measures again.")
    return goal


def _applied(profile: Profile, survey: Survey, goal: Goal, plan: Plan, say: Say) -> Goal | None:
    """The weights are placed anew, with the margin that the trials found."""
    aside = with_groups(pinned_names(goal), Group.THREADS, Group.BATCH)
    is_for_others = goal.mix not in (None, profile.mix)
    if is_for_others:
        aside |= {*affecting(Affects.TURN), MARGIN}
    elif profile.mix in MIXES:  # the trials started from the plan for its kind of turn
        goal = replace(goal, mix=profile.mix)
        plan = plan if plan.mix == profile.mix else survey.plan(goal)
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
    if is_for_others:
        say(
            f"The batch, the drafts and the placement are planned for {goal.mix} instead. "
            "They have not been tried at depth."
        )
    elif (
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
    pins = candidates.pins(changes)
    if GPU_CACHE not in changes:
        placed = {*PLACEMENT, CPU_SHARE} - changes.keys()
        pins = {name: value for name, value in pins.items() if name not in placed}
    return replace(with_quality_of(plan.settings, goal, pins), vram_margin=changes.get(MARGIN))


def _with_its_quality(profile: Profile, survey: Survey, goal: Goal) -> Goal | None:
    """The planner's context and cache type follow the free memory, which moves by the hour."""
    if profile.context_given and "context" not in pinned_names(goal):
        return None
    names = [*members(Group.KV_TYPE), *["context"] * (goal.total_context is None)]
    return keeping(survey, goal, {name: profile.quality.get(name) for name in names})


def _is_squeezed(profile: Profile, tuned: Plan, plain: Plan) -> bool:
    """Whether, in less VRAM than they had, its settings now push dense weights off the card."""
    spills = [any(c.code == "dense-on-cpu" for c in plan.concessions) for plan in (tuned, plain)]
    return spills == [True, False] and vram_used(tuned) < profile.planned_vram - _SAME_VRAM


def _differences(profile: Profile, quality: dict[str, Any]) -> str:
    other = {name: value for name, value in profile.quality.items() if quality.get(name) != value}
    vision = ["vision on" if other.pop("vision") else "vision off"] if "vision" in other else []
    return " ".join([as_flags(other), *vision]).strip()

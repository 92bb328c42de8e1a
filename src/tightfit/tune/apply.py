"""Use a stored profile, while what it was measured on still holds."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightfit.errors import BadInput
from tightfit.measure import facts
from tightfit.plan.wishes import pinned_names
from tightfit.runtime.survey import Survey
from tightfit.settings import KNOBS, Goal, Settings, as_flags
from tightfit.tune.candidates import DRAFTS, PLACEMENT, QUALITY, values_of, with_quality_of
from tightfit.tune.profile import Profile, stored_profiles

Say = Callable[[str], None]
_SAME_SIZE = 0.03  # the OS's figure for the same memory differs from boot to boot
# A pin on one of a group sets the profile's whole group aside.
_GROUPS = ({*PLACEMENT, "tensor_overrides"}, set(DRAFTS), {"threads", "batch_threads"})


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


def tuned_goal(survey: Survey, goal: Goal, say: Say) -> Goal:
    """`goal` itself if no profile changes it."""
    if not (profiles := [profile for _, profile in profiles_of(survey, say)]):
        return goal
    if not (plan := survey.plan(goal)).fits:
        return goal
    quality, reasons = values_of(plan.settings, QUALITY), []
    for profile in sorted(profiles, key=lambda profile: profile.quality != quality):
        result = _changed(profile, survey) or _applied(profile, survey, goal, plan.settings)
        if isinstance(result, str):
            reasons.append(result)
            continue
        there = "" if profile.quality == quality else f" with {_differences(profile, quality)}"
        say(f"Using the profile tuned for {profile.mix}{there} ({profile.confirmed}).")
        return result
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


def _applied(profile: Profile, survey: Survey, goal: Goal, planned: Settings) -> Goal | str:
    """Or why it cannot be."""
    quality, pinned = values_of(planned, QUALITY), pinned_names(goal)
    if profile.quality != quality and profile.settings.keys() & {*PLACEMENT, "cuda_graphs"}:
        return f"it was measured with {_differences(profile, quality)}"
    tuned = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in profile.settings.items()
        if name in KNOBS
    }
    overruled = {name for name, value in goal.pinned.items() if tuned.get(name) != value}
    aside = pinned.union(*(group for group in _GROUPS if group & overruled))
    if not (pins := {name: value for name, value in tuned.items() if name not in aside}):
        return goal
    margin = profile.vram_margin if pins.keys() & set(PLACEMENT) else None
    result = replace(with_quality_of(planned, goal, pins), vram_margin=margin)
    with suppress(BadInput, TypeError):
        return result if survey.plan(result).fits else "the memory that it needs is no longer free"
    return "it does not go with the flags given"


def _differences(profile: Profile, quality: dict[str, Any]) -> str:
    other = {name: value for name, value in profile.quality.items() if quality.get(name) != value}
    vision = ["vision on" if other.pop("vision") else "vision off"] if "vision" in other else []
    return " ".join([as_flags(other), *vision]).strip()

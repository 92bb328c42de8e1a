"""Which stored profiles are a model's, and whether what they were measured on still holds."""

import ast
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tightfit.goal import Goal
from tightfit.knob import Affects
from tightfit.plan.defaults import pinned_names
from tightfit.runtime import facts
from tightfit.runtime.profiles.candidates import (
    MARGIN,
    QUALITY,
    Candidate,
    Candidates,
    values_of,
    vram_used,
)
from tightfit.runtime.profiles.profile import Profile, stored_profiles
from tightfit.runtime.survey import Survey
from tightfit.settings import KNOBS, affecting, spell
from tightfit.units import MiB

Say = Callable[[str], None]
_SAME_SIZE = 0.03  # the OS's figure for the same memory differs from boot to boot
_LIMITING = affecting(Affects.PLACEMENT)
# Stored profiles hold these as Python writes them.
_FORMAT_1 = ("tensor_split", "tensor_overrides", "gpu_expert_cache", "expert_cache")


def limits_of(goal: Goal) -> dict[str, Any]:
    """By flag. What is fastest under these says little about what is without them."""
    limits = {
        KNOBS[name].flags[0]: str(value) if name in _FORMAT_1 else spell(name, value)
        for name in _LIMITING
        if (value := goal.pinned.get(name)) is not None
    }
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


def what_changed(profile: Profile, survey: Survey, goal: Goal) -> str | None:
    if profile.model.get("digest") != facts.model_facts(survey)["digest"]:
        return "the model's file has changed"
    if profile.engine != facts.engine_facts(survey):
        return (
            f"it was measured on another engine, {' for '.join(map(str, profile.engine.values()))}"
        )
    if not _alike(profile.machine, facts.machine_facts(survey.machine)):
        return "the hardware has changed"
    if profile.limits != (limits := limits_of(goal)):
        flags = " ".join(_as_typed(flag, value) for flag, value in profile.limits.items())
        return f"it was measured with {flags or 'no ' + ' and no '.join(limits)}"
    return None


def _as_typed(flag: str, value: str) -> str:
    if name := next((name for name in _FORMAT_1 if KNOBS[name].flags[0] == flag), None):
        with suppress(ValueError, SyntaxError, TypeError):  # of a file that was edited
            value = spell(name, ast.literal_eval(value))
    return f"{flag} {value}".strip()


def _alike(then: Any, now: Any) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return all(_alike(value, now.get(name)) for name, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_alike, then, now))
    if isinstance(then, int) and isinstance(now, int):
        return abs(then - now) <= _SAME_SIZE * then
    return bool(then == now)

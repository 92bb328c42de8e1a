"""Keep a launch's settings from making the saved states useless."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tightfit.conversations.origin import model_fingerprint
from tightfit.conversations.store import Store
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.runtime.survey import Survey
from tightfit.settings import Settings, as_flags

_RECENT = 200


def keeping(found: Survey, goal: Goal, earlier: Mapping[str, Any]) -> Goal | None:
    """With these settings pinned too; None if the user chose otherwise, or they no longer fit."""
    if any(goal.pinned.get(name, value) != value for name, value in earlier.items()):
        return None
    kept = replace(goal, pinned={**earlier, **goal.pinned})
    with suppress(BadInput):
        plan, free = (found.plan(each.without_suggestions()) for each in (kept, goal))
        wanted = min(free.settings.context, Settings.context)
        if plan.fits_like(free) and ("context" in earlier or plan.settings.context >= wanted):
            return kept
    return None


def keeping_cache_types(
    store: Store, survey: Survey, goal: Goal, say: Callable[[str], None]
) -> Goal:
    """The planner's choice of them follows the free memory, which differs from day to day."""
    with suppress(OSError):
        if not (recent := store.newest_first(_RECENT)):
            return goal
        model, fresh = model_fingerprint(survey.model), survey.origin(survey.plan(goal).settings)
        origins = (
            saved.state.origin
            for saved in (entry.conversation for entry in recent)
            if saved.model == model and saved.state and saved.state.origin.setup == fresh.setup
        )
        last = next(origins, fresh)
        if (last.kv_k, last.kv_v) == (fresh.kv_k, fresh.kv_v):
            return goal
        if kept := keeping(survey, goal, {"kv_k": last.kv_k, "kv_v": last.kv_v}):
            flags = as_flags({"kv_k": fresh.kv_k, "kv_v": fresh.kv_v})
            say(
                f"Keeping the {last.kv_k} KV cache of the saved conversations. With {flags}, "
                "which the plan would have chosen, they would be computed again."
            )
            return kept
    return goal

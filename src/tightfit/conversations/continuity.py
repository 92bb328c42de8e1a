"""Keep a launch's settings from making the saved states useless."""

from collections.abc import Callable
from contextlib import suppress

from tightfit.conversations.origin import model_fingerprint, origin_of
from tightfit.conversations.store import Store
from tightfit.runtime.relaunch import keeping
from tightfit.runtime.survey import Survey
from tightfit.settings import Goal, as_flags

_RECENT = 200


def keeping_cache_types(
    store: Store, survey: Survey, goal: Goal, say: Callable[[str], None]
) -> Goal:
    """The planner's choice of them follows the free memory, which differs from day to day."""
    with suppress(OSError):
        if not (recent := store.newest_first(_RECENT)):
            return goal
        model, fresh = model_fingerprint(survey), origin_of(survey, survey.plan(goal).settings)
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

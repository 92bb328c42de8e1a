"""Start an engine again, as much like the last one as still fits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightfit.errors import BadInput
from tightfit.model.ninfer import open_file
from tightfit.runtime.launch import Listener, Running, launch
from tightfit.runtime.recovery import after_running_out
from tightfit.runtime.survey import Survey, survey
from tightfit.settings import Goal, Settings


def keeping(found: Survey, goal: Goal, earlier: Mapping[str, Any]) -> Goal | None:
    """With these settings pinned too; None if the user chose otherwise, or they no longer fit."""
    if any(goal.pinned.get(name, value) != value for name, value in earlier.items()):
        return None
    kept = replace(goal, pinned={**earlier, **goal.pinned})
    with suppress(BadInput):
        plan = found.plan(kept)
        wanted = min(found.plan(goal).settings.context, Settings.context)
        if plan.fits and ("context" in earlier or plan.settings.context >= wanted):
            return kept
    return None


def relaunch(last: Running, goal: Goal, listener: Listener, state_folder: Path | None) -> Running:
    """The machine is measured and the model read again, since either may have changed."""
    projector = last.model.projector.path if last.model.projector else None
    model = replace(open_file(last.model.path, projector), name=last.model.name)
    found = survey(model, goal, last.survey.setup)
    settings = last.plan.settings
    earlier: dict[str, Any] = {"kv_k": settings.kv_k, "kv_v": settings.kv_v}
    if goal.total_context is None:
        earlier["context"] = settings.context
    goal = replace(goal, ceilings=last.ceilings)
    smaller = after_running_out(goal, last.plan, last.engine.failure(), list(last.engine.log))
    goal = smaller if found.plan(smaller).fits else goal
    return launch(found, keeping(found, goal, earlier) or goal, listener, last.alias, state_folder)

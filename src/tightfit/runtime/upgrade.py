"""When another build of the engine would serve better, and what to say once it is installed."""

import sys

from tightfit.engine.install import Build, installed, next_build
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.nvml import nvidia_cards
from tightfit.machine.probe import probe
from tightfit.native.library import library_obstacle
from tightfit.runtime.survey import Survey


def better_build(survey: Survey, goal: Goal) -> tuple[str, Build] | None:
    """What is lacking and the build that has it, unless the user chose the engine or has that."""
    if survey.setup.engine:
        return None
    if survey.idle_cards:
        lack = f"This engine cannot use the {survey.idle_cards[0].name}."
    elif _wants_pager(survey, goal):
        lack = "This model needs the pager, which this engine cannot take."
    else:
        return None
    try:
        build = next_build(survey.machine.os, nvidia_cards(), None, None)
    except BadInput:  # no build suits this machine
        return None
    return None if any(each.name == build.name for each in installed()) else (lack, build)


def _wants_pager(survey: Survey, goal: Goal) -> bool:
    only_the_engine_refuses = survey.description.capabilities.no_pager and not library_obstacle()
    if not (only_the_engine_refuses and goal.pager):
        return False
    return bool(goal.pinned.get("expert_cache") or survey.plan(goal).budget.experts_on_disk)


def advice_once_installed() -> str | None:
    """Return the way out if the build for the card is installed, so that installing cannot help."""
    try:
        build = next_build(probe().os, nvidia_cards(), None, None)
    except BadInput:  # `engine install` says why no build suits
        return None
    if all(each.name != build.name for each in installed()):
        return None
    blocks = ", and see whether Smart App Control or a virus scanner blocks that build's DLLs"
    return (
        f"The build for it, `{build.name}`, is installed. Update the card's driver"
        f"{blocks * (sys.platform == 'win32')}."
    )

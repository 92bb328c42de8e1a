"""The engine's own command that has a plan's settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tightfit.engine.flags import Flag, flags_carry_scales
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.model.model import Model
from tightfit.plan.plan import Plan
from tightfit.runtime.survey import Setup
from tightfit.settings import Settings


def for_the_engine_alone(goal: Goal) -> Goal:
    """Plan without our operators, so that the engine repacks its weights as it needs to."""
    if goal.pinned.get("kernels"):
        raise BadInput(
            "--emit writes a command for the engine alone, which has no --kernels. Leave it out."
        )
    if not flags_carry_scales(Settings(adapters=goal.pinned.get("adapters", ()))):
        raise BadInput(
            "llama-server's --lora-scaled cannot take a path with a colon, such as a drive's. "
            "Emit the command without the scales, and add them by hand with relative paths."
        )
    return replace(goal, pinned={**goal.pinned, "kernels": False})


def plain_command(model: Model, plan: Plan, setup: Setup, here: bool) -> tuple[str, list[Flag]]:
    """In the spelling of the server that the plan is for; else in the current one."""
    return family_of(plan).strategy().plain_command(model, plan, setup, here or bool(setup.engine))


def listen_flags(plan: Plan, values: Mapping[str, Any]) -> list[Flag]:
    """For those of `host`, `port`, `api_key` and `alias` that have a value."""
    listen = family_of(plan).strategy().listen_flags
    return [Flag(flag, str(values[k])) for k, flag in listen.items() if values[k] is not None]


def check_form(model: Model, form: str) -> None:
    family = family_of(model)
    if form in family.strategy().refused_forms:
        raise BadInput(
            f"--emit {form} is for llama-server. For a {family.ending} file use sh, bat or ps1."
        )

"""The engine's own command that has a plan's settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tightfit.engine.catalogue import choose_driver, choose_ninfer
from tightfit.engine.flags import Dialect, Flag, server_flags
from tightfit.engine.llama_server import LlamaServerDriver
from tightfit.errors import BadInput
from tightfit.model.model import Model
from tightfit.ninfer import flags as ninfer
from tightfit.ninfer.driver import PROGRAM
from tightfit.plan.plan import Plan
from tightfit.runtime.survey import Setup
from tightfit.settings import Goal

_LLAMA_SERVER_DOOR = {
    "host": "--host",
    "port": "--port",
    "api_key": "--api-key",
    "alias": "--alias",
}
_NOT_FOR_NINFER = ("ini", "llama-swap")


def for_the_engine_alone(goal: Goal) -> Goal:
    """Plan without our operators, so that the engine repacks its weights as it needs to."""
    if goal.pinned.get("kernels"):
        raise BadInput(
            "--emit writes a command for the engine alone, which has no --kernels. Leave it out."
        )
    return replace(goal, pinned={**goal.pinned, "kernels": False})


def plain_command(model: Model, plan: Plan, setup: Setup, here: bool) -> tuple[str, list[Flag]]:
    """In the spelling of the server that the plan is for; else in the current one."""
    is_known = here or setup.engine
    if plan.family == "ninfer":
        program = str(choose_ninfer(setup.engine)[0].path) if is_known else PROGRAM
        return program, ninfer.server_flags(model, plan)
    driver = choose_driver(setup.engine, setup.rpc)[0] if is_known else None
    if isinstance(driver, LlamaServerDriver):
        return str(driver.path), server_flags(model, plan, driver.dialect, setup.rpc)
    return "llama-server", server_flags(model, plan, Dialect())


def door_flags(plan: Plan, values: Mapping[str, Any]) -> list[Flag]:
    """For those of `host`, `port`, `api_key` and `alias` that have a value."""
    door = ninfer.DOOR if plan.family == "ninfer" else _LLAMA_SERVER_DOOR
    return [Flag(flag, str(values[k])) for k, flag in door.items() if values[k] is not None]


def check_form(model: Model, form: str) -> None:
    if model.family == "ninfer" and form in _NOT_FOR_NINFER:
        raise BadInput(f"--emit {form} is for llama-server. For a .ninfer file use sh, bat or ps1.")

"""What the commands say and ask while an engine starts."""

import sys
from collections.abc import Callable
from contextlib import suppress

import click

from tightfit.cli.options import Request
from tightfit.engine.install import install
from tightfit.errors import TightfitError
from tightfit.goal import Goal
from tightfit.model.model import Model
from tightfit.report.plan import plan_lines
from tightfit.report.progress import terminal_progress
from tightfit.runtime.launch import Listener
from tightfit.runtime.loader import Loader
from tightfit.runtime.survey import Survey, survey
from tightfit.runtime.upgrade import better_build
from tightfit.windows import is_terminal

verbose_option = click.option("-v", "--verbose", is_flag=True, help="Show the engine's log.")


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not keep a server from saving
        click.echo(message, err=True)


def listener_for(name: str, verbose: bool, notice: Callable[[str], None] = say) -> Listener:
    return Listener(
        planned=lambda plan: notice("\n".join(plan_lines(name, plan))),
        notice=notice,
        engine_log=say if verbose else None,
    )


def loader_for(model: Model, request: Request, verbose: bool) -> Loader:
    listener = listener_for(model.name, verbose)
    return Loader(model, request.goal, request.setup, listener, request.uses_profile)


def can_ask() -> bool:
    return is_terminal(sys.stdin) and is_terminal(sys.stderr)


def offer_better_engine(found: Survey, goal: Goal) -> Survey:
    """Offer the engine that the model needs, and return the survey to go on with."""
    if not (can_ask() and (better := better_build(found, goal))):
        return found  # the plan's notices name the command
    lack, build = better
    if not click.confirm(f"{lack} {build.reason} Download it now?", default=True, err=True):
        return found
    try:
        with terminal_progress() as progress:
            install(build, progress)
    except TightfitError as error:
        say(f"{error}\nGoing on with the present engine.")
        return found
    return survey(found.model, goal, found.setup)

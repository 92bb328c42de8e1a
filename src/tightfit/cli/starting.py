"""What `run` and `serve` say and ask while the engine starts."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from tightfit.cli.options import Request
from tightfit.conversations.continuity import keeping_cache_types
from tightfit.conversations.store import Store
from tightfit.engine.failures import EngineFailure
from tightfit.engine.install import Build, install
from tightfit.errors import DoesNotFit, TightfitError
from tightfit.model.model import Model
from tightfit.plan.plan import Plan
from tightfit.report.plan import plan_lines
from tightfit.report.progress import terminal_progress
from tightfit.runtime.launch import Listener, Running, launch
from tightfit.runtime.relaunch import relaunch
from tightfit.runtime.survey import Survey, survey
from tightfit.runtime.upgrade import better_build
from tightfit.settings import Goal, Settings
from tightfit.tune.apply import tuned_goal

verbose_option = click.option("-v", "--verbose", is_flag=True, help="Show the engine's log.")


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not keep a server from saving
        click.echo(message, err=True)


def start(
    request: Request,
    verbose: bool,
    alias: str | None = None,
    offer_install: bool = False,
    store: Store | None = None,
) -> Running:
    model, goal = request.open_model(), request.goal
    found = survey(model, goal, request.setup)
    if offer_install and (better := better_build(found, goal)) and _offer(*better):
        found = survey(model, goal, request.setup)
    if store:
        request = replace(request, goal=keeping_cache_types(store, found, goal, say))
    return start_surveyed(found, request, verbose, alias, store.ready_folder() if store else None)


def start_surveyed(
    found: Survey,
    request: Request,
    verbose: bool,
    alias: str | None = None,
    state_folder: Path | None = None,
) -> Running:
    listener = listener_for(found.model, verbose)
    tuned = tuned_goal(found, request.goal, say) if request.uses_profile else request.goal
    return _tuned_or_planned(
        lambda goal: launch(found, goal, listener, alias, state_folder), tuned, request.goal
    )


def restart(last: Running, request: Request, verbose: bool, store: Store | None) -> Running:
    listener = listener_for(last.model, verbose, known=last.plan.settings)
    folder, tuned = store.ready_folder() if store else None, request.goal
    if request.uses_profile and not (
        last.ceilings or last.engine.failure().code.startswith("out-of-")
    ):
        tuned = tuned_goal(last.survey, request.goal, lambda _: None)
    return _tuned_or_planned(
        lambda goal: relaunch(last, goal, listener, folder), tuned, request.goal
    )


def _tuned_or_planned(attempt: Callable[[Goal], Running], tuned: Goal, plain: Goal) -> Running:
    if tuned != plain:
        try:
            return attempt(tuned)
        except (EngineFailure, DoesNotFit) as error:
            say(f"{str(error).splitlines()[0]}\nStarting again without the tuned profile.")
    return attempt(plain)


def listener_for(model: Model, verbose: bool, known: Settings | None = None) -> Listener:
    def planned(plan: Plan) -> None:
        if plan.settings != known:
            say("\n".join(plan_lines(model.name, plan)))

    return Listener(planned, notice=say, engine_log=say if verbose else None)


def _offer(lack: str, build: Build) -> bool:
    """Whether a build was installed. Nothing is fetched without a yes."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False  # the plan's notices name the command
    if not click.confirm(f"{lack} {build.reason} Download it now?", default=True, err=True):
        return False
    try:
        with terminal_progress() as progress:
            install(build, progress)
    except TightfitError as error:
        say(f"{error}\nGoing on with the present engine.")
        return False
    return True

"""What `run` and `serve` say and ask while the engine starts."""

import sys
from contextlib import suppress

import click

from tightfit.cli.options import Request
from tightfit.conversations.continuity import keeping_cache_types
from tightfit.conversations.store import Store
from tightfit.engine.install import Build, install
from tightfit.errors import TightfitError
from tightfit.model.model import Model
from tightfit.plan.plan import Plan
from tightfit.report.plan import plan_lines
from tightfit.report.progress import terminal_progress
from tightfit.runtime.launch import Listener, Running, launch
from tightfit.runtime.relaunch import relaunch
from tightfit.runtime.survey import survey
from tightfit.runtime.upgrade import better_build
from tightfit.settings import Settings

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
        goal = keeping_cache_types(store, found, goal, say)
    return launch(
        found, goal, _listener(model, verbose), alias, store.ready_folder() if store else None
    )


def restart(last: Running, request: Request, verbose: bool, store: Store | None) -> Running:
    listener = _listener(last.model, verbose, known=last.plan.settings)
    return relaunch(last, request.goal, listener, store.ready_folder() if store else None)


def _listener(model: Model, verbose: bool, known: Settings | None = None) -> Listener:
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

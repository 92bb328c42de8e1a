"""What `run` and `serve` say and ask while the engine starts."""

import sys

import click

from tightfit.cli.options import Request
from tightfit.engine.install import Build, install
from tightfit.errors import TightfitError
from tightfit.report.plan import plan_lines
from tightfit.report.progress import terminal_progress
from tightfit.runtime.launch import Listener, Running, launch
from tightfit.runtime.survey import survey
from tightfit.runtime.upgrade import better_build

verbose_option = click.option("-v", "--verbose", is_flag=True, help="Show the engine's log.")


def say(message: str) -> None:
    click.echo(message, err=True)


def start(
    request: Request, verbose: bool, alias: str | None = None, offer_install: bool = False
) -> Running:
    model = request.open_model()
    found = survey(model, request.goal, request.setup)
    if offer_install and (better := better_build(found, request.goal)) and _offer(*better):
        found = survey(model, request.goal, request.setup)
    listener = Listener(
        planned=lambda plan: say("\n".join(plan_lines(model.name, plan))),
        notice=say,
        engine_log=say if verbose else None,
    )
    return launch(found, request.goal, listener, alias)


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

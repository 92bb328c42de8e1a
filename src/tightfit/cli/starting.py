"""What `run` and `serve` print while the engine starts."""

import click

from tightfit.cli.options import Request
from tightfit.report.plan import plan_lines
from tightfit.runtime.launch import Listener, Running, launch

verbose_option = click.option("-v", "--verbose", is_flag=True, help="Show the engine's log.")


def say(message: str) -> None:
    click.echo(message, err=True)


def start(request: Request, verbose: bool, alias: str | None = None) -> Running:
    model = request.open_model()
    listener = Listener(
        planned=lambda plan: say("\n".join(plan_lines(model.name, plan))),
        notice=say,
        engine_log=say if verbose else None,
    )
    return launch(model, request.goal, listener, alias)

"""`tightfit plan`."""

import json
from typing import Any

import click

from tightfit.cli.options import Request, model_options
from tightfit.errors import DoesNotFit
from tightfit.plan.export import plan_json
from tightfit.report.plan import plan_lines
from tightfit.runtime.launch import plan_here


@model_options
@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, in bytes.")
def plan(as_json: bool, **shared: Any) -> None:
    """Show what would go where, without loading anything."""
    request = Request.of(shared)
    model = request.open_model(download=False)
    planned = plan_here(model, request.goal)
    if as_json:
        click.echo(json.dumps(plan_json(planned), indent=2))
    else:
        click.echo("\n".join(plan_lines(model.name, planned)))
    if planned.problem:
        raise DoesNotFit(planned.problem)

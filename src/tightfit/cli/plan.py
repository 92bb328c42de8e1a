"""`tightfit plan`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import Request, model_options
from tightfit.cli.starting import say
from tightfit.errors import BadInput, DoesNotFit, TightfitError
from tightfit.plan.export import plan_json
from tightfit.report.plan import check_table, plan_lines, plan_page
from tightfit.report.scripts import WRITERS, write_script
from tightfit.runtime.check import check as check_plan
from tightfit.runtime.emit import check_form, door_flags, for_the_engine_alone, plain_command
from tightfit.runtime.profiles.apply import tuned_goal
from tightfit.runtime.survey import plan_elsewhere, survey


@model_options
@click.command(cls=ModelCommand)
@click.option("--machine", type=Path, metavar="FILE", help="Plan for the machine in a TOML file.")
@click.option("--check", is_flag=True, help="Compare with the engine's own projection.")
@click.option("--emit", type=click.Choice(list(WRITERS)), help="Write it for the engine alone.")
def plan(machine: Path | None, check: bool, emit: str | None, as_json: bool, **shared: Any) -> None:
    """Show what would go where, without loading or downloading anything."""
    if emit and (as_json or check):
        raise BadInput("--emit prints only the script. Leave out --json and --check.")
    if machine and check:
        raise BadInput("--check asks this machine's engine. Leave out --machine.")
    request = Request.of(shared)
    model, goal, setup = request.open_model(download=False), request.goal, request.setup
    if emit:
        check_form(model, emit)
        goal = for_the_engine_alone(goal)
    comparisons = []
    if machine:
        planned = plan_elsewhere(
            model, replace(goal, saves_conversations=not emit), setup, machine.expanduser()
        )
    else:
        found = survey(model, goal, setup)
        goal = tuned_goal(found, goal, say) if request.uses_profile else goal
        planned = found.plan(replace(goal, saves_conversations=not emit))
        comparisons = check_plan(found, planned) if check else []

    if as_json:
        checked = {"check": [asdict(row) for row in comparisons]} if check else {}
        click.echo(json.dumps(plan_json(planned) | checked, indent=2))
    elif not emit:
        click.echo(
            "\n".join(
                [*plan_page(model.name, planned), *(check_table(comparisons) if check else ())]
            )
        )
    elif planned.fits:
        program, flags = plain_command(model, planned, setup, here=not machine)
        flags += door_flags(planned, shared)
        click.echo("\n".join(plan_lines(model.name, planned)), err=True)
        if planned.settings.paged:
            click.echo("Plain llama-server has no pager: the OS will page, and slowly.", err=True)
        click.echo(write_script(emit, program, model.name, flags).encode(), nl=False)

    if planned.problem:
        raise DoesNotFit(planned.problem)
    if any(row.too_low for row in comparisons):
        raise TightfitError(
            "The engine projects more than the plan has. Leave it room with --ram or --vram; "
            "after one load, plans use the buffers that it really allocated."
        )

"""`tightfit plan`."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import Request, model_options
from tightfit.cli.starting import say
from tightfit.errors import BadInput, DoesNotFit, TightfitError
from tightfit.files.web import Unreachable
from tightfit.goal import Goal
from tightfit.home import expand_user
from tightfit.model.model import load_projector
from tightfit.model.store import store_folder
from tightfit.plan.export import plan_json
from tightfit.report.plan import check_table, plan_lines, plan_page
from tightfit.report.quantisations import shortlist_page
from tightfit.report.scripts import WRITERS, write_script
from tightfit.runtime.advice import Planner, advice
from tightfit.runtime.check import check as check_plan
from tightfit.runtime.comparing import Shortlist, compare_quantisations
from tightfit.runtime.emit import check_form, for_the_engine_alone, listen_flags, plain_command
from tightfit.runtime.profiles.apply import tuned_goal
from tightfit.runtime.survey import survey


@model_options
@click.command(cls=ModelCommand)
@click.option("--machine", type=Path, metavar="FILE", help="Plan for the machine in a TOML file.")
@click.option("--check", is_flag=True, help="Compare with the engine's own projection.")
@click.option("--emit", type=click.Choice(list(WRITERS)), help="Write it for the engine alone.")
def plan(machine: Path | None, check: bool, emit: str | None, as_json: bool, **shared: Any) -> None:
    """Show what would go where, without loading or downloading anything.

    For org/repo without a QUANT, also compare the files on offer and recommend one.
    """
    if emit and (as_json or check):
        raise BadInput("--emit prints only the script. Leave out --json and --check.")
    if machine and check:
        raise BadInput("--check asks this machine's engine. Leave out --machine.")
    request = Request.of(shared)
    goal, setup = replace(request.goal, saves_conversations=not emit), request.setup
    planner, compares = Planner(setup, machine and expand_user(machine)), not (emit or check)
    try:
        model = request.open_model(download=False)
    except TightfitError as error:  # which may concern only a repository's default file
        with suppress(TightfitError):
            if (
                compares
                and not isinstance(error, Unreachable)
                and (shortlist := _compare(request, planner, goal))
            ):
                fields = {"fits": False, "problem": str(error), "comparison": shortlist.to_json()}
                page = "\n".join(shortlist_page(shortlist))
                click.echo(json.dumps(fields, indent=2) if as_json else page)
        raise
    if emit:
        check_form(model, emit)
        goal = for_the_engine_alone(goal)
    comparisons, shortlist = [], None
    if machine:
        planned = planner.plan(model, goal)
    else:
        planner.found = found = survey(model, goal, setup)
        tuned = replace(goal, saves_conversations=False)  # as a profile was measured
        tuned = tuned_goal(found, tuned, say) if request.uses_profile else tuned
        planned = found.plan(replace(tuned, saves_conversations=not emit))
        comparisons = check_plan(found, planned) if check else []
    try:
        shortlist = _compare(request, planner, goal) if compares else None
    except TightfitError as error:  # a stored model needs no hub
        # Another tool's name may be that of no repository.
        if not isinstance(error, BadInput) or model.path.is_relative_to(store_folder()):
            say(f"The repository's other files are not compared. {error}")
    advised = [] if emit else advice(model, planned, planner, goal, sizes=not shortlist)

    if as_json:
        fields = plan_json(planned) | {"advice": advised}
        fields |= {"check": [asdict(row) for row in comparisons]} if check else {}
        fields |= {"comparison": shortlist.to_json()} if shortlist else {}
        click.echo(json.dumps(fields, indent=2))
    elif not emit:
        lines = [*plan_page(model.name, planned), *(check_table(comparisons) if check else ())]
        lines += ["", *shortlist_page(shortlist)] if shortlist else []
        click.echo("\n".join([*lines, *(f"\n{each}" for each in advised)]))
    elif planned.fits:
        program, flags = plain_command(model, planned, setup, here=not machine)
        flags += listen_flags(planned, shared)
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


def _compare(request: Request, planner: Planner, goal: Goal) -> Shortlist | None:
    projector = load_projector(request.projector) if request.projector else None
    return compare_quantisations(request.spec, planner, goal, projector)

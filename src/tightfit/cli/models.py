"""`tightfit models`."""

import json

import click

from tightfit.cli import refuse_guess
from tightfit.cli.starting import can_ask, say
from tightfit.errors import BadInput
from tightfit.model.removal import to_remove
from tightfit.report.models import model_lines
from tightfit.runtime.stock import stock_json, take_stock
from tightfit.server.record import served_files
from tightfit.units import format_size

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class _Subcommands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (command := super().get_command(ctx, cmd_name)):
            refuse_guess(ctx, cmd_name)
        return command


@click.group(cls=_Subcommands, invoke_without_command=True)
@json_option
@click.pass_context
def models(context: click.Context, as_json: bool) -> None:
    """List the models on this machine, and whether each fits.

    Those that Hugging Face, llama.cpp, LM Studio and Ollama have downloaded are listed too. Any
    command takes one of these names as its MODEL, or a unique part of one.
    """
    context.obj = as_json
    if context.invoked_subcommand is None:
        context.invoke(list_all, as_json=as_json)


@models.command("list")
@json_option
def list_all(as_json: bool) -> None:
    """List them, as without a subcommand."""
    listing = stock_json(take_stock(say))
    as_json = as_json or click.get_current_context().obj
    click.echo(json.dumps(listing, indent=2) if as_json else "\n".join(model_lines(listing)))


@models.command()
@click.argument("names", nargs=-1, required=True, metavar="MODEL...")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Needed where there is no terminal.")
@json_option
def remove(names: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Remove models that tightfit downloaded or converted, and never another tool's."""
    chosen = to_remove(names, served_files(say), say)
    described = ", ".join(f"{each.name} ({format_size(each.size)})" for each in chosen)
    if not (yes or can_ask()):
        raise BadInput(f"Nothing was removed. Add --yes to remove {described}.")
    if not (yes or click.confirm(f"Remove {described}?", err=True)):
        say("Nothing was removed.")
        raise click.exceptions.Exit(1)
    removed = []
    for model in chosen:
        removed.append({"name": model.name, "freed": (freed := model.remove())})
        say(f"Removed {model.name}, which freed {format_size(freed)}.")
    if as_json or click.get_current_context().obj:
        click.echo(json.dumps({"removed": removed}, indent=2))

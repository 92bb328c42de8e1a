"""`tightfit conversations`."""

import json
from collections.abc import Callable
from pathlib import Path

import click

from tightfit.cli.options import Parsed
from tightfit.conversations import files
from tightfit.conversations.index import Listed
from tightfit.conversations.listing import conversation_json, store_json
from tightfit.conversations.store import DEFAULT_QUOTA, Store, default_folder
from tightfit.errors import BadInput, TightfitError
from tightfit.home import expand_user
from tightfit.report.conversations import conversation_lines
from tightfit.units import parse_size

folder_option = click.option(
    "--conversations-dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="TIGHTFIT_CONVERSATIONS_DIR",
    metavar="FOLDER",
    help="Where conversations are saved. Default: TIGHTFIT_CONVERSATIONS_DIR, else "
    "`conversations` in tightfit's home.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")


def store_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of a command that saves conversations."""
    quota = click.option(
        "--conversations-size",
        "quota",
        type=Parsed(parse_size, "SIZE"),
        default=DEFAULT_QUOTA,
        envvar="TIGHTFIT_CONVERSATIONS_SIZE",
        help="Beyond this, those used longest ago go. "
        "Default: TIGHTFIT_CONVERSATIONS_SIZE, else 20G.",
    )
    off = click.option("--no-conversations", is_flag=True, help="Save and restore none.")
    return folder_option(quota(off(command)))


@click.group(invoke_without_command=True)
@folder_option
@json_option
@click.pass_context
def conversations(context: click.Context, folder: Path | None, as_json: bool) -> None:
    """List the conversations that `serve` and `run` have saved."""
    context.obj = folder
    if context.invoked_subcommand is None:
        context.invoke(list_all, as_json=as_json)


@conversations.command("list")
@folder_option
@json_option
def list_all(folder: Path | None, as_json: bool) -> None:
    """List them, as without a subcommand."""
    listing = store_json(_open(folder))
    del listing["quota"]  # which each server has its own of
    click.echo(json.dumps(listing, indent=2) if as_json else "\n".join(conversation_lines(listing)))


@conversations.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "everything", is_flag=True, help="Remove every one.")
@folder_option
def remove(ids: tuple[str, ...], everything: bool, folder: Path | None) -> None:
    """Remove conversations, tokens and all. The start of an ID is enough."""
    if everything == bool(ids):
        raise BadInput("Give either the IDs that `tightfit conversations` lists, or --all.")
    store = _open(folder)
    count = store.totals()[0]
    if everything:
        store.clear()
    else:
        store.remove([_find(store, id).conversation for id in ids])
    click.echo(f"Removed {count - store.totals()[0]} of {count}.", err=True)


@conversations.command()
@click.argument("id")
@folder_option
def export(id: str, folder: Path | None) -> None:
    """Print a conversation as JSON, with its `tokens`."""
    store = _open(folder)
    entry = _find(store, id)
    if not (record := files.read_record(store.folder, entry.conversation.id)):
        raise TightfitError(f"The record of {id} is damaged. Its next turn will write it again.")
    click.echo(json.dumps(conversation_json(entry) | {"tokens": record.tokens.tolist()}))


def _open(folder: Path | None) -> Store:
    chosen = click.get_current_context().obj or folder
    if chosen and not expand_user(chosen).is_dir():
        raise BadInput(f"There is no folder {chosen}. Check --conversations-dir.")
    store = Store(chosen or default_folder())
    store.tidy()
    return store


def _find(store: Store, start: str) -> Listed:
    found = [
        each for each in store.newest_first() if each.conversation.id.startswith(start.lower())
    ]
    if len(found) != 1 or not start:
        fault = f"{len(found)} conversations' IDs start" if found else "No conversation's ID starts"
        raise BadInput(f"{fault} with {start!r}. `tightfit conversations` lists them.")
    return found[0]

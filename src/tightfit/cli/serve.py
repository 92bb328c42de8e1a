"""`tightfit serve`."""

import errno
import json
import os
from pathlib import Path
from typing import Any

import click

from tightfit.cli.conversations import folder_option
from tightfit.cli.habits import ModelCommand
from tightfit.cli.importing import model_optional, with_script
from tightfit.cli.options import LOOPBACK, Parsed, Request, model_options
from tightfit.cli.starting import listener_for, offer_better_engine, say, verbose_option
from tightfit.conversations.store import DEFAULT_QUOTA, Store, default_folder
from tightfit.errors import BadInput
from tightfit.plan.export import plan_json
from tightfit.runtime.loader import Loader
from tightfit.server.access import Access
from tightfit.server.gateway import Gateway
from tightfit.server.runner import Runner
from tightfit.server.serve import listening
from tightfit.units import parse_duration, parse_size


@model_optional
@model_options
@click.command(cls=ModelCommand)
@click.option(
    "--from",
    "script",
    metavar="FILE",
    help="Take the model and the settings from a launch script, less the harmful ones.",
)
@click.option("--entry", metavar="NAME", help="Which of its commands: a name, or a number from 1.")
@click.option("--allow-anyone", is_flag=True, help="Listen beyond loopback without a key.")
@click.option(
    "--idle-unload",
    type=Parsed(parse_duration, "TIME"),
    help="Free the model's memory after this long without a request, like 10m.",
)
@folder_option
@click.option(
    "--conversations-size",
    "quota",
    type=Parsed(parse_size, "SIZE"),
    default=DEFAULT_QUOTA,
    envvar="TIGHTFIT_CONVERSATIONS_SIZE",
    help="Beyond this, those used longest ago go. Default: TIGHTFIT_CONVERSATIONS_SIZE, else 20G.",
)
@click.option("--no-conversations", is_flag=True, help="Save and restore none.")
@verbose_option
def serve(
    script: str | None,
    entry: str | None,
    allow_anyone: bool,
    idle_unload: float | None,
    folder: Path | None,
    quota: int,
    no_conversations: bool,
    verbose: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Serve MODEL with OpenAI's and Anthropic's APIs.

    With --json it prints one line with its `url` and `plan` when it is ready. Beside --from,
    MODEL may be left out, and whatever is typed wins over the script.
    """
    if script:
        has_key = bool(_keys(os.environ.get("TIGHTFIT_API_KEY", "")))
        shared = with_script(script, entry, shared, allow_anyone or has_key)
    elif entry:
        raise BadInput("--entry chooses among the commands of a script. Name that with --from.")
    elif shared["model"] is None:
        raise click.UsageError("Missing argument 'MODEL'. Name one, or a script with --from.")
    host, port, api_key, alias = (shared[name] for name in ("host", "port", "api_key", "alias"))
    request = Request.of(shared)
    keys = _keys(os.environ.get("TIGHTFIT_API_KEY", "") if api_key is None else api_key)
    if api_key is not None and not keys:
        raise BadInput("--api-key is empty. Give a key, or leave the flag out.")

    store = None if no_conversations else _open_store(folder, quota)

    gateway = Gateway(Access(keys, any_host=allow_anyone), store)
    host, port = LOOPBACK if host is None else host, 8080 if port is None else port
    with listening(host, port, gateway, say) as server:
        model = request.open_model()
        listener = listener_for(model.name, verbose, gateway.activity.say)
        loader = Loader(
            model, request.goal, request.setup, listener, request.uses_profile, alias, store
        )
        offer_better_engine(loader)
        server.start([Runner(loader, gateway.activity, gateway.chat_page, idle_unload)])
        address = server.address
        say(f"Serving on {address} (for OpenAI clients: {address}/v1; live: {address}/tightfit)")
        if as_json and loader.last:
            click.echo(json.dumps({"url": address, "plan": plan_json(loader.last.plan)}))
        server.run()


def _keys(listed: str) -> tuple[str, ...]:
    return tuple(key.strip() for key in listed.split(",") if key.strip())


def _open_store(folder: Path | None, quota: int) -> Store | None:
    store = Store(folder or default_folder(), quota)
    try:
        store.tidy()
    except OSError as error:
        if folder and error.errno != errno.ENOSPC:
            raise BadInput(store.explain(error)) from error
        say(store.explain(error))
        return store if store.folder.is_dir() else None
    return store

"""`tightfit serve`."""

import json
import os
from typing import Any

import click

from tightfit.cli.habits import ModelCommand
from tightfit.cli.options import LOOPBACK, Request, model_options
from tightfit.cli.starting import say, start, verbose_option
from tightfit.errors import BadInput
from tightfit.plan.export import plan_json
from tightfit.runtime.launch import Running
from tightfit.server.access import Access
from tightfit.server.serve import serve as run_server


@model_options
@click.command(cls=ModelCommand)
@click.option("--allow-anyone", is_flag=True, help="Listen beyond loopback without a key.")
@verbose_option
def serve(
    host: str | None,
    port: int | None,
    api_key: str | None,
    allow_anyone: bool,
    alias: str | None,
    verbose: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Serve MODEL with OpenAI's and Anthropic's APIs.

    With --json it prints one line with its `url` and `plan` when it is ready.
    """
    request = Request.of(shared)
    listed = os.environ.get("TIGHTFIT_API_KEY", "") if api_key is None else api_key
    keys = tuple(key.strip() for key in listed.split(",") if key.strip())
    if api_key is not None and not keys:
        raise BadInput("--api-key is empty. Give a key, or leave the flag out.")

    def announce(address: str, running: Running) -> None:
        say(f"Serving on {address} (for OpenAI clients: {address}/v1)")
        if as_json:
            click.echo(json.dumps({"url": address, "plan": plan_json(running.plan)}))

    run_server(
        LOOPBACK if host is None else host,
        8080 if port is None else port,
        Access(keys, any_host=allow_anyone),
        lambda: start(request, verbose, alias, offer_install=True),
        announce,
    )

"""`tightfit serve`."""

from typing import Any

import click

from tightfit.cli.options import Request, model_options
from tightfit.cli.starting import say, start, verbose_option
from tightfit.errors import BadInput
from tightfit.server.access import Access
from tightfit.server.serve import serve as run_server


@model_options
@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port", default=8080, show_default=True, type=click.IntRange(0, 65535), help="0 picks one."
)
@click.option(
    "--api-key",
    envvar="TIGHTFIT_API_KEY",
    show_envvar=True,
    metavar="KEY",
    help="Require this key, or one of several with commas between them.",
)
@click.option("--allow-anyone", is_flag=True, help="Listen beyond loopback without a key.")
@click.option("-a", "--alias", metavar="NAME", help="The model's name in the API.")
@verbose_option
def serve(
    host: str,
    port: int,
    api_key: str | None,
    allow_anyone: bool,
    alias: str | None,
    verbose: bool,
    **shared: Any,
) -> None:
    """Serve MODEL with OpenAI's and Anthropic's APIs."""
    request = Request.of(shared)
    keys = tuple(key.strip() for key in (api_key or "").split(",") if key.strip())
    if api_key is not None and not keys:
        raise BadInput("--api-key is empty. Give a key, or leave the flag out.")
    run_server(
        host,
        port,
        Access(keys, any_host=allow_anyone),
        start_engine=lambda: start(request, verbose, alias, offer_install=True),
        announce=lambda address: say(f"Serving on {address} (API base: {address}/v1)"),
    )

"""`tightfit serve`."""

import json
from typing import Any

import click
from click.core import ParameterSource

from tightfit.cli.config import read_config
from tightfit.cli.conversations import store_options
from tightfit.cli.importing import script_entries
from tightfit.cli.lineup import Flags, ModelEntry, line_up, stored_entries
from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import LOOPBACK, Parsed, shared_options
from tightfit.cli.starting import say, verbose_option
from tightfit.conversations.store import open_store
from tightfit.errors import BadInput
from tightfit.home import expand_user
from tightfit.plan.export import plan_json
from tightfit.server.access import Access, given_keys, parse_origin
from tightfit.server.gateway import Gateway
from tightfit.server.record import recorded
from tightfit.server.serve import Server, listening
from tightfit.units import parse_duration


@click.command(cls=ModelCommand)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--config", metavar="FILE", help="Take models and their settings from a TOML file.")
@click.option(
    "--from",
    "script",
    metavar="FILE",
    help="Take them from a launch script, a preset or llama-swap's file, less the harmful ones.",
)
@click.option(
    "--entry", metavar="NAME", help="Only one of its commands: a name, or a number from 1."
)
@click.option("--allow-anyone", is_flag=True, help="Listen beyond loopback without a key.")
@click.option(
    "--allow-origin",
    "origins",
    type=Parsed(parse_origin, "ORIGIN"),
    multiple=True,
    help="Let a web page, an extension or an app call the API, like http://localhost:3000.",
)
@click.option(
    "--idle-unload",
    type=Parsed(parse_duration, "TIME"),
    help="Free a model's memory after this long without a request, like 10m.",
)
@store_options
@verbose_option
@click.pass_context
def serve(click_context: click.Context, /, models: tuple[str, ...], **values: Any) -> None:
    """Serve each MODEL with OpenAI's, Anthropic's and Ollama's APIs.

    Several models are loaded on demand, by a request's `model`. Without any, it offers all that are
    stored. What is typed wins over --config and --from. With --json it prints one line with its
    `url`, `models` and `plan` when it is ready.
    """
    source = click_context.get_parameter_source
    typed = {
        name: value for name, value in values.items() if source(name) is ParameterSource.COMMANDLINE
    }
    common, entries = _entries(models, values)
    flags = Flags(serve.make_context("serve", []).params, typed, common)
    own = flags.for_server
    access = Access(given_keys(own["api_key"]), own["allow_anyone"], own["origins"])
    store = None if own["no_conversations"] else open_store(own["folder"], own["quota"], say)
    host = LOOPBACK if own["host"] is None else own["host"]
    gateway = Gateway(access, store)
    with listening(host, 8080 if own["port"] is None else own["port"], gateway, say) as server:
        offers, memory = line_up(entries, flags, store, say, gateway.activity.say)
        with recorded(server.address, [offer.loader for offer in offers], say):
            server.start(offers, memory)
            _announce(server, own["as_json"])
            server.run()


serve.params += shared_options()


def _entries(
    models: tuple[str, ...], values: dict[str, Any]
) -> tuple[dict[str, Any], list[ModelEntry]]:
    """Return the values that a file has for all models, and the models."""
    config, script, entry = values["config"], values["script"], values["entry"]
    if config and (script or models):
        raise BadInput("--config names the models itself. Leave out --from and MODEL.")
    if script:
        if len(models) > 1:
            raise BadInput("--from takes one MODEL in place of the script's. Name only one.")
        is_locked = values["allow_anyone"] or bool(given_keys(None))
        return script_entries(
            script, entry, values | {"model": next(iter(models), None)}, is_locked
        )
    if entry:
        raise BadInput("--entry chooses among the commands of a script. Name that with --from.")
    if config:
        return read_config(expand_user(config), serve)
    if entries := [ModelEntry({"model": each}, (each,)) for each in models] or stored_entries(say):
        return {}, entries
    raise click.UsageError(
        "No model is stored. Name a MODEL, or a file of them with --config or --from. "
        "`tightfit models` lists those of other tools."
    )


def _announce(server: Server, as_json: bool) -> None:
    address, scheduler = server.address, server.gateway.scheduler
    names = [runner.name for runner in scheduler.runners]
    if len(names) > 1:
        say(f"Models: {', '.join(names)}")
    say(f"Serving on {address} (for OpenAI clients: {address}/v1; live: {address}/tightfit)")
    if as_json:
        running = scheduler.current.running
        plan = plan_json(running.plan) if running else None
        click.echo(json.dumps({"url": address, "plan": plan, "models": names}))

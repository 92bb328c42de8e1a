"""`tightfit pull`."""

import json

import click

from tightfit.model.pull import pull as pull_model
from tightfit.report.progress import terminal_progress


@click.command()
@click.argument("model")
@click.option("--verify", is_flag=True, help="Check the stored files' SHA-256 again.")
@click.option("--json", "as_json", is_flag=True, help="Print the files and checksums as JSON.")
def pull(model: str, verify: bool, as_json: bool) -> None:
    """Download or update MODEL, and print its path.

    MODEL is org/repo[:QUANT] on Hugging Face, ms://org/repo[:QUANT] on ModelScope, a name that
    `tightfit models` lists, or a folder of safetensors to convert.
    """
    with terminal_progress() as progress:
        pulled = pull_model(model, progress, verify=verify)
    click.echo(json.dumps(pulled.to_json(), indent=2) if as_json else pulled.model.path)

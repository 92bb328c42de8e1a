"""The `tightfit` command: find the subcommand, and turn errors into messages and exit statuses."""

import importlib
import io
import re
import signal
import sys
from types import FrameType

import click

from tightfit.engine.closing import watch_for_closing
from tightfit.errors import TightfitError
from tightfit.windows import forbid_error_dialogs

COMMANDS = (
    "run",
    "serve",
    "plan",
    "tune",
    "bench",
    "doctor",
    "pull",
    "models",
    "engine",
    "conversations",
)
# What people who know Ollama or Docker type.
_GUESSES = {
    **dict.fromkeys(("list", "ls", "model", "images"), "`tightfit models` lists the models."),
    **dict.fromkeys(("rm", "remove", "delete"), "`tightfit models remove MODEL` removes a model."),
    "download": "`tightfit pull MODEL` downloads a model.",
    "show": "`tightfit plan MODEL` shows how a model would run.",
    "ps": "A running server shows its loaded models on its page /tightfit, and `tightfit models` "
    "lists those on disk.",
    "stop": "Ctrl-C stops a server, and `tightfit serve --idle-unload` unloads idle models.",
}


def refuse_guess(ctx: click.Context, name: str) -> None:
    """Name the right command in place of one that other tools have."""
    if name in _GUESSES and not ctx.resilient_parsing:
        ctx.fail(f"No such command {name!r}. {_GUESSES[name]}")


class _Commands(click.Group):
    """Imports a command's module only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            refuse_guess(ctx, cmd_name)
            return None
        command: click.Command = getattr(
            importlib.import_module(f".{cmd_name}", __name__), cmd_name
        )
        for param in command.params if ctx.resilient_parsing else ():
            if re.search("FILE|MODEL", param.make_metavar(ctx)):  # or the shell would offer none
                param.type = click.Path()
        return command


@click.group(
    "tightfit",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tightfit")
def tightfit() -> None:
    """Run large language models with long contexts on small machines."""


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)  # unwinds the stack, so that everything is cleaned up


def main() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows would give a pipe its legacy code page
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):  # the last two: its terminal was closed
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    watch_for_closing()
    forbid_error_dialogs()
    try:
        sys.exit(
            tightfit.main(prog_name="tightfit", standalone_mode=False, windows_expand_args=False)
        )
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except TightfitError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        click.echo(f"Error: {error.strerror or error}{place}.", err=True)
        sys.exit(1)

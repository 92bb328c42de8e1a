"""`tightfit doctor`."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import click
import psutil

from tightfit.cli import tightfit
from tightfit.cli.conversations import folder_option
from tightfit.cli.importing import open_source
from tightfit.cli.options import Request
from tightfit.cli.sweeps import sweep
from tightfit.conversations.store import default_folder
from tightfit.doctor.checkup import check_described, check_this_machine
from tightfit.doctor.examine import Verdict, judge_all
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ListenOptions
from tightfit.doctor.own_command import OwnRequest, Parser
from tightfit.doctor.secrets import cleaned
from tightfit.doctor.suggestion import suggested_words
from tightfit.errors import BadInput
from tightfit.home import expand_user
from tightfit.machine.file import read_machine
from tightfit.model.locate import locate
from tightfit.model.model import Model
from tightfit.report import findings as report
from tightfit.report.scripts import typed_line


@click.command()
@click.argument("file", required=False)
@click.option("-m", "--model", "spec", metavar="MODEL", help="Instead of the one the file names.")
@click.option("--machine", type=Path, metavar="FILE", help="Judge for the machine in a TOML file.")
@click.option("--engine", metavar="ENGINE", help="Judge for this engine, not a current llama.cpp.")
@folder_option
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(
    file: str | None,
    spec: str | None,
    machine: Path | None,
    engine: str | None,
    folder: Path | None,
    as_json: bool,
) -> None:
    """Check a launch script, an engine's log, or this machine.

    FILE is read and never run; - or a pipe gives it on standard input. The exit status is 1 if an
    error is found.
    """
    source, machine = open_source(file), machine and expand_user(machine)
    model = locate(spec, download=False) if spec else None
    if source is None:
        conversations = expand_user(folder or default_folder()).absolute()
        checkup = (
            check_described(read_machine(machine))
            if machine
            else check_this_machine(engine, model, conversations)
        )
        _print(report.checkup_json(checkup) if as_json else report.checkup_lines(checkup))
        return _exit(checkup.findings)

    verdicts = judge_all(source, machine, engine, model, Parser(_valued_flags, _parse_own))
    commands = [
        typed_line(
            cleaned(suggested_words(each, spec if _is_for(each, model) else None), source.keys),
            _shell(),
        )
        for each in verdicts
    ]
    lines = [
        line
        for verdict, command in zip(verdicts, commands, strict=True)
        for line in ("", *report.verdict_lines(verdict, command, bool(source.logged)))
    ]
    if source.logged or not verdicts:
        lines += ["", click.style("The log", bold=True), *report.finding_lines(source.logged, True)]
    whole = report.file_json(verdicts, commands, source.logged) if as_json else lines[1:]
    _print(cleaned(whole, source.keys))
    return _exit([*source.logged, *(finding for each in verdicts for finding in each.findings)])


def _command(name: str) -> click.Command:
    command = tightfit.get_command(click.Context(tightfit), name)
    assert command
    return command


def _valued_flags(name: str) -> set[str]:
    options = (each for each in _command(name).params if isinstance(each, click.Option))
    return {flag for each in options if not each.is_flag for flag in each.opts}


def _parse_own(words: Sequence[str]) -> OwnRequest:
    """Parse the words of one of our own commands, without running it."""
    try:
        with redirect_stderr(io.StringIO()):  # its notes are for a real start, and may hold a key
            values = _command(words[0]).make_context(words[0], list(words[1:])).params
    except click.UsageError as error:
        raise BadInput(error.format_message()) from None
    model = values.get("model") or next(iter(values.get("models") or ()), None)
    values = sweep(values)[0][1] if words[0] == "bench" else values
    request = Request.of(values | {"model": model})
    may_listen = any(map(values.get, ("api_key", "allow_anyone", "config", "script")))
    listen = ListenOptions(values["host"] if words[0] == "serve" else None, locked=may_listen)
    return OwnRequest(model, request.projector, request.goal, listen)


def _is_for(verdict: Verdict, model: Model | None) -> bool:
    return model is not None and model.family == verdict.case.launch.invocation.family


def _print(result: dict[str, Any] | Iterable[str]) -> None:
    click.echo(json.dumps(result, indent=2) if isinstance(result, dict) else "\n".join(result))


def _exit(findings: Sequence[Finding]) -> None:
    if any(finding.severity == "error" for finding in findings):
        raise click.exceptions.Exit(1)


def _shell() -> str:
    """The one that the user will paste a command into."""
    if sys.platform != "win32":
        return "sh"
    shells = {"cmd.exe": "cmd", "bash.exe": "sh", "pwsh.exe": "powershell"}
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if (name := parent.name().lower()) in (*shells, "powershell.exe"):
                return shells.get(name, "powershell")
    return "powershell"

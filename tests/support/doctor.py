"""Run the doctor in this process, which is faster."""

import json
import shlex
from pathlib import Path

from click.testing import CliRunner

from tightfit.cli import tightfit as command

EXAMPLES = Path(__file__).parents[2] / "examples"


def rig(name):
    return EXAMPLES / "machines" / f"{name}.toml"


def run(*arguments, text=None):
    return CliRunner().invoke(command, list(map(str, arguments)), text, catch_exceptions=False)


def report(script, machine="p2000", model=None):
    source, text = (script, None) if isinstance(script, Path) else ("-", script)
    given = ("--model", model) if model else ()
    done = run("doctor", source, "--machine", rig(machine), "--json", *given, text=text)
    found = json.loads(done.stdout)
    assert done.exit_code == any(each["severity"] == "error" for each in found["findings"])
    return found


def said(found, *severities):
    return {
        each["code"]: f"{each['message']} {each['fix']}"
        for each in found["findings"]
        if each["severity"] in (severities or ("error", "warning"))
    }


def plan_of(found, machine):
    _, serve, *words = shlex.split(found["command"])
    assert serve == "serve"
    return json.loads(run("plan", *words, "--machine", rig(machine), "--json").stdout)

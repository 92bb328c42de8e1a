"""Reading a user's script, for `doctor` and for `serve --from`."""

import os
import select
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tightfit.cli.lineup import ModelEntry
from tightfit.cli.options import Request
from tightfit.cli.starting import say
from tightfit.doctor.examine import Source, judge, read_source
from tightfit.doctor.places import is_here
from tightfit.doctor.rewrite import Rewrite
from tightfit.doctor.scripts.invocation import Invocation, shown
from tightfit.doctor.scripts.llama_bench import BENCH
from tightfit.doctor.secrets import without_keys
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.home import expand_user
from tightfit.model.locate import locate
from tightfit.report.findings import left_out_lines
from tightfit.runtime.survey import parse_workers
from tightfit.settings import KNOBS
from tightfit.text import read_stream, read_text

_LISTEN_OPTIONS = ("host", "port", "api_key")
_PIPE_SECONDS = 2  # for a first byte: a pipe may be left open by a caller that sends nothing


def open_source(file: str | None) -> Source | None:
    """None if there is no file, and nothing is piped in."""
    if file not in (None, "-"):
        path = expand_user(str(file))
        return read_source(read_text(path), path)
    if file is None and not _is_piped():
        return None
    text = read_stream(sys.stdin.buffer, "Standard input")
    return read_source(text, None) if file or text.strip() else None


def _is_piped() -> bool:
    with suppress(OSError, ValueError, AttributeError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            return sys.platform == "win32" or any(select.select([sys.stdin], [], [], _PIPE_SECONDS))
        return stat.S_ISREG(mode)
    return False


def script_entries(
    file: str, entry: str | None, typed: dict[str, Any], allow_anyone: bool
) -> tuple[dict[str, Any], list[ModelEntry]]:
    """Return the values that a script has for the server, and the models that it runs."""
    source = _open_script(file)
    every = source.invocations
    if entry or typed["model"] or len(every) == 1 or not all(each.name for each in every):
        invocation = _chosen(every, entry)
        own = _changes(typed, _with_script(file, source, invocation, typed, allow_anyone))
        listen = {name: own.pop(name) for name in _LISTEN_OPTIONS if name in own}
        return listen, [_entry(invocation, own | {"model": typed["model"] or own["model"]})]
    entries, keys = [], []
    for each in every:
        try:
            own = _changes(typed, _with_script(f"{each.name} of {file}", source, each, typed, True))
        except BadInput as error:
            say(f"{each.name} is not served. {error}")
            continue
        keys += [own["api_key"]] if "api_key" in own else []
        # An entry's address is where llama-swap finds it, and not where clients do.
        own = {name: value for name, value in own.items() if name not in _LISTEN_OPTIONS}
        found = _entry(each, own | {"alias": each.name})
        other_names = (*found.aliases, *([own["alias"]] if "alias" in own else ()))
        entries.append(replace(found, aliases=other_names, optional=True))
    if not entries:
        raise BadInput(
            f"No entry of {file} can run here. Name a MODEL, and give --entry one of: "
            f"{', '.join(str(each.name) for each in every)}."
        )
    return {"api_key": ",".join(keys)} if keys else {}, entries


def _open_script(file: str) -> Source:
    source = open_source(file)
    if not (source and source.invocations):
        raise BadInput(f"{file} is a log without a command in it. Give --from a launch script.")
    if not (others := tuple(each for each in source.invocations if not each.is_own)):
        raise BadInput(f"{file} runs tightfit already. Run it as it is.")
    # A benchmark before a server's start is no second command to choose from.
    servers = tuple(each for each in others if each.program != BENCH)
    return replace(source, invocations=servers or others)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if before[name] != value}


def _entry(invocation: Invocation, own: dict[str, Any]) -> ModelEntry:
    for key in invocation.unread:
        say(f"Left out {key}: tightfit has no such setting.")
    idle = {"idle_unload": invocation.idle_seconds} if invocation.idle_seconds else {}
    return ModelEntry(own | idle, invocation.aliases)


def _with_script(
    file: str, source: Source, invocation: Invocation, typed: dict[str, Any], allow_anyone: bool
) -> dict[str, Any]:
    """Return the values of `serve`'s options, with the script's wherever none was typed."""
    typed = typed | {"engine_args": ()}  # `Flags` adds the typed ones to the script's
    request = Request.of(typed)
    given = locate(typed["model"], download=False) if typed["model"] else None
    if given and given.family != invocation.family:
        raise BadInput(
            f"{file} is for {invocation.family}, and {given.path.name} for {given.family}. "
            "Name another model, or leave out --from."
        )
    environment = (
        family_of(invocation).examiner().environment(None, request.setup.engine, own_engine=True)
    )
    verdict = judge(invocation, source.folder, environment, given, request.goal)
    launch = verdict.case.launch
    if not given and launch.on_hub and launch.model:
        given = locate(launch.model, download=False)
        verdict = judge(invocation, source.folder, environment, given, request.goal)
    elif not (given or is_here(launch.model or "")):
        lack = f"{shown(launch.model)} is not here" if launch.model else "it names no model"
        message = f"Cannot run {file}: {lack}. Name the model: tightfit serve MODEL --from FILE."
        raise BadInput(without_keys(message, source.keys))
    if launch.listen.locked and not (
        launch.listen.api_key or typed["api_key"] or os.environ.get("TIGHTFIT_API_KEY")
    ):
        raise BadInput(
            f"{file} asks for a key that it does not hold itself. Give --api-key, or set "
            "TIGHTFIT_API_KEY."
        )
    rewrite = verdict.rewrite
    if allow_anyone or typed["api_key"] or typed["host"]:  # the user has decided who may connect
        left_out = tuple(each for each in rewrite.left_out if each.code != "open-to-network")
        rewrite = replace(rewrite, listen=launch.listen, left_out=left_out)
    remarks = [each.message for each in verdict.findings if each.code == "broken-continuation"]
    for line in (*remarks, *left_out_lines(rewrite.left_out)):
        say(without_keys(line, source.keys))
    return _merged(typed, rewrite)


def _merged(typed: dict[str, Any], rewrite: Rewrite) -> dict[str, Any]:
    goal, listen = rewrite.goal, rewrite.listen
    no_vision = typed["no_mmproj"] or (goal.pinned.get("vision") is False and not rewrite.projector)
    imported = {
        **{name: value for name, value in goal.pinned.items() if name in KNOBS},
        **{
            "total_context": goal.total_context,
            "vram": goal.vram,
            "ram": goal.ram,
            "model": rewrite.model,
        },
        **{
            "host": listen.host,
            "port": listen.port,
            "alias": listen.alias,
            "api_key": listen.api_key,
        },
        "mmproj": None if no_vision else rewrite.projector,
    }
    values = typed | {name: value for name, value in imported.items() if typed[name] is None}
    return values | {
        "no_mmproj": no_vision,
        **{
            name: typed[name] or (goal.pinned.get(name, ()),)
            for name, knob in KNOBS.items()
            if knob.repeats
        },
        "rpc": typed["rpc"] or ((parse_workers(rewrite.rpc),) if rewrite.rpc else ()),
    }


def _chosen(invocations: Sequence[Invocation], entry: str | None) -> Invocation:
    plain = [each for each in invocations if each.by_default or len(invocations) == 1]
    if entry is None and len(plain) == 1:
        return plain[0]
    numbered = {str(number): each for number, each in enumerate(invocations, 1)}
    named = {name: each for each in invocations if (name := each.name or each.choice)}
    if found := (numbered | named).get(entry or ""):
        return found
    choices = (
        each.name or each.choice or f"{number} (line {each.line})"
        for number, each in numbered.items()
    )
    problem = "The file holds several commands" if entry is None else f"The file has no {entry!r}"
    raise BadInput(f"{problem}. Give --entry one of: {', '.join(choices)}.")

"""Read a llama.cpp command."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tightfit.doctor.arguments import Argument, read_arguments
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import UNLIMITED, ListenOptions, ParsedCommand
from tightfit.doctor.places import is_here, resolve, seen_from_outside
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, shown
from tightfit.doctor.scripts.yaml_files import ASSIGNED_PORT
from tightfit.doctor.secrets import quotable
from tightfit.engine.flags import Dialect
from tightfit.engine.other_flags import goes_to_the_engine
from tightfit.errors import BadInput
from tightfit.parsers import ALL_LAYERS, scaled_paths, whole
from tightfit.settings import KNOBS, SPEC_TYPES
from tightfit.units import parse_tokens

_SECRET = ("--api-key", "--hf-token", "--connect-code")
_PATHS = ("--model", "--mmproj", "--model-draft")
_BACKTRACKS = re.compile(r"[*+}]\)+[*+{]|(?:\.[*+].{0,9}){5}")
_FROM_TOO_MUCH = "tightfit does not try a pattern that could take hours to match. Simplify it."


def llama_launch(invocation: Invocation, folder: Path, dialect: Dialect | None) -> ParsedCommand:
    """`dialect` is that of the build that is to run it, if one was named."""
    arguments, findings = read_arguments(invocation)
    pins: dict[str, Any] = {}
    others: dict[str, str] = {}
    spelled: dict[str, str] = {}
    passable: dict[str, tuple[str, ...]] = {}
    for name, argument in arguments.items():
        findings += _refusals(argument, dialect)
        flag, value = argument.flag, argument.value
        if name in _PATHS or (flag.setting and KNOBS[flag.setting].is_file):
            value = resolve(value, invocation, folder)
        setting = "total_context" if name == "--ctx-size" else flag.setting
        if name == "--cpu-moe":
            setting, value = "cpu_moe_layers", str(ALL_LAYERS)
        key = setting or (name if argument.on else flag.off[0 if name == "--mmproj-auto" else -1])
        plain = setting and flag.values and not argument.spelled.isupper()
        spelled[key] = f"{argument.spelled} {shown(value)[:60]}" if plain else argument.spelled
        if not setting:
            others[key] = value
            if goes_to_the_engine(name) and not flag.instead and UNKNOWN not in value:
                passable[key] = _words_of(argument, invocation, folder)
        elif UNKNOWN in "".join((*argument.earlier, value)):
            findings.append(_unresolved(argument))
        elif not (flag.values or name == "--cpu-moe"):
            pins[setting] = argument.on
        elif setting == "spec_type" and not set(value.split(",")) <= set(SPEC_TYPES):
            others[name], spelled[name] = value, spelled[key]
        elif setting == "adapters":
            lists = (_parsed(argument, scaled_paths, text, findings) for text in argument.values)
            pairs = (pair for found in lists for pair in found or ())
            pins[setting] = tuple((resolve(path, invocation, folder), x) for path, x in pairs)
        elif setting in KNOBS and not KNOBS[setting].is_listed:
            each = (_parsed(argument, _parser(setting), text, findings) for text in argument.values)
            pins[setting] = sum(filter(None, each), ())
        elif (parsed := _parsed(argument, _parser(setting), value, findings)) is not None:
            pins[setting] = parsed

    port = others.pop("--port", ASSIGNED_PORT)
    number = None
    if UNKNOWN not in port:
        number = _parsed(arguments["--port"], whole(0, 65535), port, findings)
    host, alias, key_text = (others.pop(name, None) for name in ("--host", "--alias", "--api-key"))
    if host and UNKNOWN in host:
        findings.append(_unresolved(arguments["--host"]))
    host, number = seen_from_outside(invocation.container, _known(host), number)
    locked = bool(key_text) or "--api-key-file" in others
    listen = ListenOptions(host, number, _known(alias), _known(key_text), locked)
    repository = others.pop("--hf-repo", None)
    if repository and (file := others.pop("--hf-file", None)):
        repository = f"{repository.partition(':')[0]}:{file}"
    model, projector = others.pop("--model", None), others.pop("--mmproj", None)
    on_hub = bool(repository and not model)
    return ParsedCommand(
        invocation,
        pins,
        spelled,
        others,
        listen,
        model or repository,
        on_hub,
        projector,
        (*findings,),
        passable,
    )


def _words_of(argument: Argument, invocation: Invocation, folder: Path) -> tuple[str, ...]:
    """Return a flag as an engine that runs in another folder needs it."""
    flag = argument.flag
    spelled = (
        argument.spelled
        if argument.spelled[0] == "-"
        else (flag.on if argument.on else flag.off)[-1]
    )
    words: list[str] = []
    for value in argument.values:
        path = resolve(value, invocation, folder) if value else value
        values = value.split() if flag.values > 1 else [path if is_here(path) else value]
        words += [spelled, *values[: flag.values]]
    return tuple(words)


def keys_of(invocation: Invocation) -> set[str]:
    arguments, _ = read_arguments(invocation)
    values = [arguments[name].value for name in _SECRET if name in arguments]
    return {key.strip() for value in values if UNKNOWN not in value for key in value.split(",")}


def _known(value: str | None) -> str | None:
    return value if value and UNKNOWN not in value else None


def _parser(setting: str) -> Callable[[str], Any]:
    parse: Any = parse_tokens if setting == "total_context" else KNOBS[setting].parse

    def lenient(value: str) -> Any:
        if setting in KNOBS and KNOBS[setting].metavar == "N":  # llama.cpp reads 40.0 as 40
            value = re.sub(r"^(-?\d+)\.0*$", r"\1", value)
        if (setting, value) == ("prompt_cache", "-1"):
            return UNLIMITED
        if setting in KNOBS and value in KNOBS[setting].unusable:
            return None
        if setting == "tensor_overrides" and _BACKTRACKS.search(value):
            raise BadInput(_FROM_TOO_MUCH)
        if setting == "spec_type":  # of several, a draft is the one that takes memory
            kinds = value.split(",")
            return parse(next((kind for kind in kinds if kind.startswith("draft-")), kinds[-1]))
        return value if setting in KNOBS and KNOBS[setting].is_file else parse(value)

    return lenient


def _parsed(
    argument: Argument, parse: Callable[[str], Any], value: str, findings: list[Finding]
) -> Any:
    spelled = argument.spelled
    is_text = (name := argument.flag.setting) and KNOBS[name].metavar == "TEXT"
    value = value if is_text else value.strip()
    try:
        parsed = parse(value)
    except (BadInput, OverflowError, RecursionError) as error:  # the last two: from a regex
        message, fix = f"{spelled}: {quotable(str(error))[:300]}", "Correct it, or leave it out."
        findings.append(Finding("bad-value", "error", message, fix, harmful=(spelled,)))
        return None
    if argument.flag.name == "--ctx-size" and not value.isdecimal():
        read = re.sub(r"\D.*", "", value) or "no"
        message = f"llama.cpp reads {spelled} {value} as {read} tokens: it stops at the digits."
        findings.append(Finding("bad-value", "error", message, f"Write {spelled} {parsed}."))
    return parsed


def _unresolved(argument: Argument) -> Finding:
    return Finding(
        "unresolved-value",
        "info",
        f"Only running the script would tell {argument.spelled} {shown(argument.value)[:60]}, "
        "so it counts as not given.",
        "Write the value out to have it checked.",
        harmful=(argument.spelled,),
    )


def _refusals(argument: Argument, dialect: Dialect | None) -> list[Finding]:
    flag, spelled = argument.flag, argument.spelled
    # Builds that removed a flag may still list it, to say so.
    if dialect and dialect.first_of(flag.on) and not (flag.instead and flag.values):
        return []
    if flag.instead:
        effect = "ignore it" if spelled.isupper() else "refuse to start with it"
        message = f"{spelled} was removed from llama.cpp: builds of December 2026 {effect}."
        severity: Any = "warning" if spelled.isupper() else "error"
        harmful = () if flag.setting else (spelled,)  # tightfit still takes those
        return [Finding("removed-flag", severity, message, flag.instead, harmful=harmful)]
    if dialect:
        message = f"The llama-server given to --engine has no {spelled}."
        return [Finding("engine-too-old", "error", message, "Use a newer one, or leave it out.")]
    return []

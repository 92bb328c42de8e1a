"""llama-swap's configuration, and Docker Compose's."""

import re
from collections.abc import Iterator
from dataclasses import replace

import yaml

from tightfit.doctor.scripts.batch import split_windows
from tightfit.doctor.scripts.commands import PROGRAMS, in_image, invocations
from tightfit.doctor.scripts.docker import describe
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, Statement
from tightfit.doctor.scripts.sh import Sh
from tightfit.doctor.scripts.variables import Variables
from tightfit.doctor.secrets import printable
from tightfit.errors import BadInput

_MACRO = re.compile(r"\$\{([\w.-]{1,99})\}")
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\|\.exe\b")
_DOUBLE_QUOTED = r'(?<!\\)"(?:\\"|[^"])*+"'
_DEEPEST = 8  # macros within macros, and mappings merged into mappings
_READ_OR_NEEDLESS = (
    *("models", "macros", "cmd", "env", "aliases", "ttl", "globalTTL", "name", "description"),
    *("proxy", "checkEndpoint", "healthCheckTimeout", "startPort", "cmdStop", "logLevel"),
)
ASSIGNED_PORT = f"{UNKNOWN}${{PORT}}"


def read_yaml(text: str) -> Iterator[Invocation]:
    try:
        # Nodes keep their line numbers, and an alias is not copied out.
        top = _mapping(yaml.compose(text, yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # its message would quote the line
        place = f"Line {mark.line + 1}" if mark else "The file"
        raise BadInput(f"{place} is not valid YAML. Check its indentation and quotes.") from None
    macros = Variables()
    untold = [key for key in top if key not in _READ_OR_NEEDLESS]
    for name, node in _mapping(top.get("models")).items():
        entry = _mapping(node)
        defined = _mapping(top.get("macros")) | _mapping(entry.get("macros"))
        for found in _swapped(name, entry, {key: _text(x) for key, x in defined.items()}, macros):
            ttl = _text(entry.get("ttl") or top.get("globalTTL"))
            seconds = int(ttl) if re.fullmatch("[0-9]{1,9}", ttl) else None
            aliases = tuple(_entries(entry.get("aliases")))
            unread = [f"{key} of {name}" for key in entry if key not in _READ_OR_NEEDLESS]
            unread, untold = [*unread, *untold], []  # the file's own go with its first entry
            yield replace(found, aliases=aliases, idle_seconds=seconds, unread=tuple(unread))
    for name, node in _mapping(top.get("services")).items():
        if service := _service(name, node):
            yield service


def _swapped(
    name: str, entry: dict[str, yaml.Node], macros: dict[str, str], store: Variables
) -> Iterator[Invocation]:
    if "cmd" not in entry:
        return
    macros = macros | {"MODEL_ID": name}
    for key, value in macros.items():
        store.assign(key, [value])

    def expand(match: re.Match[str]) -> str:
        return (store.text(match[1]) if match[1] in macros else None) or (
            "" if macros.get(match[1]) == "" else match[0]
        )

    command = _text(entry["cmd"])
    for _ in range(_DEEPEST):
        command = _MACRO.sub(expand, command)
    # No shell reads it: lines are joined, with or without a backslash.
    lines = (line.strip() for line in _MACRO.sub(rf"{UNKNOWN}\g<0>", command).split("\n"))
    command = " ".join(line.removesuffix("\\") for line in lines if not line.startswith("#"))
    environment = dict(each.partition("=")[::2] for each in _entries(entry.get("env")))
    if words := _split(command):
        statement = Statement(entry["cmd"].start_mark.line + 1, words, environment)
        yield from (replace(found, name=name) for found in invocations([statement]))


def _service(name: str, node: yaml.Node) -> Invocation | None:
    entry = _mapping(node)
    keys = {"environment": "--env", "volumes": "--volume", "ports": "--publish"}
    options = {flag: list(map(_interpolated, _entries(entry.get(x)))) for x, flag in keys.items()}
    # Each may also be written out as a mapping.
    for port in _mappings(entry.get("ports")):
        parts = (port.get("host_ip"), port.get("published"), port.get("target"))
        options["--publish"].append(":".join(filter(None, parts)))
    for volume in _mappings(entry.get("volumes")):
        options["--volume"].append(f"{volume.get('source', '')}:{volume.get('target', '')}")
    options["--network"] = [_text(entry.get("network_mode"))]
    resources = _mapping(_mapping(entry.get("deploy")).get("resources"))
    limits = entry.get("mem_limit"), _mapping(resources.get("limits")).get("memory")
    options["--memory"] = [_interpolated(_text(limit)) for limit in limits]
    if entry.keys() & {"gpus", "deploy", "runtime", "devices"}:
        options["--gpus"] = []
    image = _text(entry.get("image"))
    environment, container = describe(image, options, {})
    program, words = _words(entry.get("entrypoint")), _words(entry.get("command"))
    if program and re.search(PROGRAMS, program[0]):
        words = program + words
    line = node.start_mark.line + 1
    found = Invocation("llama-server", (), line, environment, name, container=container)
    return in_image(found, image, words)


def _words(node: yaml.Node | None) -> list[str]:
    return list(map(_interpolated, _entries(node))) or _split(_interpolated(_text(node)))


def _mappings(node: yaml.Node | None) -> Iterator[dict[str, str]]:
    for each in node.value if isinstance(node, yaml.SequenceNode) else ():
        if fields := _mapping(each):
            yield {key: _interpolated(_text(value)) for key, value in fields.items()}


def _interpolated(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        words = [word for each in Sh(f': "{match[0]}"').statements() for word in each.words]
        return " ".join(words[1:])

    return re.sub(r"\$\{[^{}]{1,999}\}|\$\w+", value, text)


def _split(command: str) -> list[str]:
    if _WINDOWS_PATH.search(command) or "'" not in re.sub(_DOUBLE_QUOTED, "", command):
        return split_windows(command)
    quoted = f"'[^']*'|{_DOUBLE_QUOTED}"
    return [re.sub(quoted, _unquoted, word) for word in re.findall(rf"(?:{quoted}|\S)+", command)]


def _unquoted(match: re.Match[str]) -> str:
    inner = match[0][1:-1]
    return inner if match[0].startswith("'") else inner.replace('\\"', '"')


def _mapping(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """With the entries of those that it merges, under its own."""
    found: dict[str, yaml.Node] = {}
    for _ in range(_DEEPEST):
        if not isinstance(node, yaml.MappingNode):
            break
        own = {_text(key): value for key, value in node.value}
        node = own.pop("<<", None)
        found = own | found
    return found


def _entries(node: yaml.Node | None) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [_text(each) for each in node.value]
    return [f"{key}={_text(value)}" for key, value in _mapping(node).items()]


def _text(node: yaml.Node | None) -> str:
    """YAML's escapes can spell control characters."""
    return printable(node.value) if isinstance(node, yaml.ScalarNode) else ""

"""Pick the engine's commands out of a script's statements."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from tightfit.doctor.scripts.batch import Batch
from tightfit.doctor.scripts.docker import read_run
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, Statement
from tightfit.doctor.scripts.powershell import PowerShell
from tightfit.doctor.scripts.sh import Sh
from tightfit.errors import BadInput
from tightfit.families import all_families
from tightfit.units import parse_size

PROGRAMS = "|".join(
    name for each in all_families() for name in (each.program, *each.other_programs)
)
BARE_ENDINGS = tuple(each.ending for each in all_families() if not each.needs_model_flag)
_PROGRAM = re.compile(rf"(?i)({PROGRAMS})(?:[-_][\w.-]+)?(?:\.exe)?")
_FLAG = re.compile(r"[-\u2013\u2014]{1,2}[A-Za-z]")
_WRAPPERS = (
    *("exec", "sudo", "env", "nohup", "time", "nice", "taskset", "numactl", "setsid", "stdbuf"),
    *("caffeinate", "timeout", "command", "start", "call", "cmd", "wsl", "screen", "tmux"),
    *("sh", "bash", "eval", "invoke-expression", "iex", "pwsh", "powershell", "prime-run"),
    *("systemd-run", "ionice", "chrt", "prlimit"),
)
_SHELLS: dict[str, type[Batch | PowerShell | Sh]] = {
    "cmd": Batch,
    **dict.fromkeys(("invoke-expression", "iex", "pwsh", "powershell"), PowerShell),
}
_OTHERS = re.compile(r"echo|printf|write-\w+|tightfit|uvx?|python[\d.]*|llama-[\w-]+|ninfer\w+")
_PYTHONS = re.compile(r"uvx?|pipx|py|python[\d.]*")
_WITH_A_MODEL = ("serve", "run", "plan", "tune", "bench")
_ABOUT_A_PROGRAM = {"pkill", "pgrep", "killall", "systemctl", "journalctl", "docker", "podman"}
_NOT_A_LAUNCH = {"--version", "--help", "-h", "--list-devices"}
_CAP = re.compile(r"(?:-p|--property=)?Memory(?:Max|High|Limit)=(.*)")


def invocations(statements: Iterable[Statement], nested: bool = False) -> Iterator[Invocation]:
    for statement in _mended(statements):
        cap = memory_cap(statement.words) if "systemd-run" in map(_name, statement.words) else None
        if found := _invocation(statement):
            if not _NOT_A_LAUNCH & set(found.words):
                yield replace(found, memory_cap=found.memory_cap or cap)
        elif not nested and _name(statement.words[0]) in _WRAPPERS and " " in statement.words[-1]:
            # As in bash -c "...".
            shell = next(filter(None, map(_SHELLS.get, map(_name, statement.words))), Sh)
            for inner in invocations(shell(statement.words[-1]).statements(), nested=True):
                environment = {**statement.environment, **inner.environment}
                yield replace(
                    inner,
                    line=statement.line,
                    environment=environment,
                    memory_cap=inner.memory_cap or cap,
                )


def memory_cap(properties: Iterable[str]) -> int | None:
    """Return the lowest of the limits among systemd's properties."""
    sizes = (_size(match[1]) for match in map(_CAP.fullmatch, properties) if match)
    return min(filter(None, sizes), default=None)


def _size(text: str) -> int | None:
    with suppress(BadInput):  # such as infinity, or a share of the RAM
        return parse_size(text)
    return None


def _mended(statements: Iterable[Statement]) -> Iterator[Statement]:
    """A line that starts with a flag was meant for the command before it."""
    last = None
    for statement in statements:
        if last and _FLAG.match(statement.words[0]):
            last.words += statement.words
            why = "it starts with a flag, and the line before it is not continued"
            last.breaks += [(statement.line, why), *statement.breaks]
            continue
        if last:
            yield last
        last = statement
    if last:
        yield last


def _invocation(statement: Statement) -> Invocation | None:
    words, head = statement.words, _name(statement.words[0])
    wrapped = head in _WRAPPERS
    found = Invocation(
        "llama-server", (), statement.line, breaks=tuple(statement.breaks), folder=statement.folder
    )
    for index, word in enumerate(words[: 32 if wrapped or _PYTHONS.fullmatch(head) else 1]):
        if _name(word) == "tightfit" and "".join(words[index + 1 : index + 2]) in _WITH_A_MODEL:
            assigned = (each.partition("=") for each in words[:index] if "=" in each)
            environment = statement.environment | {key: value for key, _, value in assigned}
            found = replace(found, program="tightfit", environment=environment)
            return replace(found, words=tuple(words[index + 1 :]))
    for index, word in enumerate(words[: 32 if wrapped else 1]):
        name, rest = _name(word), words[index + 1 :]
        assigned = (each.partition("=") for each in words[:index] if each.startswith("LLAMA_"))
        environment = statement.environment | {key: value for key, _, value in assigned}
        if name in ("docker", "podman") and "run" in rest[:2]:
            return _in_container(found, rest[rest.index("run") + 1 :], environment)
        if name == "llama" and rest[:1] == ["serve"]:
            return replace(found, words=tuple(rest[1:]), environment=environment)
        if (program := _PROGRAM.fullmatch(name)) and (not index or _is_run(words[:index], rest)):
            found = replace(found, environment=environment, path=word)
            return replace(found, program=program[1], words=tuple(rest))
    rest = words[len(_leading(words)) :]
    if _names_a_model(rest) and not any(_OTHERS.fullmatch(_name(x)) for x in _leading(words)):
        return replace(found, words=tuple(rest), environment=statement.environment, path=words[0])
    return None


def _is_run(before: list[str], after: list[str]) -> bool:
    """Behind a wrapper, the program's name may also be a window's title, a service or a file."""
    following = list(map(_name, _leading(after)))
    if any(_PROGRAM.fullmatch(name) or name in _WRAPPERS for name in following):
        return False
    if _ABOUT_A_PROGRAM & set(map(_name, before)):
        return False
    if all(_name(word) in _WRAPPERS or "=" in word for word in before):
        return True
    if not after:
        return before[-1] not in ("-v", "-t", "which")
    return not following or after[0].startswith(UNKNOWN) or following[0].endswith(BARE_ENDINGS)


def _in_container(
    found: Invocation, words: list[str], outside: dict[str, str]
) -> Invocation | None:
    image, rest, environment, container = read_run(words, outside)
    return in_image(replace(found, environment=environment, container=container), image, rest)


def in_image(found: Invocation, image: str, words: list[str]) -> Invocation | None:
    cap = _size(found.container.memory or "") if found.container else None
    found = replace(found, path=image, memory_cap=cap)
    if words and (program := _PROGRAM.fullmatch(_name(words[0]))):
        return replace(found, program=program[1], words=tuple(words[1:]))
    if re.search(r"llama[.-]?(cpp|server)", image) or _names_a_model(words):
        return replace(found, words=tuple(words[words[:1] in (["--server"], ["-s"]) :]))
    return None


def _names_a_model(words: list[str]) -> bool:
    """How a program is told that goes by another name, or by a variable that is not set."""
    if not {"-m", "--model", "-hf"} & set(words):
        return False
    has_file = any(word.lower().endswith(".gguf") for word in words)
    return has_file or (any(UNKNOWN in word for word in words) and "-ngl" in words)


def _leading(words: list[str]) -> list[str]:
    return list(takewhile(lambda word: not _FLAG.match(word), words))


def _name(word: str) -> str:
    return re.split(r"[/\\]", word)[-1].strip().lower().removesuffix(".exe")

"""A command's words and variables as llama.cpp's flags, with what is wrong in their spelling."""

import difflib
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tightfit.doctor.finding import Finding
from tightfit.doctor.quoting import as_meant
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, shown
from tightfit.doctor.secrets import flag_only
from tightfit.engine.known_flags import SPELLINGS, VARIABLES, KnownFlag, is_off
from tightfit.parsers import is_scale

_FLAG = re.compile(r"(--?[A-Za-z][\w.-]{0,60})(=?)(.*)", re.S)
_TYPOGRAPHIC = re.compile(r"[\u2010-\u2015\u2212][-\u2010-\u2015]?(?=[A-Za-z])")
_ADDING_UP = ("--override-tensor", "--api-key", "--spec-type")
_REPEATABLE = (
    "--lora",
    "--control-vector",
    "--control-vector-scaled",
    "--logit-bias",
    "--override-kv",
    "--dry-sequence-breaker",
)
_MOST_MISTAKES, _MOST_REPEATS = 20, 1000


@dataclass(frozen=True)
class Argument:
    flag: KnownFlag
    spelled: str  # the flag or the variable, as the script has it
    value: str = ""
    on: bool = True
    earlier: tuple[str, ...] = ()  # its values before this one, if every one counts

    @property
    def values(self) -> tuple[str, ...]:
        return (*self.earlier, self.value)


def read_arguments(invocation: Invocation) -> tuple[dict[str, Argument], list[Finding]]:
    """By each flag's last name. The command line wins over variables, and the later flag wins."""
    findings: list[Finding] = []
    inherited = {each.flag.name: each for each in _variables(invocation.environment, findings)}
    typed: dict[str, Argument] = {}
    mended: list[Finding] = []
    for argument in _words(deque(as_meant(invocation.words, SPELLINGS, mended)), findings):
        name = argument.flag.name.replace("--lora-scaled", "--lora")  # which add to one list
        if (earlier := typed.pop(name, None)) and name in _ADDING_UP:
            argument = replace(argument, value=f"{earlier.value},{argument.value}"[:32_768])
        elif earlier and name in _REPEATABLE:
            argument = replace(argument, earlier=(*earlier.earlier, earlier.value)[-_MOST_REPEATS:])
        elif earlier and earlier != argument:
            message = f"{argument.spelled} is given more than once, and only the last counts."
            findings.append(Finding("repeated-flag", "info", message, "Remove the others."))
        typed[name] = argument
    arguments = inherited | typed
    if "--cpu-moe" in arguments:  # the two add up, in whichever order
        arguments.pop("--n-cpu-moe", None)
    return arguments, mended + findings


def _variables(environment: Mapping[str, str], findings: list[Finding]) -> Iterator[Argument]:
    for name, value in sorted(environment.items()):
        negated = VARIABLES.get(name.replace("_ARG_NO_", "_ARG_"))
        if flag := VARIABLES.get(name):
            if value and (flag.values or flag.off or not is_off(value)):
                yield Argument(flag, name, value.strip(), bool(flag.values) or not is_off(value))
        elif negated and negated.off:
            yield Argument(negated, name, on=False)
        elif name.startswith("LLAMA_ARG_"):
            findings.append(unknown_flag(name, list(VARIABLES), "ignores it"))


def _words(words: deque[str], findings: list[Finding]) -> Iterator[Argument]:
    last = "the program"
    while words and len(findings) < _MOST_MISTAKES:
        word = _with_plain_dashes(words.popleft(), findings)
        match = _FLAG.fullmatch(word)
        if not match or (UNKNOWN in word and not match[2]):
            findings.append(stray(word, last))
            last = word[word.index(UNKNOWN) :] if UNKNOWN in word else last
            continue
        spelled, equals, attached = match.groups()
        last = spelled = spelled.replace("_", "-") if spelled.startswith("--") else spelled
        if not (flag := SPELLINGS.get(spelled)):
            last = flag_only(spelled)
            findings.append(unknown_flag(last, list(SPELLINGS), "refuses to start with it"))
            if not (equals or attached) and words and not _is_flag(words[0]):
                words.popleft()  # its value, which might be a secret
        elif equals or attached:
            findings.append(_syntax(f"{spelled} and its value are one word", "Put them apart."))
            value = attached.strip()
            on = spelled in flag.on
            yield Argument(flag, spelled, value, on if flag.values else on != is_off(value))
        elif not flag.values:
            yield Argument(flag, spelled, on=spelled in flag.on)
        elif words and not _is_known(words[0]):
            values = [words.popleft() for _ in range(min(flag.values, len(words)))]
            if spelled == "--lora-scaled" and words and is_scale(words[0]):
                values[0] += f":{words.popleft()}"  # as it was written until December 2025
            yield Argument(flag, spelled, " ".join(values))
        elif flag.setting == "flash_attention":  # it was a switch until 2025
            findings.append(_syntax(f"{spelled} has no value", f"Write {spelled} on."))
            yield Argument(flag, spelled, "on")
        else:
            message, fix = f"{spelled} has no value.", "Give it one, or leave it out."
            findings.append(Finding("bad-value", "error", message, fix, harmful=(spelled,)))


def unknown_flag(name: str, known: list[str], effect: str, engine: str = "llama.cpp") -> Finding:
    sought = name.lower() if name.startswith("-") else name
    close = difflib.get_close_matches(sought, known, n=1, cutoff=0.75)
    hint = f"Did you mean {close[0]}?" if close else "Leave it out, unless your build has it."
    message = f"{engine} has no {name}, and {effect}. It may be a fork's, or mistyped."
    return Finding("unknown-flag", "warning", message, hint, harmful=(name,))


def _is_flag(word: str) -> bool:
    return bool(_FLAG.match(word) or _TYPOGRAPHIC.match(word))


def _is_known(word: str) -> bool:
    return _with_plain_dashes(word, []).partition("=")[0].replace("_", "-") in SPELLINGS


def _with_plain_dashes(word: str, findings: list[Finding]) -> str:
    if not (dash := _TYPOGRAPHIC.match(word)):
        return word
    bare = word[dash.end() :]
    findings.append(_syntax("A flag starts with a typographic dash", "Type its hyphens anew."))
    return f"-{bare}" if f"-{bare}" in SPELLINGS else f"--{bare}"


def _syntax(mistake: str, fix: str) -> Finding:
    return Finding("flag-syntax", "warning", f"{mistake}, which llama.cpp refuses.", fix)


def stray(word: str, last: str, engine: str = "llama.cpp") -> Finding:
    """The word is not quoted, since it might be the rest of a key."""
    if UNKNOWN in word + last:
        name = shown(word[word.index(UNKNOWN) :] if UNKNOWN in word else last)
        name = re.split(r"(?<=[\w)}%`])[^\w)}%`]", name)[0]
        message = f"Only running the script would tell which flags {name} adds."
        return Finding("unresolved-value", "info", message, "Write them out to have them checked.")
    return Finding(
        "stray-argument",
        "error",
        f"A word after {last} belongs to no flag, so {engine} refuses to start.",
        "Put quotes around a value with spaces, and its flag before each value.",
    )

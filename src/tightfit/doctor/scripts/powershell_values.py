"""PowerShell's values, and the operators and commands that scripts build paths and flags with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tightfit.doctor.scripts.batch import split_windows
from tightfit.doctor.scripts.conditions import Operand
from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.doctor.scripts.variables import OpenValue

_SAME_FILE = ("resolve-path", "convert-path", "get-item", "get-command", "rvpa")
_SAME_VALUE = ("path", "fullname", "providerpath", "source", "tostring", "trim", "toarray")
_NUMBER = re.compile(r"-?\d{1,18}")
_LONGEST = 32_768


@dataclass(frozen=True)
class Held:
    """What a variable or an expression holds. $null has no words."""

    words: Sequence[str] = ()
    kind: Literal["text", "number", "truth", "array"] = "text"
    table: Mapping[str, "Held"] = field(default_factory=dict)  # by keys in lower case
    source: OpenValue | None = None

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def operand(self) -> Operand:
        return Operand(self.text, self.source)


UNTOLD = Held([f"{UNKNOWN}(...)"])


def truth(holds: bool) -> Held:
    return Held([str(holds)], "truth")


def joined(values: Sequence[Held]) -> Held:
    words = [word for value in values for word in value.words]
    return Held(words, "array") if len(words) < _LONGEST else UNTOLD


def operated(left: Held, sign: str, right: Held) -> Held:
    """Return the result of an operator that does not compare."""
    source = left.source or right.source
    if sign == "+" and (left.kind == "array" or not left.words):
        return joined([left, right]) if "array" in (left.kind, right.kind) else right
    if sign == "+" and left.kind == "text" and UNKNOWN not in left.text[:1]:
        return Held([left.text + right.text], source=source)
    if sign == "+" and left.kind == "text" and right.kind != "number":
        return joined([left, right]) if right.kind == "array" else Held([left.text + right.text])
    if sign == "-join" and len(left.words) * len(right.text) < _LONGEST:
        return Held([right.text.join(left.words)], source=source)
    if sign == "-split" and right.text in (" ", r"\s+"):
        return Held(left.text.split(), "array")
    if sign == "-f" and len(left.text) * len(right.text) < 100 * _LONGEST:
        fields = {f"{{{at}}}": word for at, word in enumerate(right.words)}
        return Held([re.sub(r"\{[^{}]*\}", lambda x: fields.get(x[0], UNTOLD.text), left.text)])
    if left.kind == "number" and _NUMBER.fullmatch(left.text) and _NUMBER.fullmatch(right.text):
        first, second = int(left.text), int(right.text)
        results = {"+": first + second, "-": first - second, "*": first * second}
        results |= {"/": first // second} if second and not first % second else {}
        if sign in results:
            return Held([str(results[sign])], "number", source=source)
    return UNTOLD


def cast(value: Held, kind: str) -> Held:
    if re.search(r"\[|array|list", kind):
        return replace(value, kind="array")
    if re.match(r"u?int|long", kind):
        return replace(value, kind="number") if "." not in value.text else UNTOLD
    return replace(value, kind="text") if kind == "string" and value.kind != "array" else value


def member(value: Held, name: str) -> Held | None:
    if name in value.table:
        return value.table[name]
    if name in _SAME_VALUE:
        return value
    if name in ("count", "length") and value.kind == "array" and UNKNOWN not in value.text:
        return Held([str(len(value.words))], "number")
    if name in ("tolower", "toupper"):
        return replace(
            value, words=[value.text.lower() if name == "tolower" else value.text.upper()]
        )
    return None


def output_of(words: Sequence[str]) -> Held:
    """Return what a command prints, if it only works out a path or makes an empty list."""
    name, *rest = words or [""]
    name, flags = name.lower(), {word.lower() for word in rest if word.startswith("-")}
    if "-erroraction" in flags:
        rest = rest[: [word.lower() for word in rest].index("-erroraction")]
    paths = [word for word in rest if not word.startswith("-")]
    if name == "join-path" and paths:
        return Held(["/".join(paths)])
    if name in _SAME_FILE and len(paths) == 1:
        return Held(paths)
    if name == "split-path" and len(paths) == 1 and flags <= {"-parent", "-path", "-literalpath"}:
        folder = re.sub(r"[/\\][^/\\]*$", "", paths[0])
        return UNTOLD if folder == paths[0] else Held([folder])
    if name == "new-object" and re.search(r"(?i)list", "".join(paths)):
        return Held((), "array")
    return Held(["."]) if name in ("get-location", "pwd") else UNTOLD


def without_start_process(words: list[str]) -> list[str]:
    """It joins its -ArgumentList with spaces, and the program splits that again."""
    if not words or words[0].lower() != "start-process":
        return words
    own = re.compile(r"(?i)-(Wait|NoNewWindow|PassThru|(W\w+(Style|Directory)|Verb|Redirect\w+))")
    rest, program, kept = iter(words[1:]), [], []
    for word in rest:
        if (option := own.fullmatch(word)) and option[2]:
            next(rest, None)
        elif word.lower() == "-filepath":
            program = [next(rest, "")]
        elif not option and word.lower() not in ("-argumentlist", "-args"):
            kept.append(word)
    kept = program + kept
    return kept[:1] + split_windows(" ".join(kept[1:]))

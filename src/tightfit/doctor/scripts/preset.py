"""The INI file of `llama-server --models-preset`."""

import re
from collections.abc import Iterator

from tightfit.doctor.scripts.invocation import Invocation
from tightfit.engine.known_flags import SPELLINGS, VARIABLES, is_off
from tightfit.errors import BadInput

_EVERY_MODEL = "*"
_FOR_THE_ROUTER = ("version", "load-on-startup", "stop-timeout", "dedup-cache-models")


def read_preset(text: str) -> Iterator[Invocation]:
    sections: dict[str, tuple[int, dict[str, list[str]]]] = {"default": (1, {})}
    entries = sections["default"][1]
    for number, whole in enumerate(text.split("\n"), 1):
        line = re.split("[;#]", whole, maxsplit=1)[0].strip()
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            sections[line[1:-1].strip()] = number, (entries := {})
        elif line and not (equals and re.fullmatch(r"[\w.-]+", key)):
            raise BadInput(
                f"Line {number} of the preset is neither a [section] nor like ctx-size = 4096. "
                "Correct it, or put a ; before it."
            )
        elif line and key not in _FOR_THE_ROUTER:
            flag, given = _as_flag(key, value)
            entries[flag] = given
    first, shared = sections.pop(_EVERY_MODEL, (1, {}))
    if not sections["default"][1]:
        del sections["default"]
    for name, (line_number, own) in (sections or {_EVERY_MODEL: (first, shared)}).items():
        if words := tuple(word for each in (shared | own).values() for word in each):
            yield Invocation("llama-server", words, line_number, name=name)


def _as_flag(key: str, value: str) -> tuple[str, list[str]]:
    """A key is a flag without its dashes, or the flag's variable."""
    bare = key.lstrip("-").replace("_", "-")
    spelled = next((flag for flag in (f"-{bare}", f"--{bare}") if flag in SPELLINGS), f"--{bare}")
    if key in VARIABLES:
        spelled = VARIABLES[key].name
    if not (flag := SPELLINGS.get(spelled)):
        return spelled, [spelled]
    if flag.values:
        return flag.name, [spelled, value]
    opposite = flag.on if spelled in flag.off else flag.off
    return flag.name, list(opposite[-1:]) if is_off(value) else [spelled]

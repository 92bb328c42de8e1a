"""Keep keys, and whatever could steer a terminal, out of what is quoted from a file."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

HIDDEN = "[hidden]"
_NAMED = re.compile(
    r"""((?:api[-_]?keys?|(?:hf|hub|gh|api|auth|access)[-_]?token|connect-code|password"""
    r"""|(?<=[?&])(?:token|key|signature)(?==))["']?"""
    r"""(?:\s{0,9}[=:,]\s{0,9}|\s{1,9})["'\[]{0,2}"""
    r"""|(?:Bearer|(?<=Authorization: )Basic|(?<!\S)-hft)\s{1,9})"""
    r"""([^\s"'\]]+)""",
    re.I,
)
_KEY_FLAG = re.compile(r"-+(?:api[-_]?keys?|hf[-_]?token|hft)", re.I)
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{8,})|(?<=://)[^/\s:@]{1,99}:[^/\s@]+(?=@)")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ufeff]")
# A shorter key is only hidden beside its flag: elsewhere it is likelier to be a word or a number.
_DISTINCTIVE = 8


def printable(text: str) -> str:
    return _CONTROL.sub("", _ESCAPE.sub("", text))


def named_keys(text: str) -> set[str]:
    """Those that stand beside a name like --api-key."""
    return {key for match in _NAMED.finditer(text) for key in match[2].split(",")}


def flag_only(word: str) -> str:
    """An unknown flag, without a value that may be stuck to it."""
    return re.sub(r"(?i)(api-?key).+", r"\1...", re.split(r"[\s=]", word)[0])[:64]


def quotable(text: str, keys: Iterable[str] = ()) -> str:
    """For anything from a file that goes into a message."""
    return without_keys(_NAMED.sub(rf"\1{HIDDEN}", printable(text)), keys)


def quotable_words(words: Sequence[str]) -> list[str]:
    """Hide the keys in a command. A key is a whole word, even if it has a space."""
    return [
        HIDDEN if _KEY_FLAG.fullmatch(before) else quotable(word)
        for before, word in pairwise(["", *words])
    ]


def cleaned(value: Any, keys: Iterable[str]) -> Any:
    """The last guard, for a whole report's strings."""
    if isinstance(value, dict):
        return {name: cleaned(each, keys) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [cleaned(each, keys) for each in value]
    return without_keys(value, keys) if isinstance(value, str) else value


def without_keys(text: str, keys: Iterable[str]) -> str:
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= _DISTINCTIVE and not key.startswith("-"):
            text = text.replace(key, HIDDEN)
    return _TOKEN.sub(HIDDEN, text)

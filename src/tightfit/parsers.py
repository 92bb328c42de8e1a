"""Turn what was typed for a setting into its value, and back. None is the planner's choice."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tightfit.errors import BadInput
from tightfit.home import expand_user
from tightfit.units import MiB, parse_tokens

ALL_LAYERS, INT32 = 999, 2**31 - 1
_LONGEST_LIST = 32_768  # as that of a command on Windows
_FLAG = re.compile(r"--?[A-Za-z][\w.-]{0,60}(?==|\Z)", re.A)


def flag_in(word: str) -> str | None:
    """Return the flag that a word is, without any `=value`; None for a value."""
    return found[0] if (found := _FLAG.match(word)) else None


def whole(least: int, most: int, auto: tuple[str, ...] = ()) -> Callable[[str], int | None]:
    def parse(text: str) -> int | None:
        if text in auto:
            return None
        digits = text.strip().removeprefix("-")
        if digits.isdecimal() and len(digits) < 20 and least <= int(text) <= most:
            return int(text)
        raise BadInput(f"{text!r} is not a whole number from {least:,} to {most:,}.")

    return parse


def real(least: float = -math.inf, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise BadInput(f"{text!r} is not a number. Write it like 0.8.") from None
        if not (math.isfinite(value) and least <= value <= most):
            raise BadInput(f"{text!r} is not a number from {least:g} to {most:g}.")
        return value

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise BadInput(f"{text!r} is not one of {', '.join(choices)}.")
        return text.lower()

    return parse


def context(text: str) -> int:
    if tokens := parse_tokens(text):
        return tokens
    raise BadInput("A context of 0 holds nothing. Write it like 100k, or leave it out.")


def on_off_auto(text: str) -> str:
    aliases = {"1": "on", "true": "on", "enabled": "on", "-1": "auto"}
    aliases |= {"0": "off", "false": "off", "disabled": "off"}
    return one_of("on", "off", "auto")(aliases.get(text.lower(), text))


def text_of(text: str) -> str:
    if "\0" in text:
        raise BadInput("It holds a NUL character, which no engine can be given.")
    return text


def one_text(text: str) -> tuple[str]:
    return (text_of(text),)


def metadata(text: str) -> tuple[tuple[str, bool | int | float | str], ...]:
    """Read KEY=TYPE:VALUE,... for --override-kv."""
    readers: dict[str, Callable[[str], Any]] = {
        "int": whole(-(2**63), 2**63 - 1),
        "float": real(),
        "bool": lambda word: one_of("true", "false")(word) == "true",
        "str": text_of,
    }
    pairs = []
    for item in next(csv.reader([text.replace("\n", " ")]), None) or [""]:
        found = re.fullmatch(rf"([^=]+)=({'|'.join(readers)}):(.*)", item.strip())
        if not found or max(len(part.encode(errors="replace")) for part in found.groups()) > 127:
            raise BadInput(
                f"{item[:200]!r} is not KEY=TYPE:VALUE, with a type of int, float, bool or str, "
                "and at most 127 bytes in the key and in the value."
            )
        pairs.append((found[1], readers[found[2]](found[3])))
    return tuple(pairs)


def write_metadata(pairs: tuple[tuple[str, bool | int | float | str], ...]) -> str:
    return csv_row(
        f"{key}={type(value).__name__}:{str(value).lower() if isinstance(value, bool) else value}"
        for key, value in pairs
    )


def csv_row(items: Iterable[str]) -> str:
    return ",".join('"' + item.replace('"', '""') + '"' if "," in item else item for item in items)


def gpu_layers(text: str) -> int | None:
    return ALL_LAYERS if text in ("all", "-2") else whole(0, 2**31 - 1, ("auto", "-1"))(text)


def shares(text: str) -> tuple[float, ...]:
    values = tuple(map(real(0), re.split("[,/]", text)))
    if not any(values):
        raise BadInput(f"{text!r} gives no GPU a share. Write it like 3,1.")
    return values


def write_shares(values: tuple[float, ...]) -> str:
    return ",".join(f"{share:g}" for share in values)


def overrides(text: str) -> tuple[tuple[str, str], ...]:
    pairs = []
    for part in text.split(","):
        pattern, equals, buffer = part.partition("=")
        try:
            re.compile(pattern)
        except re.error as error:
            raise BadInput(f"{pattern!r} is not a regular expression: {error}.") from None
        if not (equals and buffer):
            raise BadInput(f"{part!r} names no buffer. Write it like exps=CPU.")
        pairs.append((pattern, buffer))
    return tuple(pairs)


def write_overrides(pairs: tuple[tuple[str, str], ...]) -> str:
    return ",".join(map("=".join, pairs))


def file(text: str) -> str:
    if not ((path := existing(text)) and path.is_file()):
        raise BadInput(f"There is no file {text!r}. Check the path.")
    return str(path)


def existing(text: str) -> Path | None:
    with suppress(OSError):  # too long for a path
        return path.absolute() if (path := expand_user(text)).exists() else None
    return None


def devices(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not all(names) or ("none" in names and len(names) > 1):
        raise BadInput(f"{text!r} is no list of devices. Write it like CUDA0,CUDA1, or none.")
    return names


def model_spec(text: str) -> str:
    """Make a path absolute, and leave a model's name as it is."""
    if not text.strip():
        raise BadInput("It names no model. Give a .gguf file, or org/repo.")
    return str(existing(text) or text)


def scaled_paths(text: str) -> tuple[tuple[str, float], ...]:
    """Read PATH[:SCALE],... in which a path may have colons, and commas between quotes."""
    items = [text]
    if len(text) < _LONGEST_LIST and not existing(_scaled_path(text)[0]):
        items = next(csv.reader([" ".join(text.splitlines())])) or items
    return tuple(_scaled_path(item.strip()) for item in items)


def _scaled_path(text: str) -> tuple[str, float]:
    path, _, scale = text.rpartition(":")
    return (path, real(-1000, 1000)(scale)) if path and is_scale(scale) else (text, 1.0)


def is_scale(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?[\d.]+(e[-+]?\d+)?\s*", text, re.I) is not None


def adapters(text: str) -> tuple[tuple[str, float], ...]:
    return tuple((file(path), scale) for path, scale in scaled_paths(text))


def write_adapters(pairs: tuple[tuple[str, float], ...]) -> str:
    return csv_row(path if scale == 1 else f"{path}:{scale}" for path, scale in pairs)


def mebibytes(text: str) -> int | None:
    if text == "-1":
        raise BadInput("An unlimited cache cannot be planned for. Give a size in MiB.")
    return (whole(0, 2**30)(text) or 0) * MiB


def write_mebibytes(size: int) -> str:
    return str(size // MiB)

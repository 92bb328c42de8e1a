"""Turn what was typed for a setting into its value, and back. None is the planner's choice."""

import math
import re
from collections.abc import Callable
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.units import MiB, parse_tokens

ALL_LAYERS = 999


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
    aliases = {"1": "on", "true": "on", "0": "off", "false": "off", "-1": "auto"}
    return one_of("on", "off", "auto")(aliases.get(text.lower(), text))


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
    if not (path := Path(text).expanduser()).is_file():
        raise BadInput(f"There is no file {text!r}. Check the path.")
    return str(path.absolute())


def mebibytes(text: str) -> int | None:
    if text == "-1":
        raise BadInput("An unlimited cache cannot be planned for. Give a size in MiB.")
    return (whole(0, 2**30)(text) or 0) * MiB


def write_mebibytes(size: int) -> str:
    return str(size // MiB)

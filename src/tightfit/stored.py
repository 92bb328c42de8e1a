"""Versioned JSON files that hold a user's own data, and so are never dropped in silence."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from tightfit.errors import BadInput
from tightfit.text import read_text

T = TypeVar("T")


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    partial = path.with_suffix(f".{os.getpid()}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(json.dumps(document, indent=1).encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path, kind: type[T], newest_format: int, what: str) -> T:
    """`kind` is a dataclass. Fields that it lacks are passed over, as a later release's may be."""
    try:
        document = json.loads(read_text(path), parse_constant=_refuse)
        if document["format"] > newest_format:
            raise BadInput(f"{path} is from a newer tightfit. Upgrade tightfit to read it.")
        value: T = typed(kind, document)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"{path} does not hold {what}, or is damaged.") from None
    return value


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def typed(kind: Any, value: Any) -> Any:
    """JSON's `value` as the annotation `kind` has it. Raises TypeError where it is not."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return value
    if origin is UnionType:  # of one type and None
        return None if value is None else typed(arguments[0], value)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints, names = get_type_hints(kind), {each.name for each in fields(kind)} & value.keys()
        return kind(**{name: typed(hints[name], value[name]) for name in names})
    if origin is dict and isinstance(value, dict):
        return {name: typed(arguments[1], each) for name, each in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        return origin(typed(arguments[0], each) for each in value)
    is_number = type(value) in (int, float)
    if (type(value) is kind or (kind is float and is_number)) and not (
        is_number and abs(value) > 2**63
    ):
        return value
    raise TypeError(value)

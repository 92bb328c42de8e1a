"""Versioned JSON files that hold a user's own data, and so are never dropped in silence."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tightfit import file_ops
from tightfit.errors import BadInput

T = TypeVar("T")


def write_json(path: Path, document: Mapping[str, Any], *, durable: bool = True) -> None:
    with file_ops.replacing(path, durable=durable) as partial:
        partial.write_bytes(json.dumps(document, indent=1).encode())


def read_json(
    path: Path,
    kind: type[T],
    newest_format: int,
    what: str,
    read: Callable[[Path], str | bytes] = Path.read_bytes,
) -> T:
    """Read a dataclass. Fields that it lacks are passed over, as a later release's may be."""
    try:
        document = json.loads(
            read(path), parse_constant=_number, parse_int=_number, parse_float=_number
        )
        if document["format"] > newest_format:
            raise BadInput(f"{path} is from a newer tightfit. Upgrade tightfit to read it.")
        return msgspec.convert(document, kind)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"{path} does not hold {what}, or is damaged.") from None


def _number(text: str) -> float:
    """Refuse what no measurement can be, since the reports compute with these numbers."""
    if not abs(number := float(text)) <= 2**63:
        raise ValueError(text)
    return int(text) if text.lstrip("-").isdecimal() else number

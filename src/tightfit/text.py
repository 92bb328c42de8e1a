"""Read a user's text, however an editor or a shell saved it."""

import os
import re
import sys
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import BinaryIO

from tightfit.errors import BadInput
from tightfit.units import MiB

_LARGEST = 16 * MiB
# What counts against each encoding, besides the library's own score. On its own, the library
# takes "°C" in UTF-8 for Chinese, and most short texts of an even length for UTF-16.
_HANDICAPS = {
    "utf_8": -inf,
    "utf_16": -inf,  # only with its mark
    "gb18030": 0.0,  # includes GBK
    "cp1252": 0.0,
    "latin_1": 0.3,  # keeps a log readable in which a character was cut in half
    "utf_16_le": 0.3,
    "utf_16_be": 0.3,
}


def read_text(path: Path) -> str:
    """Read a file in UTF-8, UTF-16, GBK or Windows-1252, with newlines as `\\n`."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_stream(stream: BinaryIO, name: str) -> str:
    """Read a stream to its end. `name` stands for it in errors."""
    return _decode(stream.read(_LARGEST + 1), name)


def read_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Yield lines as they arrive. Those that arrive together are decoded together."""
    data = bytearray()
    while chunk := os.read(stream.fileno(), _LARGEST + 1):
        data += chunk
        if data.endswith((b"\n", b"\n\0")) or len(data) > _LARGEST:
            yield from _decode(data, name).removesuffix("\n").split("\n")
            data = bytearray()
    if data:
        yield from _decode(data, name).split("\n")


def decode_argument(argument: str, name: str) -> str:
    """Decode an argument, in which Python has escaped the bytes it could not read."""
    return _decode(argument.encode(errors=sys.getfilesystemencodeerrors()), name)


def _decode(data: bytes | bytearray, name: str) -> str:
    from charset_normalizer import from_bytes

    if len(data) > _LARGEST:
        raise BadInput(
            f"{name} is not a text file, or is larger than {_LARGEST // MiB} MiB. "
            "Check the path, or give only a part of it."
        )
    matches = from_bytes(
        data,
        chunk_size=2**14,
        threshold=inf,  # code and tables are text too, however messy they look
        cp_isolation=list(_HANDICAPS),
        preemptive_behaviour=False,
    )
    readings = [each for match in matches for each in (match, *match.submatch)]
    best = min(
        (each for each in readings if "\0" not in str(each)),
        key=lambda each: each.chaos + _HANDICAPS[each.encoding],
        default=None,
    )
    if best is None:
        raise BadInput(f"{name} is not a text file. Check the path, or save it as UTF-8 text.")
    return re.sub(r"\r\r?\n|\r", "\n", str(best))  # a CRLF that was converted again has two CRs

"""Read a text file however an editor saved it."""

import codecs
import re
from pathlib import Path
from typing import BinaryIO

from tightfit.errors import BadInput
from tightfit.units import MiB

_LARGEST = 16 * MiB


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, UTF-16, GBK or Windows-1252; with newlines as `\\n`."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return _text(data, str(path))


def read_stream(stream: BinaryIO, name: str) -> str:
    return _text(stream.read(_LARGEST + 1), name)


def _text(data: bytes, name: str) -> str:
    text = _decode(data)
    if "\0" in text:
        raise BadInput(f"{name} is not a text file. Check the path.")
    if len(data) > _LARGEST:
        raise BadInput(f"{name} is larger than {_LARGEST // MiB} MiB. Give only a part of it.")
    return re.sub(r"\r\r?\n|\r", "\n", text)  # a CRLF that was converted again has two CRs


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    for encoding, start in (("utf-16-le", rb"(?:[^\0]\0){4}"), ("utf-16-be", rb"(?:\0[^\0]){4}")):
        if re.match(start, data):  # without its mark
            return data.decode(encoding, "replace")
    for encoding in ("utf-8-sig", "gbk"):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return data.decode("cp1252", "replace")

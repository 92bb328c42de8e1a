"""Read a text file however an editor saved it."""

import codecs
from pathlib import Path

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
    text = _decode(data)
    if len(data) > _LARGEST or "\0" in text:
        raise BadInput(f"{path} is not a text file. Check the path.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    for encoding in ("utf-8-sig", "gbk"):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return data.decode("cp1252", "replace")

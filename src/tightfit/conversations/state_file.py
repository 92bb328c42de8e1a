"""The little that we read of llama.cpp's slot files: their tokens, and their checkpoints' places.

    "qsgg", version, count, words[count], the cache, and perhaps the checkpoints

The words are the tokens themselves in older builds. In newer ones they are -1, 1, a count, the
tokens with -1 for each of a picture's, and then the pictures.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

from tightfit.conversations.tokens import Tokens, as_tokens
from tightfit.units import MiB

MEDIA = -1
_CHECKPOINTS = b"SCKP" + struct.pack("<I", 1)


class UnknownFormat(Exception):
    pass


@dataclass(frozen=True)
class Contents:
    tokens: Tokens
    checkpoints: tuple[int, ...]


def read_contents(path: Path, token_count: int, checkpoint_room: int) -> Contents:
    """Checkpoints are looked for in the file's last `checkpoint_room` bytes."""
    try:
        with path.open("rb") as file:
            magic, _, count = struct.unpack("<4sII", file.read(12))
            words = as_tokens(file.read(min(4 * count, 64 * MiB)))
            checkpoints = _checkpoints(file, checkpoint_room)
    except (ValueError, struct.error) as error:
        raise UnknownFormat from error
    if magic == b"qsgg" and words[:3] == as_tokens((MEDIA, 1, token_count)):
        return Contents(words[3 : 3 + token_count], checkpoints)
    if magic == b"qsgg" and len(words) == token_count:
        return Contents(words, checkpoints)
    raise UnknownFormat


def checksum(path: Path) -> str:
    digest, buffer = xxhash.xxh3_128(), bytearray(MiB)
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(memoryview(buffer)[:size])
    return digest.hexdigest()


def _checkpoints(file: BinaryIO, room: int) -> tuple[int, ...]:
    """Nothing says where they begin. The right place is the one whose sizes lead to the end."""
    size = file.seek(0, os.SEEK_END)

    def number(offset: int) -> int:
        file.seek(min(offset, size))
        return int.from_bytes(file.read(8), "little")

    for mark in _marks(file, max(size - room, 0), size):
        positions, offset = [], mark + len(_CHECKPOINTS) + 4
        while offset < size:
            positions.append(number(offset))
            offset += 16
            for _ in ("target", "draft", "speculation"):
                offset += 8 + number(offset)
        if offset == size:
            return tuple(positions)
    return ()


def _marks(file: BinaryIO, start: int, end: int) -> Iterator[int]:
    """From the end, a piece at a time. A mapping would count against --ram."""
    for offset in reversed(range(start, end, MiB)):
        file.seek(offset)
        piece = file.read(MiB + len(_CHECKPOINTS) - 1)
        found = len(piece)
        while (found := piece.rfind(_CHECKPOINTS, 0, found)) >= 0:
            yield offset + found

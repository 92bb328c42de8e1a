"""The little that we read of llama.cpp's slot files: their tokens, and their checkpoints' places.

    "qsgg", version, count, words[count], the cache, and perhaps the checkpoints

The words are the tokens themselves in older builds. In newer ones they are -1, 1, a count, the
tokens with -1 for each of a picture's, and then the pictures.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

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
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            magic, _, count = struct.unpack_from("<4sII", data)
            words = as_tokens(data[12 : 12 + 4 * count])
            checkpoints = _checkpoints(data, max(len(data) - checkpoint_room, 0))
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


def _checkpoints(data: mmap.mmap, start: int) -> tuple[int, ...]:
    """Nothing says where they begin. The right place is the one whose sizes lead to the end."""
    end = len(data)
    while (end := data.rfind(_CHECKPOINTS, start, end)) >= 0:
        positions: list[int] = []
        offset = end + len(_CHECKPOINTS) + 4
        while offset + 16 <= len(data):
            positions += struct.unpack_from("<q", data, offset)
            offset += 16
            for _ in ("target", "draft", "speculation"):
                offset += 8 + int.from_bytes(data[offset : offset + 8], "little")
        if offset == len(data):
            return tuple(positions)
    return ()

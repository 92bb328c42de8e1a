"""Read a GGUF header quickly, and trust none of its counts.

The `gguf` package's reader builds an array for each vocabulary entry, which takes seconds.
This one steps over long arrays and keeps only their length.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from tightfit.errors import BadInput
from tightfit.model.quants import QUANTS
from tightfit.units import MiB, format_size, round_up

MAGIC = b"GGUF"
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_BLOCKS = {quant.number: (quant.values, quant.size) for quant in QUANTS.values()}
_LONGEST_KEPT_ARRAY = 1024  # per-layer arrays are shorter, vocabularies longer
# Far above any real model, and low enough that a damaged count fails at once.
_MOST_ENTRIES = 2**16
_MOST_STRINGS = 2**22
_LARGEST_HEADER = 256 * MiB
_READ_AHEAD = MiB


@dataclass(frozen=True)
class LongArray:
    """Stands in for an array that was too long to be worth keeping."""

    length: int

    def __len__(self) -> int:
        return self.length


Scalar = int | float | bool | str
Value = Scalar | tuple[Scalar, ...] | LongArray


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # the fastest dimension first, as ggml has it
    type: int
    offset: int  # from the start of its file
    size: int


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Value]
    tensors: tuple[Tensor, ...]


def read_header(path: Path) -> Header:
    with opened(path) as file:
        return parse_header(file, path.stat().st_size, str(path))


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise BadInput(f"{path} is not a regular file. Name a .gguf file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise BadInput(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def parse_header(stream: BinaryIO, file_size: int, name: str) -> Header:
    """Parse the start of a file of `file_size` bytes, and check that its tensors lie within it."""
    reader = _Reader(stream, file_size, name)
    reader.check_format()
    tensor_count = reader.count("tensors", _MOST_ENTRIES)
    key_count = reader.count("metadata keys", _MOST_ENTRIES)
    metadata = {reader.string(): reader.value() for _ in range(key_count)}
    entries = [reader.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise reader.damaged(f"its alignment is {alignment!r}")
    start = round_up(reader.position, alignment)
    following = dict(pairwise([*sorted({entry[3] for entry in entries}), file_size - start]))
    tensors = []
    for tensor_name, shape, kind, offset in entries:
        if kind in _BLOCKS:
            values, block_size = _BLOCKS[kind]
            if shape[0] % values:
                raise reader.damaged(f"tensor {tensor_name!r} has rows of partial blocks")
            size = math.prod(shape) // values * block_size
        else:  # a type newer than the gguf package, which the engine may well know
            size = max(following[offset] - offset, 0)
        tensors.append(Tensor(tensor_name, shape, kind, start + offset, size))

    needed = max((tensor.offset + tensor.size for tensor in tensors), default=0)
    if needed > file_size:
        raise BadInput(
            f"{name} is truncated: it has {file_size:,} bytes and its tensors need {needed:,}, "
            f"so {format_size(needed - file_size)} are missing. Download it again."
        )
    return Header(metadata, tuple(tensors))


class _Reader:
    def __init__(self, stream: BinaryIO, file_size: int, name: str) -> None:
        self._stream, self._file_size, self._name = stream, file_size, name
        self._data = bytearray()
        self.position = 0

    def damaged(self, detail: str) -> BadInput:
        return BadInput(f"{self._name} has a damaged header: {detail}. Download it again.")

    def check_format(self) -> None:
        self._data += self._stream.read(64)
        if not self._data.startswith(MAGIC):
            raise BadInput(
                f"{self._name} is not a GGUF file: {describe_foreign(bytes(self._data))}. "
                "Name a .gguf file, a folder that holds one, or org/repo on Hugging Face."
            )
        _, version = self._unpack("4sI")
        if version not in (2, 3):
            raise BadInput(
                f"{self._name} has GGUF version {version}; the engine reads little-endian files "
                "of versions 2 and 3. Download a current file of this model."
            )

    def count(self, what: str, most: int) -> int:
        (count,) = self._unpack("Q")
        if count > most:
            raise self.damaged(f"it claims {count:,} {what}")
        return int(count)

    def string(self) -> str:
        start = self._advance(self.count("bytes in one string", _LARGEST_HEADER))
        return self._data[start : self.position].decode("utf-8", "replace")

    def value(self) -> Value:
        (kind,) = self._unpack("I")
        if kind != _ARRAY:
            return self._scalar(kind)
        (kind,) = self._unpack("I")
        length = self.count("array items", _MOST_STRINGS if kind == _STRING else _LARGEST_HEADER)
        if length <= _LONGEST_KEPT_ARRAY:
            return tuple(self._scalar(kind) for _ in range(length))
        if kind == _STRING:
            self._skip_strings(length)
        else:
            self._advance(length * struct.calcsize("<" + self._code(kind)))
        return LongArray(length)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.string()
        (rank,) = self._unpack("I")
        if rank > 4:
            raise self.damaged(f"tensor {name[:64]!r} claims {rank:,} dimensions")
        *shape, kind, offset = self._unpack(f"{rank}QIQ")
        if math.prod(shape) >= 2**50 or offset >= 2**50:
            raise self.damaged(f"tensor {name[:64]!r} has an absurd shape or offset")
        return name, tuple(shape) or (1,), kind, offset

    def _scalar(self, kind: int) -> Scalar:
        return self.string() if kind == _STRING else self._unpack(self._code(kind))[0]

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"it has a value of unknown type {kind}")
        return _SCALARS[kind]

    def _skip_strings(self, count: int) -> None:
        # The hot loop: a vocabulary and its merges are half a million strings.
        data, position, length_at = self._data, self.position, struct.Struct("<Q").unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self._load(position + 8)
            position += 8 + length_at(data, position)[0]
        self._advance(position - self.position)

    def _unpack(self, layout: str) -> tuple[int, ...]:
        start = self._advance(struct.calcsize("<" + layout))
        return struct.unpack_from("<" + layout, self._data, start)

    def _advance(self, size: int) -> int:
        start = self.position
        self.position += size
        self._load(self.position)
        return start

    def _load(self, end: int) -> None:
        if end > _LARGEST_HEADER:
            raise self.damaged(f"it claims to be over {format_size(_LARGEST_HEADER)} long")
        while len(self._data) < end:
            more = end <= self._file_size and self._stream.read(end - len(self._data) + _READ_AHEAD)
            if not more:
                raise BadInput(
                    f"{self._name} is truncated: it ends inside its header, after "
                    f"{self._file_size:,} bytes. Download it again."
                )
            self._data += more


def describe_foreign(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and `git lfs pull` fetches the real file"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page, saved in place of the download"
    if start.startswith(b"NINFER"):
        return "it is NInfer's, and its name must end in .ninfer"
    if start[8:10] == b'{"':
        return "it holds safetensors weights"
    return f"it starts with {start[:4]!r}"

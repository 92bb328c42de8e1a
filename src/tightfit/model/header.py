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
_MOST_STRINGS = 2**22  # in all long arrays together
_MOST_KEPT_ITEMS = 2**17  # in all short arrays together
_LARGEST_HEADER = 256 * MiB
_READ_AHEAD = MiB
_SAMPLE = 256  # bytes at each end of a long array of strings, by which it is known again

# By their count and their first bytes, the size and the last bytes of long arrays of strings.
Vocabularies = dict[tuple[int, bytes], tuple[int, bytes]]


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


def read_strings(path: Path, key: str) -> list[str]:
    """Return a whole array of strings, of which a Header keeps only the length."""
    with opened(path) as file:
        reader = _Reader(file, path.stat().st_size, str(path), {})
        reader.check_format()
        reader.count("tensors", _MOST_ENTRIES)
        for _ in range(reader.count("metadata keys", _MOST_ENTRIES)):
            is_wanted = reader.string() == key
            value = reader.value(whole=is_wanted)
            if is_wanted and isinstance(value, tuple):
                return list(map(str, value))
    return []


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


def parse_header(
    stream: BinaryIO, file_size: int, name: str, seen: Vocabularies | None = None
) -> Header:
    """Parse the start of a file of `file_size` bytes, and check that its tensors lie within it.

    A vocabulary that is in `seen` is not read again, and a new one is added to it.
    """
    reader = _Reader(stream, file_size, name, {} if seen is None else seen)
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
    def __init__(self, stream: BinaryIO, file_size: int, name: str, seen: Vocabularies) -> None:
        self._stream, self._file_size, self._name, self._seen = stream, file_size, name, seen
        self._data, self._start = bytearray(), 0  # what was read since the last jump, and where
        self.position = self._kept_items = self._skipped_strings = 0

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
        size = self.count("bytes in one string", _LARGEST_HEADER)
        return self._take(size).decode("utf-8", "replace")

    def value(self, whole: bool = False) -> Value:
        (kind,) = self._unpack("I")
        if kind != _ARRAY:
            return self._scalar(kind)
        (kind,) = self._unpack("I")
        length = self.count("array items", _MOST_STRINGS if kind == _STRING else _LARGEST_HEADER)
        if whole and kind == _STRING:
            return tuple(self.string() for _ in range(length))
        if length <= _LONGEST_KEPT_ARRAY:
            self._kept_items += length
            if self._kept_items > _MOST_KEPT_ITEMS:
                raise self.damaged(f"its short arrays hold over {_MOST_KEPT_ITEMS:,} items")
            return tuple(self._scalar(kind) for _ in range(length))
        if kind == _STRING:
            self._skipped_strings += length
            if self._skipped_strings > _MOST_STRINGS:
                raise self.damaged(f"its arrays hold over {_MOST_STRINGS:,} strings")
            self._skip_strings(length)
        else:
            self._move(self.position + length * struct.calcsize("<" + self._code(kind)))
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
        first = self.position
        key = count, self._take(_SAMPLE)
        if (known := self._seen.get(key)) and first + known[0] <= self._file_size:
            self._move(first + known[0] - _SAMPLE)
            if self._take(_SAMPLE) == known[1]:
                return
        self._move(first)
        # The hot loop: a vocabulary and its merges are half a million strings.
        data, at, length_at = self._data, first - self._start, struct.Struct("<Q").unpack_from
        for left in range(count, 0, -1):
            if at + 8 > len(data):
                self._load(self._start + at + 8, ahead=8 * left + _READ_AHEAD)
            at += 8 + length_at(data, at)[0]
        self._move(self._start + at - _SAMPLE)
        ending = self._take(_SAMPLE)
        self._seen[key] = self.position - first, ending

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack("<" + layout, self._take(struct.calcsize("<" + layout)))

    def _take(self, size: int) -> bytes:
        at = self.position - self._start
        self.position += size
        self._load(self.position)
        return bytes(self._data[at : at + size])

    def _move(self, position: int) -> None:
        """Go there without reading what lies between."""
        if not 0 <= position - self._start <= len(self._data):
            self._check_length(position)
            self._data, self._start = bytearray(), self._stream.seek(position)
        self.position = position

    def _check_length(self, end: int) -> None:
        if end > _LARGEST_HEADER:
            raise self.damaged(f"it claims to be over {format_size(_LARGEST_HEADER)} long")

    def _load(self, end: int, ahead: int = 0) -> None:
        self._check_length(end)
        while (lacking := end - self._start - len(self._data)) > 0:
            more = end <= self._file_size and self._stream.read(lacking + ahead)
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

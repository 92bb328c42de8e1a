"""Find a checkpoint's tensors in its safetensors files, and read them a few rows at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import BadInput
from tightfit.model.convert.files import (
    SHARD_INDEX,
    WEIGHTS,
    damaged,
    read_json,
    reading,
    unconvertible,
)
from tightfit.units import MiB, format_size

# numpy has no BF16, so it is read as the bits that it is: the upper half of an F32.
_STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100 * MiB


@dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of its file

    def read(self, first: int, count: int) -> NDArray[np.float32]:
        """`count` values from the `first` on. Not mapped, since mapped pages count as our RAM."""
        raw = np.empty(count, _STORAGE[self.dtype])
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.offset + first * raw.itemsize)
            if file.readinto(raw.data) != raw.nbytes:
                raise damaged(self.path, f"it ends inside {self.name}")
        values: NDArray[np.float32]
        if self.dtype == "BF16":
            values = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        else:
            values = raw.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise damaged(self.path, f"{self.name} holds values that are not finite")
        return values


def find_tensors(folder: Path) -> dict[str, Stored]:
    return {tensor.name: tensor for path in _shards(folder) for tensor in _read_header(path)}


def _shards(folder: Path) -> list[Path]:
    index = folder / SHARD_INDEX
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not index.is_file():
        raise unconvertible(str(folder), f"it has neither {WEIGHTS} nor {SHARD_INDEX}")
    with reading(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise damaged(index, "it names a shard in another folder")
    return [folder / name for name in names]


def _read_header(path: Path) -> list[Stored]:
    with reading(path), path.open("rb") as file:
        start = file.read(_LENGTH_BYTES + 32)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if start.startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is a Git LFS pointer. `git lfs pull` fetches the real file.")
        if length > _LARGEST_HEADER or not start[_LENGTH_BYTES:].startswith(b"{"):
            found = f"starts with {start[:_LENGTH_BYTES]!r}" if start else "is empty"
            raise BadInput(f"{path} is not a safetensors file: it {found}. Download it again.")
        data_start = _LENGTH_BYTES + length
        _check_size(path, data_start)
        file.seek(_LENGTH_BYTES)
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        tensors = [_locate(name, entry, path, data_start) for name, entry in entries.items()]
        data_size = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        _check_size(path, data_start + data_size)
    return tensors


def _locate(name: str, entry: dict[str, Any], path: Path, data_start: int) -> Stored:
    dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if dtype not in _STORAGE:
        raise unconvertible(str(path.parent), f"{name} is stored as {dtype}, not BF16, F16 or F32")
    whole = all(type(number) is int and 0 <= number < 2**50 for number in (*shape, begin, end))
    if not whole or end - begin != math.prod(shape) * np.dtype(_STORAGE[dtype]).itemsize:
        raise damaged(path, f"the shape and the offsets of {name} disagree")
    return Stored(name, path, dtype, shape, data_start + begin)


def _check_size(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise BadInput(
            f"{path} is truncated: it has {size:,} bytes and needs {needed:,}, so "
            f"{format_size(needed - size)} are missing. Download it again."
        )

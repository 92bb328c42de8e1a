"""Divide a model's weights by how they are read when the pager is on."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tightfit.machine.machine import Gpu
from tightfit.model.model import Model, block_of, holds_experts
from tightfit.model.shape import shape_of
from tightfit.plan.layout import HOST, tensor_devices
from tightfit.settings import Settings
from tightfit.units import MiB


class Extent(NamedTuple):
    """A tensor's place in a model file."""

    name: str
    path: Path
    offset: int
    size: int


class PagedLayer(NamedTuple):
    block: int
    experts: int
    stacks: Sequence[Extent]  # each holds the same matrix of every expert


class Division(NamedTuple):
    """The embeddings are in no part: a token needs one row of them, which the OS fetches."""

    layers: Sequence[PagedLayer]
    resident: Sequence[Extent] = ()  # the dense weights that the CPU computes with
    uploaded: Sequence[Extent] = ()  # to a GPU, by the engine


def divide(model: Model, settings: Settings, gpus: Sequence[Gpu]) -> Division:
    devices = tensor_devices(shape_of(model), settings, gpus)
    stacks: dict[tuple[int, int], list[Extent]] = defaultdict(list)
    resident, uploaded = [], []
    for file in model.shards:
        for tensor in file.header.tensors:
            if tensor.name not in devices:
                continue
            extent = Extent(tensor.name, file.path, tensor.offset, tensor.size)
            if devices[tensor.name] != HOST:
                uploaded.append(extent)
            elif holds_experts(tensor):
                stacks[block_of(tensor) or 0, tensor.shape[2]].append(extent)
            else:
                resident.append(extent)
    return Division([PagedLayer(*key, stacks[key]) for key in sorted(stacks)], resident, uploaded)


def preload(extents: Sequence[Extent], wanted: Callable[[], bool]) -> None:
    """Read weights into the OS's cache while the engine starts, for as long as they are `wanted`.

    With the pager on, the engine maps the file without read-ahead, so it would otherwise fetch
    them a page at a time.
    """
    threading.Thread(target=_read_all, args=(extents, wanted), name="preload", daemon=True).start()


def _read_all(extents: Sequence[Extent], wanted: Callable[[], bool]) -> None:
    buffer = memoryview(bytearray(2 * MiB))
    for extent in extents:
        # The engine reports a file that it cannot read.
        with suppress(OSError), extent.path.open("rb", buffering=0) as stream:
            stream.seek(extent.offset)
            left = extent.size
            while left > 0 and wanted() and (count := stream.readinto(buffer[:left])):
                left -= count

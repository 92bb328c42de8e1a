"""Divide a model's weights: the experts in RAM go to the pager, and the rest is read in early."""

import threading
from collections.abc import Collection
from contextlib import suppress

from tightfit.model.header import Tensor
from tightfit.model.model import File, Model, holds_experts
from tightfit.pager.job import Stack
from tightfit.units import MiB


def expert_stacks(model: Model, paged: Collection[str]) -> list[Stack]:
    return [
        Stack(tensor.name, file.path, tensor.offset, tensor.size // experts, experts)
        for file in model.shards
        for tensor in file.header.tensors
        if tensor.name in paged and holds_experts(tensor) and (experts := tensor.shape[2])
    ]


def preload(model: Model, left_out: Collection[str]) -> None:
    """Read the other weights into the OS's cache while the engine starts.

    With the pager on, the engine maps the file without read-ahead, so it would otherwise fetch
    them a page at a time. The embeddings come last: a token needs only one row of them.
    """
    tensors = [
        (file, tensor)
        for file in model.shards
        for tensor in file.header.tensors
        if tensor.name not in left_out
    ]
    tensors.sort(key=lambda pair: "token_embd" in pair[1].name)
    threading.Thread(target=_read_all, args=(tensors,), name="preload", daemon=True).start()


def _read_all(tensors: list[tuple[File, Tensor]]) -> None:
    buffer = memoryview(bytearray(2 * MiB))
    for file, tensor in tensors:
        # The engine reports a file that it cannot read.
        with suppress(OSError), file.path.open("rb", buffering=0) as stream:
            stream.seek(tensor.offset)
            left = tensor.size
            while left > 0 and (count := stream.readinto(buffer[:left])):
                left -= count

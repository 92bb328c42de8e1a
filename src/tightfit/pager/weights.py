"""Divide a model's weights: the experts go to the pager, and the rest is read in ahead of use."""

import threading
from collections.abc import Iterator
from contextlib import suppress

from tightfit.model.header import Tensor
from tightfit.model.model import File, Model, block_of, holds_experts
from tightfit.model.shape import shape_of
from tightfit.pager.attach import Stack
from tightfit.settings import Settings
from tightfit.units import MiB


def expert_stacks(model: Model, settings: Settings) -> list[Stack]:
    return [
        Stack(tensor.name, str(file.path), tensor.offset, tensor.size // experts, experts)
        for file, tensor in _loaded(model, settings)
        if holds_experts(tensor) and (experts := tensor.shape[2])
    ]


def preload_dense_weights(model: Model, settings: Settings) -> None:
    """Read them into the OS's cache while the engine starts.

    With the pager on, the engine maps the file without read-ahead, so it would otherwise fetch
    them a page at a time. The embeddings come last: a token needs only one row of them.
    """
    dense = [pair for pair in _loaded(model, settings) if not holds_experts(pair[1])]
    dense.sort(key=lambda pair: "token_embd" in pair[1].name)
    threading.Thread(target=_read_all, args=(dense,), name="preload", daemon=True).start()


def _loaded(model: Model, settings: Settings) -> Iterator[tuple[File, Tensor]]:
    main_blocks = len(shape_of(model).layers)
    for file in model.shards:
        for tensor in file.header.tensors:
            if settings.draft_tokens or (block_of(tensor) or 0) < main_blocks:
                yield file, tensor


def _read_all(tensors: list[tuple[File, Tensor]]) -> None:
    buffer = memoryview(bytearray(2 * MiB))
    for file, tensor in tensors:
        # The engine reports a file that it cannot read.
        with suppress(OSError), file.path.open("rb", buffering=0) as stream:
            stream.seek(tensor.offset)
            left = tensor.size
            while left > 0 and (count := stream.readinto(buffer[:left])):
                left -= count

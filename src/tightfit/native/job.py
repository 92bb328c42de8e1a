"""The small file that both processes map: the library's counters, and then what it is to do."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from tightfit import file_ops
from tightfit.native.counters import Counters, KernelCounters, LayerUses, RawCounters
from tightfit.native.library import LEVELS
from tightfit.native.weights import Division, Extent

_NO_WEIGHTS = Division(())


class Job:
    def __init__(
        self,
        weights: Division = _NO_WEIGHTS,
        pool_bytes: int = 0,
        readers: int = 0,
        level: str | None = None,
    ) -> None:
        """Without a pool nothing is paged, and without a level the engine's kernels compute."""
        self._layers, self._pages, self._level = weights.layers, pool_bytes > 0, level
        experts = sum(layer.experts for layer in weights.layers)

        class Shared(ctypes.Structure):
            """As hook/job.cpp reads it."""

            _fields_ = (
                ("counters", RawCounters),
                ("experts", ctypes.c_uint64),
                ("uses", ctypes.c_uint64 * experts),
            )

        head = LEVELS[level] if level else 0, pool_bytes, readers
        fields = chain(head, _weights(weights), _extents(weights.embeddings))
        descriptor, name = tempfile.mkstemp(prefix="tightfit-job-")
        self._path = Path(name)
        try:
            with os.fdopen(descriptor, "r+b") as file:
                file.write(bytes(Shared(experts=experts)))
                file.write(b"".join(os.fsencode(f"{field}\0") for field in fields))
                file.flush()
                self._shared = Shared.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Shared)))
        except BaseException:
            self.remove_file()
            raise

    @property
    def environment(self) -> dict[str, str]:
        return {"TIGHTFIT_NATIVE_JOB": str(self._path)}

    @property
    def attached(self) -> bool:
        return bool(self._shared.counters.attached)

    @property
    def has_unmapped(self) -> bool:
        return bool(self._shared.counters.files_unmapped)

    @property
    def failures(self) -> int:
        return int(self._shared.counters.failures)

    @property
    def work_done(self) -> int:
        """A number that grows while the engine computes on the CPU."""
        counters = self._shared.counters
        return int(sum(counters.nodes_taken) + sum(counters.nodes_left) + counters.bytes_read)

    @property
    def pager(self) -> Counters | None:
        return self.read() if self._pages else None

    @property
    def kernels(self) -> KernelCounters | None:
        return KernelCounters.of(self._shared.counters, self._level) if self._level else None

    def remove_file(self) -> None:
        """The mappings outlive the name, so it can go as soon as the engine has opened it."""
        with suppress(OSError):  # Windows keeps a mapped file
            self._path.unlink()

    def close(self) -> None:
        """Call it once the engine has ended. The counters stay readable."""
        self._shared = type(self._shared).from_buffer_copy(self._shared)  # lets go of the mapping
        file_ops.discard(self._path)

    def read(self) -> Counters:
        uses = iter(self._shared.uses)
        layers = [LayerUses(each.block, list(islice(uses, each.experts))) for each in self._layers]
        return Counters.of(self._shared.counters, layers)


def _weights(weights: Division) -> Iterator[object]:
    yield len(weights.layers)
    for layer in weights.layers:
        yield layer.experts
        yield from _extents(layer.stacks)
    yield from _extents(weights.resident)


def _extents(extents: Sequence[Extent]) -> Iterator[object]:
    return chain((len(extents),), *extents)

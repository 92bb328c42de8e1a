"""The small file that both processes map: the pager's counters, and then what it is to page."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

READERS = 6


class Stack(NamedTuple):
    """One tensor of a model file: the same matrix of every expert of a layer."""

    name: str
    path: Path
    offset: int
    matrix_bytes: int
    experts: int


class _RawCounters(ctypes.Structure):
    """As in native/counters.h."""

    _fields_ = (
        ("attached", ctypes.c_uint64),
        ("hits", ctypes.c_uint64),
        ("misses", ctypes.c_uint64),
        ("evictions", ctypes.c_uint64),
        ("bytes_read", ctypes.c_uint64),
        ("buffered_reads", ctypes.c_uint64),
        ("wait_nanoseconds", ctypes.c_uint64),
        ("failures", ctypes.c_uint64),
        ("last_failure", ctypes.c_char * 1024),
    )


@dataclass(frozen=True)
class Counters:
    """Hits, misses and evictions count matrices; an expert has two or three."""

    hits: int
    misses: int
    hit_rate: float | None
    evictions: int
    bytes_read: int
    buffered_reads: int
    seconds_waited: float
    failures: int
    last_failure: str | None


class PagerJob:
    def __init__(self, stacks: Sequence[Stack], pool_bytes: int) -> None:
        fields = [pool_bytes, READERS, len(stacks), *(part for stack in stacks for part in stack)]
        size = ctypes.sizeof(_RawCounters)
        descriptor, name = tempfile.mkstemp(prefix="tightfit-pager-")
        self._path = Path(name)
        try:
            with os.fdopen(descriptor, "r+b") as file:
                file.write(bytes(size) + b"".join(os.fsencode(f"{part}\0") for part in fields))
                file.flush()
                self._raw = _RawCounters.from_buffer(mmap.mmap(descriptor, size))
        except BaseException:
            self.remove_file()
            raise

    @property
    def environment(self) -> dict[str, str]:
        return {"TIGHTFIT_PAGER_JOB": str(self._path)}

    @property
    def attached(self) -> bool:
        return bool(self._raw.attached)

    def remove_file(self) -> None:
        """The mappings outlive the name, so it can go as soon as the engine has opened it."""
        with suppress(OSError):  # Windows keeps a mapped file
            self._path.unlink()

    def close(self) -> None:
        """Call it once the engine has ended. The counters stay readable."""
        self._raw = _RawCounters.from_buffer_copy(self._raw)  # which lets go of the mapping
        self.remove_file()

    def read(self) -> Counters:
        raw = self._raw
        hits, misses = raw.hits, raw.misses
        return Counters(
            hits=hits,
            misses=misses,
            hit_rate=hits / (hits + misses) if hits + misses else None,
            evictions=raw.evictions,
            bytes_read=raw.bytes_read,
            buffered_reads=raw.buffered_reads,
            seconds_waited=raw.wait_nanoseconds / 1e9,
            failures=raw.failures,
            last_failure=raw.last_failure.decode("utf-8", "replace") or None,
        )

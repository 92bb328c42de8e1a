"""The pager's counters, in a small file that the engine's process and ours both map."""

import ctypes
import mmap
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


class RawCounters(ctypes.Structure):
    """As in native/counters.h."""

    _fields_ = (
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


def map_counters(path: Path) -> RawCounters:
    with path.open("r+b") as file:
        return RawCounters.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(RawCounters)))


class SharedCounters:
    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="tightfit-pager-", delete=False) as file:
            self.path = Path(file.name)
            file.truncate(ctypes.sizeof(RawCounters))
        self._raw = map_counters(self.path)

    def remove_file(self) -> None:
        """The mappings outlive the name, so it can go as soon as the engine has opened it."""
        with suppress(OSError):  # Windows keeps a mapped file
            self.path.unlink()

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

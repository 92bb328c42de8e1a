"""What the pager and the operators have done so far."""

import ctypes
from dataclasses import dataclass
from typing import Self

OPERATORS = ("attention", "experts", "matrices", "delta_net")


class RawCounters(ctypes.Structure):
    """As in cache/counters.h."""

    _fields_ = (
        ("attached", ctypes.c_uint64),
        ("hits", ctypes.c_uint64),
        ("misses", ctypes.c_uint64),
        ("evictions", ctypes.c_uint64),
        ("bytes_read", ctypes.c_uint64),
        ("bytes_streamed", ctypes.c_uint64),
        ("bytes_uploaded", ctypes.c_uint64),
        ("buffered_reads", ctypes.c_uint64),
        ("dense_bytes", ctypes.c_uint64),
        ("dense_locked", ctypes.c_uint64),
        ("wait_nanoseconds", ctypes.c_uint64),
        ("expert_nanoseconds", ctypes.c_uint64),
        ("graph_nanoseconds", ctypes.c_uint64),
        ("nodes_taken", ctypes.c_uint64 * len(OPERATORS)),
        ("nodes_left", ctypes.c_uint64 * len(OPERATORS)),
        ("operators_off", ctypes.c_uint64),
        ("failures", ctypes.c_uint64),
        ("last_failure", ctypes.c_char * 952),
        ("files_unmapped", ctypes.c_uint64),
        ("mapped_for", ctypes.c_char * 64),
    )


@dataclass(frozen=True)
class KernelCounters:
    """Nodes are counted by operator."""

    level: str
    nodes: dict[str, int]
    nodes_left_to_engine: dict[str, int]
    turned_off: list[str]  # those whose results differed from the engine's

    @classmethod
    def of(cls, raw: RawCounters, level: str) -> Self:
        counts = (raw.nodes_taken, raw.nodes_left)
        taken, left = (dict(zip(OPERATORS, each, strict=True)) for each in counts)
        off = [name for bit, name in enumerate(OPERATORS) if raw.operators_off >> bit & 1]
        return cls(level, taken, left, off)


@dataclass(frozen=True)
class LayerUses:
    layer: int
    uses: list[int]  # tokens routed to each expert


@dataclass(frozen=True)
class Counters:
    """Hits, misses and evictions count matrices; an expert has two or three."""

    hits: int
    misses: int
    hit_rate: float | None
    evictions: int
    bytes_read: int
    bytes_streamed: int
    bytes_preloaded: int  # always 0, and kept for the clients that read it
    bytes_uploaded: int
    buffered_reads: int
    dense_bytes: int
    dense_locked: bool
    files_unmapped: int
    mapped_for: str | None
    seconds_waited: float
    seconds_in_experts: float
    seconds_in_graphs: float
    failures: int
    last_failure: str | None
    layers: list[LayerUses]

    @classmethod
    def of(cls, raw: RawCounters, layers: list[LayerUses]) -> Self:
        hits, misses = raw.hits, raw.misses
        return cls(
            hits=hits,
            misses=misses,
            hit_rate=hits / (hits + misses) if hits + misses else None,
            evictions=raw.evictions,
            bytes_read=raw.bytes_read,
            bytes_streamed=raw.bytes_streamed,
            bytes_preloaded=0,
            bytes_uploaded=raw.bytes_uploaded,
            buffered_reads=raw.buffered_reads,
            dense_bytes=raw.dense_bytes,
            dense_locked=bool(raw.dense_locked),
            files_unmapped=raw.files_unmapped,
            mapped_for=raw.mapped_for.decode("utf-8", "replace") or None,
            seconds_waited=raw.wait_nanoseconds / 1e9,
            seconds_in_experts=raw.expert_nanoseconds / 1e9,
            seconds_in_graphs=raw.graph_nanoseconds / 1e9,
            failures=raw.failures,
            last_failure=raw.last_failure.decode("utf-8", "replace") or None,
            layers=layers,
        )

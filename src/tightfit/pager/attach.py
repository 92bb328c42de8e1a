"""Load the native library into an engine's process."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tightfit.pager.counters import RawCounters

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
LIBRARY = Path(__file__).with_name(f"libtightfit_pager{_SUFFIX}")
READERS = 6


class PagerUnavailable(Exception):
    """The engine is untouched and can run on plain mmap."""


class Stack(NamedTuple):
    """One tensor of a model file: the same matrix of every expert of a layer."""

    name: str
    path: str
    offset: int
    matrix_bytes: int
    experts: int


class _Stack(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("path", ctypes.c_char_p),
        ("offset", ctypes.c_uint64),
        ("matrix_bytes", ctypes.c_uint64),
        ("experts", ctypes.c_uint64),
    )


class _Config(ctypes.Structure):
    _fields_ = (
        ("stacks", ctypes.POINTER(_Stack)),
        ("stack_count", ctypes.c_uint64),
        ("pool_bytes", ctypes.c_uint64),
        ("readers", ctypes.c_uint64),
        ("counters", ctypes.POINTER(RawCounters)),
    )


_FindSymbol = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_in_use: list[RawCounters] = []  # the library writes to these until the process ends


def symbols_of(library: str) -> Callable[[str], int | None]:
    loaded = ctypes.CDLL(library)
    return lambda name: ctypes.cast(getattr(loaded, name, 0), ctypes.c_void_p).value


def attach(
    find_symbol: Callable[[str], int | None],
    stacks: Sequence[Stack],
    pool_bytes: int,
    counters: RawCounters,
) -> None:
    """Make the engine in this process take `stacks` from the pager. Call it before the load."""
    try:
        entry = ctypes.CDLL(str(LIBRARY)).tightfit_pager_attach
    except OSError as error:
        raise PagerUnavailable(f"its library does not load: {error}") from error
    entry.restype = ctypes.c_bool
    table = (_Stack * len(stacks))(
        *(_Stack(name.encode(), os.fsencode(path), *numbers) for name, path, *numbers in stacks)
    )
    config = _Config(table, len(stacks), pool_bytes, READERS, ctypes.pointer(counters))
    if not entry(ctypes.byref(config), _FindSymbol(lambda name: find_symbol(name.decode()))):
        raise PagerUnavailable(counters.last_failure.decode("utf-8", "replace"))
    _in_use.append(counters)

"""Load the native library into an engine's process."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
LIBRARY = Path(__file__).with_name(f"libtightfit_pager{_SUFFIX}")

_FindSymbol = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


def library_obstacle() -> str | None:
    if LIBRARY.exists():
        return None
    return (
        "it was not compiled when tightfit was installed. To see why, reinstall it with -v "
        "(in a checkout: `uv sync -v --reinstall-package tightfit`)"
    )


def symbols_of(library: str) -> Callable[[str], int | None]:
    loaded = ctypes.CDLL(library)
    return lambda name: ctypes.cast(getattr(loaded, name, 0), ctypes.c_void_p).value


def attach(find_symbol: Callable[[str], int | None]) -> bool:
    """Give the engine in this process the job that the environment names, before it loads.

    On failure the engine is untouched, and a line on stderr says why.
    """
    try:
        entry = ctypes.CDLL(str(LIBRARY)).tightfit_pager_attach
    except OSError as error:
        message = f"tightfit: the pager cannot attach: its library does not load: {error}"
        print(message, file=sys.stderr, flush=True)
        return False
    entry.restype = ctypes.c_bool
    return bool(entry(_FindSymbol(lambda name: find_symbol(name.decode()))))

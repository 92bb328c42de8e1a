"""Find the native library, ask it about this CPU, and load it into an engine's process."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.native import ENTRY_POINTS
from tightfit.windows import UNBLOCKING, is_blocked, mentions_blocking

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
LIBRARY = Path(__file__).with_name(f"libtightfit_native{_SUFFIX}")
LEVELS = {"avx2": 1, "avx-vnni": 2, "avx512-vnni": 3}  # as in operators/kernels.h, the best last
LEVEL_VARIABLE = "TIGHTFIT_KERNELS"

_BLOCKED = f"Windows blocks its library, which is not signed. {UNBLOCKING.rstrip('.')}"
_FindSymbol = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


def library_obstacle() -> str | None:
    """Say why the library cannot be used here, if it cannot."""
    if not LIBRARY.exists():
        note = LIBRARY.with_name("build-error.txt")  # from hatch_build.py
        cause = f": {note.read_text(encoding='utf-8')}" if note.exists() else ""
        if mentions_blocking(cause):
            return f"{_BLOCKED}. Then install tightfit again"
        return (
            f"it was not compiled when tightfit was installed{cause}. To see more, reinstall it "
            "with -v (in a checkout: `uv sync -v --reinstall-package tightfit`)"
        )
    try:
        library = ctypes.CDLL(str(LIBRARY))
        for name in ENTRY_POINTS:
            library[name]
    except (OSError, AttributeError) as error:
        if is_blocked(error):
            return _BLOCKED
        return f"its library does not load: {error}"
    return None


def kernels_obstacle() -> str | None:
    """Say why the operators cannot be used here, if they cannot."""
    return library_obstacle() or (None if cpu_levels() else "they need an x86-64 CPU with AVX2")


def cpu_levels() -> list[str]:
    """List the instruction sets that this CPU has kernels for."""
    has_kernels = ctypes.CDLL(str(LIBRARY)).tightfit_has_kernels
    has_kernels.restype = ctypes.c_bool
    return [name for name, number in LEVELS.items() if has_kernels(number)]


def chosen_level() -> str:
    """Return the CPU's best instruction set, unless the environment names another."""
    levels = cpu_levels()
    wanted = os.environ.get(LEVEL_VARIABLE, "").strip().lower().replace("_", "-") or levels[-1]
    if wanted not in levels:
        raise BadInput(
            f"{LEVEL_VARIABLE} is {wanted!r}, and this CPU has kernels for {' and '.join(levels)}. "
            "Name one of those, or unset it. --no-kernels turns them off."
        )
    return wanted


def symbols_of(library: str) -> Callable[[str], int | None]:
    loaded = ctypes.CDLL(library)
    return lambda name: ctypes.cast(getattr(loaded, name, 0), ctypes.c_void_p).value


def attach(find_symbol: Callable[[str], int | None]) -> bool:
    """Give the engine in this process the job that the environment names, before it loads.

    On failure the engine is untouched, and a line on stderr says why.
    """
    entry = ctypes.CDLL(str(LIBRARY)).tightfit_attach
    entry.restype = ctypes.c_bool
    return bool(entry(_FindSymbol(lambda name: find_symbol(name.decode()))))

"""Create a large file under its name only once it is whole."""

import errno
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tightfit.errors import TightfitError
from tightfit.units import format_size


@contextmanager
def creating(target: Path, size: int) -> Iterator[Path]:
    """Yield a path to write about `size` bytes to, which becomes `target` if all goes well."""
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(target)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise _no_room(target, size, f"has only {format_size(free)} free")
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _no_room(target, size, "is full") from error
        raise TightfitError(
            f"Cannot write {target}: {error.strerror}. Check that folder, or set TIGHTFIT_HOME "
            "to another."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _no_room(target: Path, size: int, state: str) -> TightfitError:
    return TightfitError(
        f"{target} needs {format_size(size)}, and its disk {state}. Free some space, or set "
        "TIGHTFIT_HOME to a folder on another disk."
    )


def _remove_leftovers(target: Path) -> None:
    """A killed process could not clean up after itself."""
    for path in target.parent.glob(f"{glob.escape(target.name)}.*.partial"):
        pid = path.suffixes[-2].lstrip(".")
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            path.unlink(missing_ok=True)

"""Careful file work for the store: room, checksums, and names that appear only when complete."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tightfit.errors import TightfitError
from tightfit.files.progress import Progress
from tightfit.units import KiB, MiB, format_size

_SAMPLES = 64
_MORE_ROOM = "or set TIGHTFIT_HOME to a folder on a larger disk"


def require_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise TightfitError(
            f"{purpose} needs {format_size(needed)} of disk space, and {folder} has "
            f"{format_size(free)} free. Free {format_size(needed - free)}, {_MORE_ROOM}."
        )


@contextmanager
def explain_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TightfitError(
                f"The disk that holds {folder} is full. Free some space, {_MORE_ROOM}. "
                "The same command then resumes."
            ) from error
        raise TightfitError(
            f"Cannot use {error.filename or folder}: {error.strerror or error}. Check it and its "
            "permissions, or set TIGHTFIT_HOME to another folder."
        ) from error


def size_of(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def read_chunks(path: Path, progress: Progress) -> Iterator[bytes]:
    total = path.stat().st_size
    with path.open("rb") as file:
        while chunk := file.read(MiB):
            yield chunk
            progress.update(f"Checking {path.name}", file.tell(), total)


def sha256_of(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    for chunk in read_chunks(path, progress):
        digest.update(chunk)
    return digest.hexdigest()


def sampled_digest(path: Path) -> str:
    """Of pieces from all over the file, since reading 21 GB would take too long."""
    size, samples = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            samples.update(file.read(4 * KiB))
    return samples.hexdigest()


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


def sync(file: BinaryIO) -> None:
    """Call before a rename, or a power cut can leave the final name on unwritten bytes."""
    file.flush()
    os.fsync(file.fileno())

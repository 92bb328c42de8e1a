"""Write files atomically, and rename and remove those that another program has open for a moment.

Windows refuses the last two while a virus scanner or the search indexer reads a file, which they do
as soon as it is written.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RENAME_SECONDS = 10.0  # giving up loses what was written
REMOVE_SECONDS = 2.0
_LONGEST_PAUSE = 0.25
# Access denied, a sharing or a lock violation, and a folder whose last file is still open.
_IN_USE = (5, 32, 33, 145)


@contextmanager
def replacing(target: Path, partial: Path | None = None, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` if all goes well and is removed otherwise.

    A caller that holds a lock gives a fixed `partial`, so that the next write replaces what a
    killed process left. Unless `durable`, a power cut can leave `target` with unwritten bytes.
    """
    partial = partial or target.with_suffix(f".{os.getpid()}.part")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        rename(partial, target)
    finally:
        discard(partial)


def rename(source: Path, target: Path) -> None:
    """Give `source` the name `target`, in place of any file that has it."""
    _retry(lambda: source.replace(target), RENAME_SECONDS)


def remove(path: Path) -> None:
    """Remove a file, if it exists."""
    _retry(lambda: path.unlink(missing_ok=True), REMOVE_SECONDS)


def discard(path: Path) -> None:
    """Remove a file, if that is possible."""
    with suppress(OSError):
        remove(path)


def discard_folder(folder: Path) -> None:
    """Remove a folder and its contents, as far as that is possible."""
    try:
        _retry(lambda: shutil.rmtree(folder), REMOVE_SECONDS)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)  # what lies beyond a file that has to stay


def _retry(action: Callable[[], object], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        try:
            action()
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)

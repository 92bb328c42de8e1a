"""Notice a model's file changing under an engine that still reads it."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from tightfit.files.disk import sampled_digest


class FileWatch:
    """It holds the files open, as the engine does, so a file that takes their name is no change."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        with ExitStack() as stack:
            self._files = {path: stack.enter_context(path.open("rb")) for path in paths}
            self._seen = {path: os.fstat(file.fileno()) for path, file in self._files.items()}
            self._digests = {path: sampled_digest(path) for path in self._files}
            self._stack = stack.pop_all()
        self._changed: Path | None = None

    def close(self) -> None:
        self._files = {}
        self._stack.close()

    def digest(self, path: Path) -> str:
        """Return a file's samples, without reading a watched one again.

        On Windows a read through the OS's cache may slow the pager as a mapping does.
        """
        return self._digests.get(path) or sampled_digest(path)

    def changed(self) -> Path | None:
        """Return a file that has been written to. It stays the answer from then on."""
        with suppress(OSError, ValueError):  # the engine reports a disk that has gone
            self._changed = self._changed or next(filter(self._differs, self._files), None)
        return self._changed

    def accept_repair(self) -> bool:
        """Forget the change if each file has its old size and its old samples again."""
        now = {path: os.fstat(file.fileno()) for path, file in self._files.items()}
        for path, status in now.items():
            if self.is_replaced(path) or status.st_size != self._seen[path].st_size:
                return False
            if sampled_digest(path) != self._digests[path]:
                return False
        self._seen, self._changed = now, None
        return True

    def is_replaced(self, path: Path) -> bool:
        with suppress(OSError):
            return not os.path.samestat(path.stat(), self._seen[path])
        return True

    def any_replaced(self) -> bool:
        return any(map(self.is_replaced, self._files))

    def _differs(self, path: Path) -> bool:
        now, before = os.fstat(self._files[path].fileno()), self._seen[path]
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        if now.st_ctime_ns == before.st_ctime_ns:
            return False
        # A copy that keeps the times looks like a mere rename or a change of permissions.
        self._seen[path] = now
        return not self.is_replaced(path) and sampled_digest(path) != self._digests[path]

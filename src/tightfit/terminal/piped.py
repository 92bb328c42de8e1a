"""Standard input that is not a terminal: text for the prompt, or a pipe that was only inherited."""

import os
import select
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tightfit.errors import TightfitError
from tightfit.text import read_lines, read_stream
from tightfit.windows import is_terminal

NAME = "Standard input"
_QUIET_SECONDS, PATIENCE_SECONDS, _POLL_SECONDS = 2, 10, 0.05


class Pipe:
    """It is read at most once, and has no text after that."""

    def __init__(self, say: Callable[[str], None], is_forbidden: bool) -> None:
        self._say, self._is_given_up = say, False
        self._is_spent = is_forbidden or sys.stdin is None

    @property
    def is_keyboard(self) -> bool:
        return not self._is_spent and is_terminal(sys.stdin)

    def read(self) -> str:
        """Read all of it, however long that takes."""
        return read_stream(sys.stdin.buffer, NAME) if self._take() else ""

    def lines(self) -> Iterator[str]:
        """Yield each line as soon as it has arrived, since its writer may wait for the answer."""
        if self._take():
            yield from read_lines(sys.stdin.buffer, NAME)

    def read_if_meant(self) -> str:
        """Read it unless it seems meant for another program, and then say so."""
        if self._is_spent:
            return ""
        if _is_partly_read():  # as in `while read line; do ...; done < file`
            self._say("Standard input is a file that is partly read. Give `-f -` to add the rest.")
            return ""
        if not _wait(_QUIET_SECONDS):
            self._say("Waiting for text on standard input. With --no-stdin, it is not read.")
            # Scripts, ssh and services pass on pipes that stay open and silent for ever.
            is_unattended = not (is_terminal(sys.stderr) or _has_producer())
            if not _wait(PATIENCE_SECONDS - _QUIET_SECONDS if is_unattended else float("inf")):
                self._say(f"None came in {PATIENCE_SECONDS} s. Give `-f -` to wait for longer.")
                self._is_given_up = True
                return ""
        return self.read()

    def check_nothing_came_late(self) -> None:
        if self._is_given_up and _is_ready() and os.read(sys.stdin.fileno(), 1):
            raise TightfitError(
                "Text arrived on standard input too late, and the answer was made without it. "
                "Give `-f -` to wait for it."
            )

    def _take(self) -> bool:
        if self._is_spent:
            return False
        if not (self.is_keyboard or _wait(_QUIET_SECONDS)):
            self._say("Waiting for text on standard input.")
        self._is_spent = True
        return True


def _wait(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_ready := _is_ready()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_ready


def _is_ready() -> bool:
    """Tell whether a read would return at once, with text or at the end."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0])
        except OSError:  # a file, NUL, or a pipe that has ended
            return True
    return bool(select.select([sys.stdin], [], [], 0)[0])


def _is_partly_read() -> bool:
    status = os.fstat(descriptor := sys.stdin.fileno())
    return (
        stat.S_ISREG(status.st_mode) and 0 < os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    )


def _has_producer() -> bool:
    """Tell whether the pipe is a program's output, as in a shell's pipeline. Only Linux can."""
    ours = f"pipe:[{os.fstat(sys.stdin.fileno()).st_ino}]"
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "fd/1").readlink().name == ours:
                return True
    return False

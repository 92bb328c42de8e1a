"""Progress on stderr: a bar on a terminal, a few plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tightfit.files.progress import Progress
from tightfit.units import format_size

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    bars = _Bars()
    try:
        yield bars
    finally:
        bars.close()


class _Lines:
    def __init__(self) -> None:
        self._task, self._said_at = "", 0.0

    def update(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            self.note(f"{task} ({format_size(total)})")
        elif time.monotonic() - self._said_at >= _SECONDS_BETWEEN_LINES:
            self.note(f"{task}: {format_size(done)} of {format_size(total)}")
        self._task = task

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)
        self._said_at = time.monotonic()


class _Bars:
    """Holds the terminal only while a task runs, so callers may print between tasks."""

    def __init__(self) -> None:
        self._task = ""
        self._bar: rich.progress.Progress | None = None

    def update(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            self.close()
            self._task, self._bar = task, _new_bar()
            self._bar.add_task(task, total=total, completed=done)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        if done >= total:
            self.close()

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)  # a running bar redirects this above itself

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _new_bar() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=Column()),
        progress.BarColumn(bar_width=20),
        progress.DownloadColumn(binary_units=True, table_column=Column(no_wrap=True)),
        progress.TransferSpeedColumn(table_column=Column(no_wrap=True)),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )

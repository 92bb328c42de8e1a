"""How slow work on a model's files tells the user what it is doing."""

from typing import Protocol


class Progress(Protocol):
    def update(self, task: str, done: int, total: int) -> None:
        """`done` of the task's `total` bytes are behind us. Tasks run one after another."""

    def note(self, message: str) -> None:
        """Say one line."""


class _Silent:
    def update(self, task: str, done: int, total: int) -> None:
        pass

    def note(self, message: str) -> None:
        pass


SILENT: Progress = _Silent()

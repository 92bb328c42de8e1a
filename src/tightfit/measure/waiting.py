"""Wait for blocking work so that Ctrl-C and a deadline can end the wait, on Windows too."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from tightfit.errors import EngineError

T = TypeVar("T")
_POLL_SECONDS = 0.1


class Overdue(EngineError):
    """The work goes on until the caller stops the engine that it waits for."""


def watched(
    work: Callable[[], T], deadline: float = math.inf, tick: Callable[[], None] = lambda: None
) -> T:
    """`deadline` is a time.monotonic()."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="measurement", daemon=True).start()
    while not wait([future], _POLL_SECONDS).done:
        if time.monotonic() >= deadline:
            raise Overdue("The engine did not answer in time.")
        tick()
    return future.result()

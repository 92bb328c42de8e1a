"""Keep an engine behind the gateway: restart it when it ends, and unload it when it is idle."""

import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, NoReturn, TypeVar

import httpx2

from tightfit.errors import TightfitError
from tightfit.runtime.launch import Running
from tightfit.server.gateway import Gateway
from tightfit.server.listen import Submit
from tightfit.server.session import Session, why_nothing_is_saved
from tightfit.units import format_duration

_POLL_SECONDS = 0.05  # on Windows, Ctrl-C interrupts a sleep but no wait
_FIRST_DELAY, _LONGEST_DELAY, _STABLE_SECONDS = 0.25, 30.0, 60.0
T = TypeVar("T")


class Supervisor:
    """It runs in the main thread, where a signal can interrupt it at any point of a launch."""

    def __init__(
        self,
        gateway: Gateway,
        submit: Submit,
        restart: Callable[[Running], Running],
        say: Callable[[str], None],
        idle_seconds: float | None,
    ) -> None:
        self._gateway, self._host, self._activity = gateway, gateway.host, gateway.activity
        self._submit, self._restart, self._say = submit, restart, say
        self._idle_seconds, self._delay = idle_seconds, 0.0

    def run(self, running: Running, announce: Callable[[], None]) -> NoReturn:
        try:
            self._connect(running)
            if self._gateway.store and (reason := why_nothing_is_saved(running)):
                self._say(reason)
            announce()
            while True:
                self._watch(running)
                running = self._start_again(running)
        finally:
            with running.engine:
                self._shut_down()

    def _connect(self, running: Running) -> None:
        session = Session(running, self._gateway.store, self._activity.warn)
        self._call(self._gateway.connect(session))

    def _watch(self, running: Running) -> None:
        """Until the engine has gone, and another is due."""
        engine, started = running.engine, time.monotonic()
        while engine.alive:
            if self._is_idle() and self._call(self._host.unload()):
                engine.stop()
                self._say("Unloaded the idle model. The next request loads it again.")
                while not self._host.users:
                    self._pause(_POLL_SECONDS)
                self._call(self._host.expect())
                return
            self._pause(_POLL_SECONDS)
        failure = engine.failure()
        self._call(self._host.lose(str(failure)))
        engine.stop()
        if time.monotonic() - started > _STABLE_SECONDS:
            self._delay = 0
        self._back_off(str(failure))

    def _start_again(self, last: Running) -> Running:
        while True:
            running = None
            try:
                self._connect(running := self._restart(last))
            except (TightfitError, OSError, httpx2.TransportError) as error:
                if running:
                    running.engine.stop()
                self._call(self._host.disappoint(str(error)))
                self._back_off(str(error))
            else:
                self._say("The engine is ready again.")
                return running

    def _is_idle(self) -> bool:
        idle = 0 if self._host.users else time.monotonic() - self._host.idle_since
        return self._idle_seconds is not None and idle >= self._idle_seconds

    def _back_off(self, cause: str) -> None:
        self._delay = min(max(2 * self._delay, _FIRST_DELAY), _LONGEST_DELAY)
        later = f" in {format_duration(self._delay)}" if self._delay >= 1 else ""
        self._activity.warn(f"{cause}\nStarting the engine again{later}.")
        self._pause(self._delay)

    def _shut_down(self) -> None:
        saving = self._submit(self._host.shut_down())
        if not wait([saving], timeout=1).done:
            self._say("Saving the conversation. Press Ctrl-C again to leave without it.")
        _await(saving)
        self._pause(0)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        _await(future := self._submit(work))
        result: T = future.result()
        return result

    def _pause(self, seconds: float) -> None:
        while self._activity.unprinted:
            self._say(self._activity.unprinted.popleft())
        time.sleep(seconds)


def _await(future: Future[Any]) -> None:
    while not wait([future], timeout=_POLL_SECONDS).done:
        pass

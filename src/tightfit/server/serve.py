"""The main thread of a server. It prints and takes signals, while the gateway's thread works."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from tightfit.errors import BadInput
from tightfit.runtime.sharing import SharedMemory
from tightfit.server.access import is_loopback
from tightfit.server.app import application
from tightfit.server.gateway import Gateway
from tightfit.server.listen import Submit, address_of, open_port, serving
from tightfit.server.runner import OfferedModel, Runner

_POLL_SECONDS = 0.05  # on Windows, Ctrl-C interrupts a sleep but no wait


@dataclass(frozen=True)
class Server:
    address: str
    gateway: Gateway
    _submit: Submit
    _say: Callable[[str], None]

    def start(self, offers: list[OfferedModel], memory: SharedMemory) -> None:
        activity, page = self.gateway.activity, self.gateway.chat_page
        runners = [Runner(each, activity, page, alone=len(offers) == 1) for each in offers]
        self._wait_for(self._submit(self.gateway.scheduler.start(runners, memory)))

    def run(self) -> NoReturn:
        while True:
            self._print()
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        scheduler = self.gateway.scheduler
        try:
            saving = self._submit(scheduler.stop())
            if not wait([saving], timeout=1).done:
                self._say("Saving the conversation. Press Ctrl-C again to leave without it.")
            self._wait_for(saving)
        finally:
            for runner in scheduler.runners:
                if runner.loader.last:
                    runner.loader.last.engine.stop()

    def _wait_for(self, future: Future[Any]) -> None:
        while not wait([future], timeout=_POLL_SECONDS).done:
            self._print()
        self._print()
        future.result()

    def _print(self) -> None:
        while unprinted := self.gateway.activity.unprinted:
            self._say(unprinted.popleft())


@contextmanager
def listening(
    host: str, port: int, gateway: Gateway, say: Callable[[str], None]
) -> Iterator[Server]:
    """Open the port, so that a busy one is reported before any download or load."""
    if not (is_loopback(host) or gateway.access.keys or gateway.access.any_host):
        raise BadInput(
            f"Listening on {host!r} would let anyone on the network use the model. "
            "Add --api-key KEY, or --allow-anyone if that is what you want."
        )
    with open_port(host, port) as listener, serving(application(gateway), listener) as submit:
        server = Server(address_of(listener), gateway, submit, say)
        try:
            yield server
        finally:
            server.stop()

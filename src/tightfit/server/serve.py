"""Run the gateway and an engine together, until interrupted or the engine ends."""

import time
from collections.abc import Callable
from typing import NoReturn

from tightfit.errors import BadInput
from tightfit.runtime.launch import Running
from tightfit.server.access import Access, is_loopback
from tightfit.server.gateway import Gateway
from tightfit.server.listen import address_of, open_port, serving


def serve(
    host: str,
    port: int,
    access: Access,
    start_engine: Callable[[], Running],
    announce: Callable[[str, Running], None],
) -> NoReturn:
    """The port is opened first, so a busy one is reported before any download or load."""
    if not (is_loopback(host) or access.keys or access.any_host):
        raise BadInput(
            f"Listening on {host!r} would let anyone on the network use the model. "
            "Add --api-key KEY, or --allow-anyone if that is what you want."
        )
    gateway = Gateway(access)
    with open_port(host, port) as listener, serving(gateway, listener):
        running = start_engine()
        with running.engine as engine:
            gateway.connect(running)
            announce(address_of(listener), running)
            while engine.alive:  # on Windows, Ctrl-C does not interrupt a wait for a process
                time.sleep(0.2)
            raise engine.failure()

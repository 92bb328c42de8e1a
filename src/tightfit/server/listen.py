"""Open the gateway's port, and serve on it from a background thread."""

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from tightfit.errors import BadInput

_IN_USE = (errno.EADDRINUSE, 10048)  # the second is Windows's
Submit = Callable[[Coroutine[Any, Any, Any]], Future[Any]]


def open_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        if getattr(error, "errno", None) in _IN_USE:
            raise BadInput(
                f"Port {port} on {host} is in use. Stop the program that has it, or choose "
                "another with --port (0 picks a free one)."
            ) from error
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise BadInput(
            f"Cannot listen on {host!r}, port {port}: {reason}. "
            "Give --host an address of this machine, and --port a number above 1023."
        ) from error


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(application: ASGIApp, listener: socket.socket) -> Iterator[Submit]:
    """Yields the way to run a coroutine in the gateway's thread. Signals stay with this one."""
    # Connections inherit this. Without it, each streamed token could wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        application,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_level="error",
        timeout_graceful_shutdown=3,
    )
    # We leave an answer unfinished on purpose, when it fails after its status has gone out.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: "without completing response" not in str(record.msg)
    )
    server, loop = uvicorn.Server(config), asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:  # it cancels the tasks left over
            runner.run(server.serve([listener]))

    thread = threading.Thread(target=run, name="gateway", daemon=True)
    thread.start()
    try:
        yield lambda work: asyncio.run_coroutine_threadsafe(work, loop)
    finally:
        server.should_exit = True
        thread.join(timeout=5)

"""Open the gateway's port, and serve on it from a background thread."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from tightfit.errors import BadInput
from tightfit.server.gateway import Gateway

_IN_USE = (errno.EADDRINUSE, 10048)  # the second is Windows's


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
def serving(gateway: Gateway, listener: socket.socket) -> Iterator[None]:
    """Signals stay with the main thread, which can so be interrupted at any point of a launch."""
    # Connections inherit this. Without it, each streamed token could wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        gateway,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_level="error",
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="gateway", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(timeout=5)

"""Run the gateway and an engine together, until interrupted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tightfit.conversations.store import Store
from tightfit.errors import BadInput
from tightfit.runtime.launch import Running
from tightfit.runtime.loader import Loader
from tightfit.server.access import Access, is_loopback
from tightfit.server.gateway import Gateway
from tightfit.server.listen import address_of, open_port, serving
from tightfit.server.supervisor import Supervisor


@dataclass(frozen=True)
class Upkeep:
    """What keeps a server going after its first engine has started."""

    say: Callable[[str], None]
    store: Store | None = None
    idle_seconds: float | None = None


def serve(
    host: str,
    port: int,
    access: Access,
    open_model: Callable[[], Loader],
    announce: Callable[[str, Running], None],
    upkeep: Upkeep,
) -> NoReturn:
    """The port is opened first, so a busy one is reported before any download or load."""
    if not (is_loopback(host) or access.keys or access.any_host):
        raise BadInput(
            f"Listening on {host!r} would let anyone on the network use the model. "
            "Add --api-key KEY, or --allow-anyone if that is what you want."
        )
    gateway = Gateway(access, upkeep.store)
    with open_port(host, port) as listener, serving(gateway, listener) as submit:
        loader = open_model()
        supervisor = Supervisor(
            gateway,
            submit,
            lambda _: loader.start(loader.survey()),
            upkeep.say,
            upkeep.idle_seconds,
        )
        running = loader.start(loader.survey())
        supervisor.run(running, lambda: announce(address_of(listener), running))

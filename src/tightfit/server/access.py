"""Who may use the gateway."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request

from tightfit.server.refusal import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = ()
    any_host: bool = False  # the user has opened it to the network without a key

    def check(self, request: Request, public: bool) -> None:
        if not self.keys:
            self._check_browser(request)
        elif not (public or self._has_key(request)):
            raise Refusal(401, "Invalid API Key. Send it as `Authorization: Bearer KEY`.")

    def trusts(self, request: Request) -> bool:
        """Whether the client has the key, or is on this machine and none is needed."""
        if self.keys:
            return self._has_key(request)
        return request.client is not None and is_loopback(request.client.host)

    def _has_key(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", "")]
        offered += [bearer] if scheme.lower() == "bearer" else []
        return any(
            secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            for given in offered
            for key in self.keys
        )

    def _check_browser(self, request: Request) -> None:
        """Without a key, any web page that the user opens could otherwise reach the server."""
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        name = _hostname(f"//{host}")
        # A page can point its own domain at this machine, but not an address or a reserved name.
        if not (self.any_host or is_loopback(name) or _is_address(name) or _is_internal(name)):
            raise Refusal(
                403, f"This server does not answer to the name {host!r} unless it has an --api-key."
            )
        if origin and origin.partition("://")[2] != host:
            raise Refusal(
                403,
                f"A web page at {origin!r} may not use this server. Call it from a program.",
            )


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_internal(name: str) -> bool:
    return name in ("host.docker.internal", "host.containers.internal")

"""Who may use the gateway."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from tightfit.server.page import PAGE_FILES
from tightfit.server.responses import error_response
from tightfit.server.routes import HEALTH, is_chat_page


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = ()
    any_host: bool = False  # the user has opened it to the network without a key

    def refusal(self, request: Request) -> Response | None:
        if self.keys:
            return self._check_key(request)
        return self._check_browser(request)

    def _check_key(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path in HEALTH or path in PAGE_FILES or is_chat_page(request.method, path):
            return None
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", "")]
        offered += [bearer] if scheme.lower() == "bearer" else []
        if any(
            secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            for given in offered
            for key in self.keys
        ):
            return None
        return error_response(401, "Invalid API Key. Send it as `Authorization: Bearer KEY`.")

    def _check_browser(self, request: Request) -> Response | None:
        """Without a key, any web page that the user opens could otherwise reach the server."""
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        name = _hostname(f"//{host}")
        # A page can point its own domain at this machine, but not an address or a reserved name.
        if not (self.any_host or is_loopback(name) or _is_address(name) or _is_internal(name)):
            return error_response(
                403, f"This server does not answer to the name {host!r} unless it has an --api-key."
            )
        if origin and origin.partition("://")[2] != host:
            return error_response(
                403,
                f"A web page at {origin!r} may not use this server. Call it from a program.",
            )
        return None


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

"""Who may use the gateway."""

import ipaddress
import os
import re
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request

from tightfit.errors import BadInput
from tightfit.server.refusal import Refusal

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(\*|[\w.~-]+|\[[0-9a-f:.]+\])(:\d{1,5}|:\*)?/?", re.A)
_USUAL_PORTS = {"http": ":80", "https": ":443"}  # which a browser leaves out
_EVERY_PAGE = ("*", "null", "http://*", "https://*")  # any page can make its origin `null`


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


def given_keys(given: str | None) -> tuple[str, ...]:
    """Return the keys of --api-key, or else those of TIGHTFIT_API_KEY."""
    listed = os.environ.get("TIGHTFIT_API_KEY", "") if given is None else given
    keys = tuple(key.strip() for key in listed.split(",") if key.strip())
    if given is not None and not keys:
        raise BadInput("--api-key is empty. Give a key, or leave the flag out.")
    return keys


def parse_origin(text: str) -> str:
    """Return an origin as a browser would send it."""
    if (plain := text.strip().lower()) in ("*", "null", "file://"):
        return plain
    if not (match := _ORIGIN.fullmatch(plain)):
        raise BadInput(
            f"{text!r} is not an origin. Give a scheme and a host without a path, like "
            "http://localhost:3000 or app://obsidian.md."
        )
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == _USUAL_PORTS.get(scheme) else port}"


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = ()
    any_host: bool = False  # the user has opened it to the network without a key
    origins: tuple[str, ...] = ()  # in which a `*` stands for any host or any port

    def __post_init__(self) -> None:
        broad = [each for each in self.origins if each.startswith(_EVERY_PAGE)]
        if broad and not self.keys:
            raise BadInput(
                f"--allow-origin {broad[0]} would let every web page use the model and read the "
                "start of each prompt. Name the origin, or add --api-key KEY."
            )

    @property
    def origin_pattern(self) -> str:
        patterns = (re.escape(each).replace(r"\*", "[^:]+") for each in self.origins)
        return ".*" if "*" in self.origins else f"(?i:{'|'.join(patterns)})"

    def check(self, request: Request, public: bool) -> None:
        is_preflight = request.method == "OPTIONS"  # which never carries a key
        if not self.keys:
            self._check_host(request)
        if is_preflight or not self.keys:
            self._check_origin(request)
        if self.keys and not (public or self._has_key(request)):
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

    def _check_host(self, request: Request) -> None:
        """A page can point its domain at this machine, but not an address or a reserved name."""
        name = _hostname(f"//{(host := request.headers.get('host', 'localhost'))}")
        if not (self.any_host or is_loopback(name) or _is_address(name) or _is_internal(name)):
            message = (
                f"This server does not answer to the name {host!r} unless it has an --api-key."
            )
            raise Refusal(403, message, cause=message)

    def _check_origin(self, request: Request) -> None:
        """Without a key, any web page that the user opens could otherwise reach the server."""
        origin = request.headers.get("origin")
        if (
            origin
            and not _has_own_origin(request)
            and not re.fullmatch(self.origin_pattern, origin)
        ):
            message = (
                f"A web page or an app at {origin!r} may not use this server. To let it in, start "
                "tightfit with --allow-origin and that origin."
            )
            raise Refusal(403, message, cause=message)


def is_from_own_page(request: Request) -> bool:
    """Whether a page of this server made a POST. A proxy may have changed the host's name."""
    return _has_own_origin(request) or request.headers.get("sec-fetch-site") == "same-origin"


def _has_own_origin(request: Request) -> bool:
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] == request.headers.get("host")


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

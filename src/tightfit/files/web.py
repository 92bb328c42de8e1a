"""Requests to the publishers of engines and models, or their mirrors, and why one failed."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx2

from tightfit.errors import TightfitError
from tightfit.units import MiB

TIMEOUT_SECONDS = 30.0  # of silence, not for a whole download
OFFICIAL = {
    "TIGHTFIT_GITHUB_API": "https://api.github.com",
    "TIGHTFIT_GITHUB": "https://github.com",
    "TIGHTFIT_WHEEL_INDEX": "https://xorbitsai.github.io/xllamacpp/whl",
    "TIGHTFIT_PYPI_INDEX": "https://pypi.org/simple",
    "HF_ENDPOINT": "https://huggingface.co",
    "MODELSCOPE_ENDPOINT": "https://modelscope.cn",
}
_LARGEST_PAGE = 16 * MiB


class Declined(TightfitError):
    """The site answered with a status that puts the fault on the request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotFound(Declined):
    """The site answered, and has no such page."""


class Unreachable(TightfitError):
    """No usable answer, for now."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"{cause} {way_out}")
        self.cause = cause


@dataclass(frozen=True)
class Site:
    variable: str  # names a mirror

    @property
    def url(self) -> str:
        url = os.environ.get(self.variable, "").strip().rstrip("/") or OFFICIAL[self.variable]
        return url if "://" in url else f"https://{url}"

    @property
    def shown(self) -> str:
        return _shown(self.url)

    @property
    def is_official(self) -> bool:
        return self.url == OFFICIAL[self.variable]

    def is_under(self, *domains: str) -> bool:
        with suppress(ValueError):
            return f".{urlsplit(self.url).hostname}".endswith(tuple(f".{d}" for d in domains))
        return False

    def read(self, url: str, headers: Mapping[str, str] | None = None) -> tuple[str, str]:
        """A page's text, and its address after any redirects."""
        page = bytearray()
        with self.get(url, headers) as response:
            for chunk in response.iter_bytes():
                page += chunk
                if len(page) > _LARGEST_PAGE:
                    raise self.nonsense(url)
        return page.decode("utf-8", "replace"), str(response.url)

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str] | None = None) -> Iterator[httpx2.Response]:
        """httpx2 drops an Authorization header when a redirect leads to another host."""
        try:
            with _client() as client, client.stream("GET", url, headers=headers) as response:
                if not response.is_success:
                    raise self._refusal(url, response)
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Unreachable(
                f"Cannot fetch {_shown(url)}: {str(error).rstrip('.') or 'no answer'}.",
                f"Check the connection and any proxy, or set {self.variable} to a mirror.",
            ) from error

    def nonsense(self, url: str) -> TightfitError:
        return TightfitError(
            f"{_shown(url)} did not answer as its publisher does. Check {self.variable} and any "
            "proxy, and whether the network wants you to log in."
        )

    def _refusal(self, url: str, response: httpx2.Response) -> TightfitError:
        status, headers = response.status_code, response.headers
        answer = f"{_shown(url)} answered {status} {response.reason_phrase}."
        mirror = f"set {self.variable} to a mirror"
        has_token = "authorization" in response.request.headers
        limited = "retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"
        if status == 429 or (status == 403 and limited):
            token_helps = self == GITHUB_API and self.is_official and not has_token
            cure = "set GITHUB_TOKEN to a token, which needs no scopes" if token_helps else mirror
            return Declined(
                status,
                f"{answer} You have reached its rate limit. Try again {_when(headers)}, or {cure}.",
            )
        if status == 401 and has_token and self == GITHUB_API and self.is_official:
            return Declined(status, f"{answer} Renew or unset GITHUB_TOKEN and GH_TOKEN.")
        if status >= 500:
            return Unreachable(answer, f"Try again later, or {mirror}.")
        advice = f"Try again later, or {mirror}" if self.is_official else f"Check {self.variable}"
        return (NotFound if status == 404 else Declined)(status, f"{answer} {advice}.")


GITHUB_API, GITHUB, WHEEL_INDEX, PYPI_INDEX, HUGGING_FACE, MODELSCOPE = map(Site, OFFICIAL)


def _client() -> httpx2.Client:
    try:
        return httpx2.Client(timeout=TIMEOUT_SECONDS, follow_redirects=True)
    except (ImportError, ValueError, OSError) as error:  # ImportError: a SOCKS proxy
        raise TightfitError(
            f"Cannot use this shell's network settings: {_shown(str(error)).rstrip('.')}. "
            "Check ALL_PROXY, HTTPS_PROXY and SSL_CERT_FILE."
        ) from error


def _when(headers: httpx2.Headers) -> str:
    if (wait := headers.get("retry-after", "")).isdecimal():
        seconds = int(wait)
    elif (reset := headers.get("x-ratelimit-reset", "")).isdecimal():
        seconds = int(reset) - int(time.time())
    else:
        return "later"
    return f"in {-(-seconds // 60)} minutes" if seconds > 60 else "in a minute"


def _shown(url: str) -> str:
    """Without the password that a mirror's address may hold."""
    return re.sub(r"(?<=://)[^/]*@", "", url)

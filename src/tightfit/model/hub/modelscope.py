"""A repository on ModelScope, through the two routes that its own client downloads with."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlencode

import httpx2
import msgspec

from tightfit.errors import BadInput, TightfitError
from tightfit.files.download import Download
from tightfit.files.web import MODELSCOPE, Declined, Unreachable
from tightfit.model.hub.repository import RemoteFile, Repository
from tightfit.model.spec import ON_MODELSCOPE

MOST_FILES = 3000  # the hub cuts a listing off here, without saying so
_BRANCH = "master"
_TOKEN = "MODELSCOPE_API_TOKEN"


class _Row(msgspec.Struct, rename="pascal"):
    path: str
    type: str = "blob"
    size: int = 0
    sha256: str | None = None
    revision: str | None = None  # the last commit that changed it
    committed_date: int = 0


class _Tree(msgspec.Struct, rename="pascal"):
    files: list[_Row] | None = None


class _Envelope(msgspec.Struct, rename="pascal"):
    code: int
    message: str = ""
    data: _Tree | None = None


class ModelScopeRepository(Repository):
    site = MODELSCOPE

    def download(self, file: RemoteFile) -> Download:
        if not re.fullmatch(r"[0-9a-f]{64}", file.checksum):
            raise TightfitError(
                f"{self.name} lists no SHA-256 checksum for {file.name}, so it cannot be verified "
                "and was not fetched. Try again later, or download it yourself and name its path."
            )
        return super().download(file)

    def _list(self) -> tuple[str | None, list[RemoteFile]]:
        with self._explaining_failures():
            page, _ = self.site.read(self._url("repo/files", Recursive="True"), credentials())
        try:
            answer = msgspec.json.decode(page, type=_Envelope, strict=False)
        except msgspec.DecodeError as error:
            raise Unreachable(
                f"{self.site.shown} does not answer like ModelScope ({error}).",
                f"Check {self.site.variable} and any proxy.",
            ) from error
        if answer.code != 200:
            raise self._not_found(f"{answer.code} {answer.message[:200]!r}")
        rows = (answer.data and answer.data.files) or []
        if len(rows) >= MOST_FILES:
            raise BadInput(
                f"{self.name} has {MOST_FILES:,} files or more, and ModelScope lists only that "
                "many. Fetch the model with `modelscope download`, and name its path."
            )
        newest = max(rows, key=lambda row: row.committed_date, default=None)
        files = [row for row in rows if row.type != "tree"]
        return newest.revision if newest else None, [
            RemoteFile(row.path, row.size, (row.sha256 or "").lower()) for row in files
        ]

    @contextmanager
    def _connect(self, file: RemoteFile, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        url, headers = self._url("repo", FilePath=file.name), {**credentials(), **headers}
        with self._explaining_failures(), self.site.get(url, headers) as response:
            yield response

    def _url(self, route: str, **query: str) -> str:
        repo = self.name.removeprefix(ON_MODELSCOPE)
        parameters = urlencode({"Revision": _BRANCH, **query})
        return f"{self.site.url}/api/v1/models/{repo}/{route}?{parameters}"

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except Declined as error:
            if error.status in (408, 429):
                answer = f"{self.site.shown} answered {error.status} for {self.name}."
                raise Unreachable(answer, "Try again later. The same command resumes.") from error
            raise self._not_found(str(error.status)) from error

    def _not_found(self, answer: str) -> BadInput:
        return BadInput(
            f"{self.name} was not found, or you may not read it: {self.site.shown} answered "
            f"{answer}. Check the spelling. If it is private or gated, set {_TOKEN} to a valid "
            "access token from your ModelScope account."
        )


def credentials() -> dict[str, str]:
    """Return the headers that carry the token. A redirect to another host loses both."""
    token = os.environ.get(_TOKEN, "").strip()
    if not token or MODELSCOPE.is_under("huggingface.co", "hf.co"):
        return {}
    if not re.fullmatch(r"[!-~]+", token):  # httpx2's complaint would quote it
        raise BadInput(f"{_TOKEN} holds a space or a character that no token has. Copy it again.")
    return {"Authorization": f"Bearer {token}", "Cookie": f"m_session_id={token}"}

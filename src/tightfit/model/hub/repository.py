"""A repository on a hub: its list of files, and their bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import httpx2

from tightfit.files.download import Download
from tightfit.files.web import Site
from tightfit.model.spec import HubSpec


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    checksum: str  # the content's SHA-256, or git's object id
    is_git_blob: bool = False


class Repository(ABC):
    site: ClassVar[Site]

    def __init__(self, spec: HubSpec) -> None:
        self.name, self._spec = spec.repo, spec
        self.revision, files = self._list()
        self.files = {
            file.name: file for file in files if not {"", ".", ".."} & set(file.name.split("/"))
        }

    def read(self, file: RemoteFile, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        return self.download(file).read(start, end)

    def download(self, file: RemoteFile) -> Download:
        connect = partial(self._connect, file)
        return Download(file.name, self.site, connect, file.checksum, file.size, file.is_git_blob)

    @abstractmethod
    def _list(self) -> tuple[str | None, Iterable[RemoteFile]]:
        """Return the newest commit and its files."""

    @abstractmethod
    def _connect(
        self, file: RemoteFile, headers: Mapping[str, str]
    ) -> AbstractContextManager[httpx2.Response]:
        """Ask for a file, with these further headers."""


def open_repository(spec: HubSpec) -> Repository:
    """List the repository, on the hub that its address names."""
    if spec.is_on_modelscope:
        from tightfit.model.hub.modelscope import ModelScopeRepository

        return ModelScopeRepository(spec)

    from tightfit.model.hub.hugging_face import HuggingFaceRepository

    return HuggingFaceRepository(spec)

"""One revision of a repository on the hub: its list of files, and their bytes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tightfit.model.download import Download
from tightfit.model.hub.failures import explain_failures
from tightfit.model.web import HUGGING_FACE

_LISTING_TIMEOUT = 10


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    checksum: str
    in_lfs: bool  # if so the checksum is the content's SHA-256, and otherwise git's object id


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._endpoint = HUGGING_FACE.url
        # Telemetry costs a request of its own, and writes to the user's Hugging Face folder.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        api = HfApi(self._endpoint, library_name="tightfit")
        with explain_failures(name, self._endpoint):
            self.revision = api.model_info(name, timeout=_LISTING_TIMEOUT).sha
            tree = api.list_repo_tree(name, recursive=True, revision=self.revision)
            self.files = {
                file.path: _describe(file)
                for file in tree
                if isinstance(file, RepoFile) and not {"", ".", ".."} & set(file.path.split("/"))
            }

    def read(self, file: RemoteFile, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        return self.download(file).read(start, end)

    def download(self, file: RemoteFile) -> Download:
        connect = partial(self._connect, file)
        return Download(file.name, HUGGING_FACE, connect, file.checksum, file.size, not file.in_lfs)

    @contextmanager
    def _connect(self, file: RemoteFile, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        with explain_failures(self.name, self._endpoint):
            url = hf_hub_url(self.name, file.name, revision=self.revision, endpoint=self._endpoint)
            headers = {**build_hf_headers(library_name="tightfit"), **headers}
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                yield response


def _describe(file: RepoFile) -> RemoteFile:
    if file.lfs:
        return RemoteFile(file.path, file.lfs.size, file.lfs.sha256, in_lfs=True)
    return RemoteFile(file.path, file.size, file.blob_id, in_lfs=False)

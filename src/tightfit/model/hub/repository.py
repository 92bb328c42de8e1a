"""One revision of a repository on the hub: its list of files, and their bytes."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tightfit.model.hub.failures import explain_failures, is_transient
from tightfit.units import GiB

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds; any progress starts them afresh
_LISTING_TIMEOUT = 10
_LARGEST_REQUEST = 8 * GiB  # huggingface_hub expects plain HTTP to fail above 50 GB


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    checksum: str
    in_lfs: bool  # if so the checksum is the content's SHA-256, and otherwise git's object id


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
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
        """The bytes from `start` to `end`, reconnecting where the transfer breaks."""
        end = file.size if end is None else min(end, file.size)
        pauses = iter(RETRY_PAUSES)
        with explain_failures(self.name, self._endpoint):
            while start < end:
                try:
                    for chunk in self._request(file, start, min(end, start + _LARGEST_REQUEST)):
                        start += len(chunk)
                        pauses = iter(RETRY_PAUSES)
                        yield chunk
                except Exception as error:
                    if not is_transient(error) or (pause := next(pauses, None)) is None:
                        raise
                    time.sleep(pause)

    def _request(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        url = hf_hub_url(self.name, file.name, revision=self.revision, endpoint=self._endpoint)
        headers = build_hf_headers(library_name="tightfit")
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # a mirror may ignore Range
            for chunk in response.iter_bytes():
                if wanted := chunk[max(start - position, 0) : max(end - position, 0)]:
                    yield wanted
                position += len(chunk)
                if position > end:
                    return
        if position < end:
            raise ConnectionError(f"{file.name} ends after {position:,} of {file.size:,} bytes")


def _describe(file: RepoFile) -> RemoteFile:
    if file.lfs:
        return RemoteFile(file.path, file.lfs.size, file.lfs.sha256, in_lfs=True)
    return RemoteFile(file.path, file.size, file.blob_id, in_lfs=False)

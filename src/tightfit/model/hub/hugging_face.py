"""A repository on Hugging Face, and what to say when that hub fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import httpx2
from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    errors,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tightfit.errors import BadInput, TightfitError
from tightfit.files.web import HUGGING_FACE, Unreachable
from tightfit.model.hub.repository import RemoteFile, Repository
from tightfit.model.spec import ON_MODELSCOPE

_LISTING_TIMEOUT = 10
_LOG_IN = "set HF_TOKEN to an access token from https://huggingface.co/settings/tokens"


class HuggingFaceRepository(Repository):
    site = HUGGING_FACE

    def _list(self) -> tuple[str | None, list[RemoteFile]]:
        # Telemetry costs a request of its own, and writes to the user's Hugging Face folder.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        api = HfApi(self.site.url, token=token(), library_name="tightfit")
        with self._explaining_failures():
            revision = api.model_info(self.name, timeout=_LISTING_TIMEOUT).sha
            tree = api.list_repo_tree(self.name, recursive=True, revision=revision)
            return revision, [_describe(file) for file in tree if isinstance(file, RepoFile)]

    @contextmanager
    def _connect(self, file: RemoteFile, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        with self._explaining_failures():
            url = hf_hub_url(self.name, file.name, revision=self.revision, endpoint=self.site.url)
            headers = {**build_hf_headers(token=token(), library_name="tightfit"), **headers}
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                yield response

    @property
    def _elsewhere(self) -> str:
        return f"Many models are on ModelScope too: try {ON_MODELSCOPE}{self._spec}."

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        repo, endpoint = self.name, self.site.shown
        try:
            yield
        except errors.OfflineModeIsEnabled as error:
            raise Unreachable(
                f"Cannot ask the hub for {repo} in offline mode.",
                "Unset HF_HUB_OFFLINE, or name a model that `tightfit models` lists.",
            ) from error
        except errors.HfHubHTTPError as error:
            raise self._refusal(error) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise Unreachable(
                f"Cannot fetch {repo} from {endpoint}: {str(error).rstrip('.') or 'no answer'}.",
                "Check the connection, or set HF_ENDPOINT to a mirror. The same command resumes. "
                + self._elsewhere,
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Unreachable(
                f"{endpoint} does not answer like a Hugging Face hub ({error}).",
                f"Check HF_ENDPOINT, HF_TOKEN and any proxy. {self._elsewhere}",
            ) from error

    def _refusal(self, error: errors.HfHubHTTPError) -> TightfitError:
        repo, endpoint, status = self.name, self.site.shown, error.response.status_code
        if isinstance(error, errors.GatedRepoError):
            return BadInput(
                f"{repo} is gated. Accept its terms at {endpoint}/{repo}, and {_LOG_IN}."
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return BadInput(
                f"{repo} was not found: it is no folder here, and no repository on {endpoint} that "
                f"you may see. Check the spelling; if it is private, {_LOG_IN}."
            )
        answer = f"{endpoint} answered {status} {error.response.reason_phrase} for {repo}."
        if status in (401, 403, 404):  # which a firewall may send too
            return BadInput(
                f"{answer} Check the spelling and HF_ENDPOINT, or {_LOG_IN}. {self._elsewhere}"
            )
        return Unreachable(
            answer, f"Try again later, or set HF_ENDPOINT to a mirror. {self._elsewhere}"
        )


def token() -> Literal[False] | None:
    """Let huggingface_hub find the user's token, unless HF_ENDPOINT leads to the other hub."""
    return False if HUGGING_FACE.is_under("modelscope.cn", "modelscope.ai") else None


def _describe(file: RepoFile) -> RemoteFile:
    if file.lfs:
        return RemoteFile(file.path, file.lfs.size, file.lfs.sha256)
    return RemoteFile(file.path, file.size, file.blob_id, is_git_blob=True)

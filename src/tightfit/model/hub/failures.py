"""Say what went wrong between here and the hub, and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import errors

from tightfit.errors import BadInput, TightfitError
from tightfit.model.web import Unreachable

_LOG_IN = "set HF_TOKEN to an access token from https://huggingface.co/settings/tokens"


@contextmanager
def explain_failures(repo: str, endpoint: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise Unreachable(
            f"Cannot ask the hub for {repo} in offline mode.",
            "Unset HF_HUB_OFFLINE, or name a model that is already pulled.",
        ) from error
    except errors.HfHubHTTPError as error:
        raise _refusal(error, repo, endpoint) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise Unreachable(
            f"Cannot fetch {repo} from {endpoint}: {str(error).rstrip('.') or 'no answer'}.",
            "Check the connection, or set HF_ENDPOINT to a mirror. The same command resumes.",
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreachable(
            f"{endpoint} does not answer like a Hugging Face hub ({error}).",
            "Check HF_ENDPOINT, HF_TOKEN and any proxy.",
        ) from error


def _refusal(error: errors.HfHubHTTPError, repo: str, endpoint: str) -> TightfitError:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return BadInput(f"{repo} is gated. Accept its terms at {endpoint}/{repo}, and {_LOG_IN}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return BadInput(
            f"{repo} was not found: it is no folder here, and no repository on {endpoint} that "
            f"you may see. Check the spelling; if it is private, {_LOG_IN}."
        )
    answer = f"{endpoint} answered {status} {error.response.reason_phrase} for {repo}."
    if status in (401, 403, 404):
        return BadInput(f"{answer} Check the spelling and HF_ENDPOINT, or {_LOG_IN}.")
    return Unreachable(answer, "Try again later, or set HF_ENDPOINT to a mirror.")

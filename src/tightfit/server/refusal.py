"""Why a request gets no answer. Each API has its own way of writing that."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

from tightfit.engine.client import EngineLost, EngineRefusal

RESTARTING = "\nIt is being restarted. Send the request again."
_QUOTATION = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class Refusal(Exception):
    """Its message quotes a client's text only with `!r`, so that `cause` can leave that out."""

    def __init__(
        self,
        status: int,
        message: str,
        details: Mapping[str, Any] | None = None,
        cause: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details or {}
        self.cause = cause or _QUOTATION.sub("[left out]", message)  # for the terminal

    @property
    def overflow(self) -> tuple[int, int] | None:
        """The tokens of the prompt and of the context, if the prompt does not fit."""
        tokens, context = self.details.get("n_prompt_tokens"), self.details.get("n_ctx")
        return (tokens, context) if tokens and context else None


def refusal_for(error: Exception) -> Refusal:
    """Say in a client's terms what ended its request."""
    match error:
        case Refusal():
            return error
        case EngineRefusal():
            return Refusal(error.status, error.message, error.details, error.cause)
        case EngineLost(failure=None):
            return Refusal(502, f"{error} Try again.")
        case EngineLost():
            return Refusal(502, f"{error}{RESTARTING}")
    return Refusal(500, f"{describe_bug(error)} Please report this.")


def describe_bug(error: Exception) -> str:
    """Name the place, and not the exception's message, which may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" in {frames[-1].name}, line {frames[-1].lineno}" if frames else ""
    return f"tightfit failed with {type(error).__name__}{place}."

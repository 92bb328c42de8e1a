"""Why a request gets no answer. Each API has its own way of writing that."""

from collections.abc import Mapping
from typing import Any

from tightfit.engine.client import EngineLost, EngineRefusal


class Refusal(Exception):
    def __init__(self, status: int, message: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details or {}


def refusal_for(error: Exception) -> Refusal:
    """Say in a client's terms what ended its request."""
    match error:
        case Refusal():
            return error
        case EngineRefusal():
            return Refusal(error.status, error.message, error.details)
        case EngineLost(failure=None):
            return Refusal(502, f"{error} Try again.")
        case EngineLost():
            return Refusal(502, f"{error}\nIt is being restarted. Send the request again.")
    return Refusal(500, f"tightfit failed with {type(error).__name__}. Please report this.")

"""Errors, in the shape that both OpenAI's and Anthropic's clients read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from starlette.responses import JSONResponse

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "unavailable_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details or {}

    @classmethod
    def from_engine(cls, status: int, body: bytes | dict[str, Any]) -> Self:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            error = (json.loads(body) if isinstance(body, bytes) else body)["error"]
            code = error.get("code")  # llama.cpp's is a status, and NInfer's a name
            return cls(code if type(code) is int else status, error["message"], error)
        return cls(status, f"The engine answered with status {status}.")

    @property
    def body(self) -> dict[str, Any]:
        error = {"code": self.status, "type": _TYPES.get(self.status, "server_error")}
        return {"type": "error", "error": {**error, **self.details, "message": self.message}}

    @property
    def response(self) -> JSONResponse:
        later = {"retry-after": "5"} if self.status in (429, 503) else None
        return JSONResponse(self.body, self.status, later)

    @property
    def event(self) -> bytes:
        return f"event: error\ndata: {json.dumps(self.body)}\n\n".encode()


def error_response(status: int, message: str) -> JSONResponse:
    return Refusal(status, message).response

"""The gateway's own errors, in the shape that both OpenAI's and Anthropic's clients read."""

import json

from starlette.responses import JSONResponse

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    503: "unavailable_error",
}


def _body(status: int, message: str) -> dict[str, object]:
    error = {"code": status, "type": _TYPES.get(status, "server_error"), "message": message}
    return {"type": "error", "error": error}


def error_response(status: int, message: str) -> JSONResponse:
    return JSONResponse(_body(status, message), status)


def error_event(status: int, message: str) -> bytes:
    """For a stream that has begun. The blank line ends any event that was cut off."""
    return f"\n\nevent: error\ndata: {json.dumps(_body(status, message))}\n\n".encode()

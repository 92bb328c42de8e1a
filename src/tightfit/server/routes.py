"""Which of the engine's routes are passed through. Slot and file actions never are."""

import re

_API = {
    "GET": {"/v1/models", "/models", "/props"},
    "POST": {
        *("/v1/chat/completions", "/chat/completions", "/v1/chat/completions/input_tokens"),
        *("/v1/chat/completions/control", "/v1/completions", "/completions", "/completion"),
        *("/v1/responses", "/responses", "/v1/responses/input_tokens"),
        *("/v1/messages", "/v1/messages/count_tokens"),
        "/v1/audio/transcriptions",
        *("/infill", "/tokenize", "/detokenize", "/apply-template"),
    },
}
# The engine serves these from a table compiled into it.
_CHAT_PAGE = re.compile(r"/|(/\w[\w.-]*)+\.(html|js|css|json|webmanifest|svg|png|ico|woff2?)", re.A)
HEALTH = ("/health", "/v1/health")


def is_chat_page(method: str, path: str) -> bool:
    return method == "GET" and _CHAT_PAGE.fullmatch(path) is not None


def is_passed_through(method: str, path: str) -> bool:
    return path in _API.get(method, ()) or is_chat_page(method, path)

"""Which of the engine's routes are passed through. Slot and file actions never are."""

import re

from tightfit.server.apis import GENERATING

HEALTH = ("/health", "/v1/health")
DESCRIPTIONS = ("/v1/models", "/models", "/props")
ONE_MODEL = "/v1/models/"  # and its id, which may hold slashes
TRANSCRIPTIONS = "/v1/audio/transcriptions"
_API = {
    "GET": set(DESCRIPTIONS),
    "POST": {
        *GENERATING,
        *("/v1/chat/completions/input_tokens", "/v1/responses/input_tokens"),
        *("/v1/messages/count_tokens", "/v1/chat/completions/control", TRANSCRIPTIONS),
        *("/tokenize", "/detokenize", "/apply-template"),
    },
}
# The engine serves these from a table compiled into it.
_CHAT_PAGE = re.compile(r"/|(/\w[\w.-]*)+\.(html|js|css|json|webmanifest|svg|png|ico|woff2?)", re.A)


def is_chat_page(method: str, path: str) -> bool:
    return method == "GET" and _CHAT_PAGE.fullmatch(path) is not None


def is_passed_through(method: str, path: str) -> bool:
    return path in _API.get(method, ()) or is_chat_page(method, path)

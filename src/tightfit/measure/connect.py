"""Reach a target."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx2

from tightfit.engine.interruptible import INTERRUPTIBLE
from tightfit.errors import BadInput, EngineError
from tightfit.measure.target import Target
from tightfit.runtime.launch import Running
from tightfit.runtime.privacy import anonymous

_CONNECT_SECONDS, _LOG_SECONDS = 10, 10
# llama.cpp may close a kept one just as the next request is sent.
_FRESH_CONNECTIONS = {"connection": "close"}
_ENDINGS = ("/chat/completions", "/completions", "/models", "/v1")


@contextmanager
def engine_target(running: Running) -> Iterator[Target]:
    """The engine is stopped at the end."""
    engine, log = running.engine, running.engine.request_log
    timings = partial(log.next_timings, _LOG_SECONDS) if log else None
    context = running.plan.settings.context

    def lost(error: httpx2.TransportError) -> EngineError:
        failure = engine.failure()
        return EngineError(f"The engine dropped the request: {error}") if engine.alive else failure

    with engine.client() as http, engine:  # the engine is stopped first, which ends any request
        http.headers.update(_FRESH_CONNECTIONS)
        yield Target(http, running.alias, lost, context, True, timings)


@contextmanager
def url_target(url: str, key: str | None, model: str | None) -> Iterator[tuple[Target, str]]:
    """With the build that the server says it is."""
    base = _base(url)
    if key and not (key.isascii() and key.isprintable()):
        raise BadInput("--api-key has characters that HTTP cannot carry. Check the key.")

    def lost(error: httpx2.RequestError) -> EngineError:
        return EngineError(f"No answer from {base}: {error}. Check that the server is running.")

    with httpx2.Client(
        base_url=base,
        headers=_FRESH_CONNECTIONS | ({"authorization": f"Bearer {key.strip()}"} if key else {}),
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        trust_env=base.scheme == "https",  # a proxy would not reach a server at home
        event_hooks=INTERRUPTIBLE,
    ) as http:
        try:
            listing, props = (http.get(path, timeout=30) for path in ("/v1/models", "/props"))
        except httpx2.RequestError as error:
            raise lost(error) from error
        if listing.status_code in (401, 403):
            raise BadInput(f"{base} wants another key. Give it to --api-key.")
        if listing.status_code == 503:
            raise EngineError(f"{base} is still loading. Try again when it is ready.")
        context = _field(props, "default_generation_settings", "n_ctx")
        build = _field(props, "build_info")
        target = Target(
            http, model or _only_model(listing), lost, context if type(context) is int else None
        )
        yield target, anonymous(f"llama.cpp {build}") if build else "an OpenAI-compatible server"


def _base(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.userinfo:
            raise BadInput("Leave the name and password out of --url, and give a key to --api-key.")
        path = url.path.rstrip("/")
        for ending in _ENDINGS:
            path = path.removesuffix(ending)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url.copy_with(path=path or "/", query=None, fragment=None)
    raise BadInput(f"{text!r} is not a server's address. Write it like http://127.0.0.1:8080.")


def _only_model(listing: httpx2.Response) -> str:
    names = []
    with suppress(KeyError, TypeError):
        names = [str(model["id"]) for model in _field(listing, "data")]
    if len(names) != 1:
        listed = f"has {', '.join(map(repr, names[:10]))}" if names else "lists no model"
        raise BadInput(f"The server {listed}. Name the one to measure as MODEL, beside --url.")
    return names[0]


def _field(response: httpx2.Response, *path: str) -> Any:
    with suppress(ValueError, KeyError, TypeError):
        value = response.json()
        for name in path:
            value = value[name]
        return value
    return None

"""The gateway that answers `run`: a running server that has the model, or else one of its own."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx2
import msgspec

from tightfit.engine.api import Json
from tightfit.errors import BadInput
from tightfit.knob import Passed
from tightfit.runtime.loader import Loader
from tightfit.runtime.sharing import SharedMemory
from tightfit.server.access import Access
from tightfit.server.activity import Activity
from tightfit.server.apis.thinking import BUDGET, thinking_budget
from tightfit.server.defaults import with_samplers, with_thinking
from tightfit.server.gateway import Gateway
from tightfit.server.record import ServedModel, flags_of, running_servers
from tightfit.server.refusal import Refusal
from tightfit.server.runner import OfferedModel
from tightfit.server.serve import listening
from tightfit.settings import KNOBS, Settings

Say = Callable[[str], None]
_STATUS_SECONDS, _POLL_SECONDS = 30, 0.25


@dataclass(frozen=True)
class Connection:
    url: str
    key: str | None
    model: str
    is_own: bool
    context: int = 0
    reads_images: bool = False
    fields: Json = field(default_factory=dict)  # of every request

    def client(self) -> httpx2.Client:
        headers = {b"authorization": f"Bearer {self.key}".encode()} if self.key else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=None, trust_env=False)


class _Unsuitable(Exception):
    """Why a server that has the model is not used."""


def no_vision(model: str) -> BadInput:
    return BadInput(
        f"{model} runs without vision, so it cannot read an image. "
        "Give its projector with --mmproj, and see whether the plan has room for it."
    )


def find_server(
    loader: Loader, keys: Sequence[str], needs_images: bool, say: Say
) -> Connection | None:
    """Return a connection to a server that runs the model as was asked. `say` is told of others."""
    for record in running_servers(say):
        for served in record.models:
            if served.role != "chat" or not _is_same_file(Path(served.path), loader.model.path):
                continue
            try:
                connection = _connect(record.url, served, loader, keys, say)
                if needs_images and not connection.reads_images:
                    raise _Unsuitable("it runs without vision. Start it with --mmproj")
            except _Unsuitable as reason:
                say(f"Not using the server at {record.url}, which has this model: {reason}.")
                continue
            kept = served.flags.keys() - _per_request(loader).keys()
            flags = " ".join(flag for name, flag in served.flags.items() if name in kept)
            say(f"Using the server at {record.url}{flags and ', which runs with '}{flags}.")
            return connection
    return None


@contextmanager
def own_server(loader: Loader, needs_images: bool, say: Say) -> Iterator[Connection]:
    """Load the model behind a gateway for this process alone, which saves when it ends."""
    # There is only ever one conversation, so nothing would enter a side slot or a prompt cache.
    pinned = {"prompt_cache": 0, "side_slot": False, **loader.goal.pinned}
    loader.goal = replace(loader.goal, pinned=pinned)
    memory, key = SharedMemory(loader.goal), secrets.token_hex(16)
    memory.add(loader, shares=False)
    if needs_images and not memory.first_survey(loader).plan(loader.goal).settings.vision:
        raise no_vision(loader.name)
    gateway = Gateway(Access((key,)), loader.store, activity=_OwnActivity(say))
    with listening("127.0.0.1", 0, gateway, say) as server:
        server.start([OfferedModel(loader)], memory)
        settings = gateway.scheduler.current.settings
        yield Connection(server.address, key, loader.name, True, settings.context, settings.vision)


class _OwnActivity(Activity):
    """It prints at once, and leaves a request's failure to the client, which is in this process."""

    def __init__(self, say: Say) -> None:
        super().__init__()
        self._print = say

    def say(self, message: str) -> None:
        self._print(message)

    def note_failure(self, method: str, path: str, refusal: Refusal) -> None:
        pass


def _connect(
    url: str, served: ServedModel, loader: Loader, keys: Sequence[str], say: Say
) -> Connection:
    if "adapters" in served.flags and not loader.model.adapters:
        raise _Unsuitable(f"it answers with a LoRA. Give {served.flags['adapters']} to use it")
    fields = _request_fields(_per_request(loader))
    connection = Connection(url, next(iter(keys), None), served.name, False, fields=fields)
    status = _status_of(connection, say)
    settings = status["plan"]["settings"] if status["plan"] else {}
    context = status["context"] or 0
    if differing := _differing(loader, served.flags, settings | {"context": context}):
        raise _Unsuitable(
            f"it was not started with {' '.join(differing)}. Leave that out to use it"
        )
    reads_images = settings.get("vision", "projector" in served.flags)
    return replace(connection, context=context, reads_images=reads_images)


def _status_of(connection: Connection, say: Say) -> Json:
    """Return the model's part of the server's status, once the server has started."""
    has_waited = False
    try:
        with connection.client() as client:
            while True:
                response = client.get("/tightfit/status", timeout=_STATUS_SECONDS)
                if response.status_code == 401:
                    raise _Unsuitable("it needs its key, in --api-key or TIGHTFIT_API_KEY")
                if (status := response.raise_for_status().json())["state"] != "loading":
                    models: dict[str, Json] = {each["name"]: each for each in status["models"]}
                    return models[connection.model]
                if not has_waited:
                    say(f"Waiting for the server at {connection.url} to load its model.")
                has_waited = True
                time.sleep(_POLL_SECONDS)
    except (httpx2.HTTPError, ValueError, KeyError, TypeError):
        raise _Unsuitable("it does not answer as it should") from None


def _differing(loader: Loader, theirs: Mapping[str, str], settings: Json) -> list[str]:
    """Return the flags that the server was not given, and that its plan does not meet either."""
    goal, asked = loader.goal, flags_of(loader)
    if loader.listener.engine_log:
        asked["log"] = "--verbose for this terminal"
    met = {
        name
        for name, value in goal.pinned.items()
        if msgspec.json.decode(msgspec.json.encode(value)) == settings.get(name)
    }
    for name, tokens in (
        ("context", goal.pinned.get("context")),
        ("total_context", goal.total_context),
    ):
        if tokens and tokens <= settings["context"]:
            met.add(name)
    met |= _per_request(loader).keys()
    return [flag for name, flag in asked.items() if name not in met and theirs.get(name) != flag]


def _per_request(loader: Loader) -> dict[str, Any]:
    """Return the settings that a request can carry. None can undo a server's own with `auto`."""
    return {
        name: value
        for name, value in loader.goal.pinned.items()
        if (knob := KNOBS.get(name))
        and (knob.is_request_field or knob.passed is Passed.BY_REQUEST)
        and loader.model.family in knob.engines
        and value != "auto"
    }


def _request_fields(asked: dict[str, Any]) -> Json:
    settings = Settings(**asked)
    fields = {name: value for name, value in asked.items() if KNOBS[name].is_request_field}
    if budget := settings.reasoning_budget:
        limit = settings.max_tokens
        fields[BUDGET] = min(budget, thinking_budget(limit)) if limit else budget
    return with_samplers(with_thinking({}, settings), settings) | fields


def _is_same_file(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False

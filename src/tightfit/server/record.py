"""The record that a running server keeps in tightfit's home, by which commands find it."""

import secrets
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tightfit import file_ops
from tightfit.conversations.store import DEFAULT_QUOTA, default_folder
from tightfit.errors import BadInput
from tightfit.home import home
from tightfit.runtime.loader import Loader
from tightfit.settings import KNOBS, as_flags
from tightfit.stored import read_json, write_json
from tightfit.units import format_size

FORMAT = 1


@dataclass(frozen=True)
class ServedModel:
    name: str
    path: str
    flags: dict[str, str]  # as `flags_of` gives them
    role: str = "chat"
    draft: str | None = None  # the path of its draft model


@dataclass(frozen=True)
class ServerRecord:
    """It holds no key."""

    url: str
    host: str  # the machine's name, since containers and other machines may share a home
    models: list[ServedModel]


def flags_of(loader: Loader) -> dict[str, str]:
    """Write what was asked of a model as flags, by the name of each setting."""
    goal, setup, store, projector = loader.goal, loader.setup, loader.store, loader.model.projector
    others = {
        "total_context": goal.total_context is not None and f"-c {goal.total_context}",
        "ram": goal.ram and f"--ram {format_size(goal.ram)}",
        "vram": goal.vram is not None and f"--vram {format_size(goal.vram)}",
        "pager": not goal.pager and "--no-pager",
        "mix": goal.mix and f"--for {goal.mix}",
        "profile": not loader.uses_profile and "--no-profile",
        "engine": setup.engine and f"--engine {setup.engine}",
        "rpc": setup.rpc and f"--rpc {','.join(setup.rpc)}",
        "projector": projector and f"--mmproj {projector.path.resolve()}",
        "vision": goal.pinned.get("vision") is False and "--no-mmproj",
        "store": not store and "--no-conversations",
    }
    if store and store.folder != default_folder():
        others["folder"] = f"--conversations-dir {store.folder}"
    if store and store.quota != DEFAULT_QUOTA:
        others["quota"] = f"--conversations-size {format_size(store.quota)}"
    pinned = {name: as_flags({name: value}) for name, value in goal.pinned.items() if name in KNOBS}
    return pinned | {name: flag for name, flag in others.items() if isinstance(flag, str) and flag}


@contextmanager
def recorded(address: str, loaders: Iterable[Loader], say: Callable[[str], None]) -> Iterator[None]:
    """Keep a record of this server, and hold a lock that ends with the process however it ends."""
    url = address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    record = ServerRecord(url, socket.gethostname(), list(map(_served, loaders)))
    path = _folder() / f"{secrets.token_hex(6)}.json"
    with ExitStack() as stack:
        stack.callback(_remove, path)
        try:
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_lock(path))
            # A power cut ends the server too, so the start need not wait for the disk.
            write_json(path, {"format": FORMAT, **asdict(record)}, durable=False)
            _ = list(running_servers(lambda _: None))  # which removes what killed servers left
        except OSError as error:
            say(f"`tightfit run` will not find this server: {error.strerror} ({_folder()}).")
        yield


def running_servers(say: Callable[[str], None]) -> Iterator[ServerRecord]:
    """Yield the records of this machine's servers, and remove those of servers that have gone."""
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError):
            if not _is_held(path):
                _remove(path)
                continue
            try:
                record = read_json(path, ServerRecord, FORMAT, "a server's record")
            except BadInput as error:
                say(f"A running server is passed over. {error}")
                continue
            if record.host == socket.gethostname():
                yield record


def served_files(say: Callable[[str], None]) -> dict[str, str]:
    """Return a server's address for the first file of each model and draft model in use."""
    return {
        path: record.url
        for record in running_servers(say)
        for model in record.models
        for path in filter(None, (model.path, model.draft))
    }


def _served(loader: Loader) -> ServedModel:
    model = loader.model
    draft = str(model.draft_model.path.resolve()) if model.draft_model else None
    return ServedModel(loader.name, str(model.path.resolve()), flags_of(loader), loader.role, draft)


def _is_held(record: Path) -> bool:
    try:
        with _lock(record):
            return False
    except Timeout:
        return True


def _lock(record: Path) -> FileLock:
    return FileLock(record.with_suffix(".lock"), timeout=0)


def _remove(record: Path) -> None:
    file_ops.discard(record)
    file_ops.discard(record.with_suffix(".lock"))


def _folder() -> Path:
    return home() / "servers"

"""The engines that tightfit keeps.

    engines/record.json
    engines/cuda12@1a2b3c4d/...

Each install fills a new folder and replaces the record last, so a reader needs no lock and sees
only whole engines. A folder that the record does not name is rubbish.
"""

import errno
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from tightfit import file_ops
from tightfit.engine.install.choose import BACKENDS, Kind
from tightfit.errors import TightfitError
from tightfit.files.disk import explain_failures, partial_path, size_of
from tightfit.files.progress import Progress
from tightfit.home import home

FORMAT_VERSION = 1
WINDOWS_SERVER, LINUX_SERVER = "llama-server.exe", "llama-server"
CUDA_RUNTIME = "cuda-runtime"  # beside a wheel's packages, under a name that cannot be imported


@dataclass(frozen=True)
class Installed:
    name: str
    kind: Kind
    path: Path  # the llama-server binary, or the folder for sys.path
    version: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class InstallRecord:
    name: str
    kind: Kind
    version: str
    folder: str
    files: dict[str, int]  # their sizes, to notice what a virus scanner or a cleaner has taken

    def is_whole(self) -> bool:
        folder = _root() / self.folder
        return all(size_of(folder / name) == size for name, size in self.files.items())

    def open(self) -> Installed:
        folder = _root() / self.folder
        server = LINUX_SERVER if LINUX_SERVER in self.files else WINDOWS_SERVER
        path = folder / server if self.kind == "server" else folder
        return Installed(self.name, self.kind, path, self.version, environment_for(folder))


def installed() -> list[Installed]:
    """Most recently installed first, without damaged ones or wheels of another xllamacpp."""
    with explain_failures(_root()):
        return [
            entry.open()
            for entry in entries()
            if entry.is_whole() and (entry.kind == "server" or entry.version == wheel_version())
        ]


def wheel_version() -> str:
    from importlib.metadata import version

    return version("xllamacpp").partition("+")[0]


def environment_for(folder: Path) -> dict[str, str]:
    libraries = sorted({str(path.parent) for path in (folder / CUDA_RUNTIME).rglob("lib*.so*")})
    search_path = filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(search_path)} if libraries else {}


def entries() -> list[InstallRecord]:
    path = _root() / "record.json"
    if not path.exists():
        return []
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > FORMAT_VERSION:
            raise TightfitError(
                f"{path} was written by a newer tightfit (format {record['version']}; "
                f"this one reads {FORMAT_VERSION}). Upgrade tightfit."
            )
        return msgspec.convert(record["engines"], list[InstallRecord])
    except (ValueError, KeyError, TypeError) as error:
        raise TightfitError(
            f"{path} is damaged. Delete it, and run `tightfit engine install` again."
        ) from error


@contextmanager
def writing(progress: Progress) -> Iterator[None]:
    """Keep other installs out, leave no rubbish, and turn the disk's failures into messages."""
    from filelock import FileLock, Timeout

    root = _root()
    with explain_failures(root):
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            progress.note("Waiting for another tightfit that is installing an engine.")
            lock.acquire()
        try:
            _sweep()
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise TightfitError(
                f"The disk that holds {root} is full, so nothing was installed. Free some space, "
                "or set TIGHTFIT_HOME to a folder on a larger disk."
            ) from error
        finally:
            with suppress(OSError, TightfitError):
                _sweep()
            lock.release()


def new_folder(name: str) -> Path:
    folder = _root() / f"{name}@{secrets.token_hex(4)}"
    folder.mkdir()
    return folder


def put_first(entry: InstallRecord) -> None:
    """Record `entry` in place of any other of its name. Call while `writing`."""
    engines = [entry, *(other for other in entries() if other.name != entry.name)]
    record = {"version": FORMAT_VERSION, "engines": [asdict(each) for each in engines]}
    path = _root() / "record.json"
    with file_ops.replacing(path, partial_path(path)) as partial:
        partial.write_bytes(json.dumps(record, indent=1).encode())


def _sweep() -> None:
    recorded = {entry.folder for entry in entries()}
    file_ops.remove(partial_path(_root() / "record.json"))
    for folder in [folder for name in BACKENDS for folder in _root().glob(f"{name}@*")]:
        if folder.name not in recorded:
            # Windows refuses the rename while the engine runs, which keeps it whole until later.
            with suppress(OSError):
                file_ops.discard_folder(folder.rename(folder.with_suffix(".old")))


def _root() -> Path:
    return home() / "engines"

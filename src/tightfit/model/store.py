"""The models that tightfit keeps: a folder for each repository or converted folder.

    models/org--repo/record.json
    models/org--repo/Q4_K_M@<fingerprint of the content>/name.gguf

New content goes into a new folder and the record is replaced last, so a reader needs no lock
and never sees shards of two revisions.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from tightfit import file_ops
from tightfit.errors import BadInput, TightfitError
from tightfit.families import open_file
from tightfit.files.disk import explain_failures, partial_path, size_of
from tightfit.files.progress import Progress
from tightfit.home import home
from tightfit.model.model import Model
from tightfit.model.spec import ON_MODELSCOPE

FORMAT_VERSION = 1
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)\b)', re.I)


@dataclass(frozen=True)
class StoredFile:
    path: str  # relative to the model's folder
    size: int
    sha256: str


@dataclass(frozen=True)
class ModelRecord:
    quant: str
    revision: str | None  # the hub's commit
    shards: Annotated[tuple[StoredFile, ...], msgspec.Meta(min_length=1)]
    projector: StoredFile | None = None
    draft: StoredFile | None = None

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return (*self.shards, *filter(None, (self.projector, self.draft)))


class ModelFolder:
    def __init__(self, name: str, repo: str = "") -> None:
        self.folder = store_folder() / safe_name(name)
        self._record, self._repo = self.folder / "record.json", repo

    @classmethod
    def of_repo(cls, repo: str) -> "ModelFolder":
        # The hubs ignore case, and no address has "--".
        return cls(repo.lower().replace("://", "--").replace("/", "--"), repo)

    @classmethod
    def of_folder(cls, folder: Path) -> "ModelFolder":
        folder = folder.resolve()
        return cls(f"{folder.name[:48]}@{fingerprint(str(folder))}")

    @property
    def repo(self) -> str:
        """Return its address as it was first typed, or nothing for a converted folder."""
        if "@" in self.folder.name or "--" not in self.folder.name:
            return ""
        *hub, owner, name = self.folder.name.split("--")
        lower = f"{ON_MODELSCOPE if hub else ''}{owner}/{name}"
        with suppress(OSError, ValueError, KeyError, TypeError):  # earlier releases kept none
            typed = str(json.loads(self._record.read_bytes())["repo"])
            if ModelFolder.of_repo(typed).folder == self.folder:
                return typed
        return self._repo or lower

    def place(self, label: str, content: object) -> Path:
        """The folder for one version of what `label` names."""
        return self.folder / f"{safe_name(label)}@{fingerprint(content)}"

    def entries(self) -> dict[str, ModelRecord]:
        """By each lower-case QUANT that opens them; the empty one opens the default."""
        with explain_failures(self.folder):
            if not self._record.exists():
                return {}
            text = self._record.read_bytes()
        try:
            record = json.loads(text)
            if record["version"] > FORMAT_VERSION:
                raise TightfitError(
                    f"{self._record} was written by a newer tightfit (format {record['version']}; "
                    f"this one reads {FORMAT_VERSION}). Upgrade tightfit."
                )
            return msgspec.convert(record["models"], dict[str, ModelRecord])
        except (ValueError, KeyError, TypeError) as error:
            raise TightfitError(
                f"{self._record} is damaged. Delete it and pull the model again; "
                "downloaded files are reused."
            ) from error

    def find(self, quant: str) -> ModelRecord | None:
        """The stored model, if all its files are there at full length."""
        entry = self.entries().get(quant.lower())
        with explain_failures(self.folder):
            whole = entry and all(map(self.holds, entry.files))
        return entry if whole else None

    def holds(self, file: StoredFile) -> bool:
        return size_of(self.path(file)) == file.size

    def path(self, file: StoredFile) -> Path:
        return self.folder / file.path

    def describe(self, path: Path, sha256: str) -> StoredFile:
        return StoredFile(path.relative_to(self.folder).as_posix(), path.stat().st_size, sha256)

    def open(self, entry: ModelRecord) -> Model:
        projector = self.path(entry.projector) if entry.projector else None
        draft = self.path(entry.draft) if entry.draft else None
        try:
            return open_file(self.path(entry.shards[0]), projector, draft)
        except BadInput as error:  # a plain pull would keep a damaged file of the right length
            raise BadInput(
                f"{error} `tightfit pull --verify MODEL` checks the stored files."
            ) from error

    @contextmanager
    def writing(self, progress: Progress | None) -> Iterator[None]:
        """Keep other writers out, and turn the disk's failures into messages.

        Without a `progress` to tell, it does not wait for another writer.
        """
        from filelock import FileLock, Timeout

        with explain_failures(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if not progress:
                    raise TightfitError(
                        f"Another tightfit is writing to {self.folder}. Stop it, or wait for it."
                    ) from None
                progress.note(f"Waiting for another tightfit that is writing to {self.folder}.")
                lock.acquire()
            try:
                yield
            finally:
                lock.release()

    def put(self, entry: ModelRecord, quants: Iterable[str]) -> None:
        """Record `entry` under `quants`, and delete what it supersedes. Call while `writing`."""
        before = self.entries()
        entries = {name: entry if old.quant == entry.quant else old for name, old in before.items()}
        entries |= {quant.lower(): entry for quant in quants}
        if entries != before:
            self.write(entries)
        # By label, to catch unfinished downloads of older revisions but not those of other quants.
        labels = {label_of(name) for name in places_of([entry])}
        stale = {place.name for place in self.folder.glob("*@*") if label_of(place.name) in labels}
        for name in (stale | places_of(before.values())) - places_of(entries.values()):
            file_ops.discard_folder(self.folder / safe_name(name))

    def write(self, entries: Mapping[str, ModelRecord]) -> None:
        """Replace the record. Call while `writing`."""
        if not entries:
            file_ops.remove(self._record)
            return
        models = {quant: asdict(each) for quant, each in entries.items()}
        record = {"version": FORMAT_VERSION, "repo": self.repo, "models": models}
        with file_ops.replacing(self._record, partial_path(self._record)) as partial:
            partial.write_bytes(json.dumps(record).encode())

    def discard_if_empty(self) -> None:
        with suppress(OSError):
            if {path.name for path in self.folder.iterdir()} <= {"lock"}:
                file_ops.discard_folder(self.folder)


def store_folder() -> Path:
    return home() / "models"


def stored_models(say: Callable[[str], None]) -> Iterator[tuple[Model, tuple[str, ...]]]:
    """Yield each whole model with the names that would fetch it. `say` is told of the others."""
    for record in sorted(store_folder().glob("*/record.json")):
        model_folder = ModelFolder(record.parent.name)
        repo = (model_folder.repo or record.parent.name).lower()
        try:
            entries = model_folder.entries()
            for entry in dict.fromkeys(entries.values()):
                quants = [quant for quant, each in entries.items() if each == entry]
                specs = [f"{repo}:{entry.quant}", *([repo] if "" in quants else ())]
                yield model_folder.open(entry), tuple(specs)
        except TightfitError as error:
            say(f"A model of {repo} is passed over. {error}")


def safe_name(name: str) -> str:
    """One path component that is legal on every platform and cannot lead out of its folder."""
    return _UNSAFE.sub("_", name)


def fingerprint(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def places_of(entries: Iterable[ModelRecord]) -> set[str]:
    return {safe_name(file.path.partition("/")[0]) for entry in entries for file in entry.files}


def label_of(place: str) -> str:
    return place.rpartition("@")[0]

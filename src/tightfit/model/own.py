"""What is in the store, unfinished downloads included, and how one is removed."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tightfit import file_ops
from tightfit.errors import BadInput, TightfitError
from tightfit.files.progress import Progress
from tightfit.model.conversion import QUANT
from tightfit.model.local import LocalModel, Say, entries_of, files_below
from tightfit.model.model import Model
from tightfit.model.spec import HubSpec
from tightfit.model.store import ModelFolder, ModelRecord, label_of, places_of, store_folder

TIGHTFIT = "tightfit"
_SIDE_FILES = ("mmproj", "mtp")
_DEPTH = 8


@dataclass(frozen=True, kw_only=True)
class OwnModel(LocalModel):
    tool: str = TIGHTFIT
    model_folder: ModelFolder
    entry: ModelRecord | None = None  # none for what the record does not list
    places: frozenset[str] = frozenset()  # its folders in the store, some perhaps shared
    is_unfinished: bool = False

    @property
    def spec(self) -> HubSpec | None:
        return HubSpec(self.repo, self.quant) if self.repo else None

    @property
    def is_record_damaged(self) -> bool:
        """Tell whether it stands for all the files in its folder, which nothing sorts out."""
        return not (self.entry or self.is_unfinished)

    def open(self, progress: Progress) -> Model:
        if self.problem or not self.entry:
            raise BadInput(self.problem)
        return self.model_folder.open(self.entry)

    def is_copy_of(self, other: LocalModel) -> bool:
        """The store holds nothing twice, though two converted folders may have one name."""
        return self == other if isinstance(other, OwnModel) else super().is_copy_of(other)

    def remove(self) -> int:
        """Delete the files that no other model needs, and return how many bytes that freed."""
        model_folder = self.model_folder
        with model_folder.writing(None):
            entries = {} if self.is_record_damaged else model_folder.entries()
            kept = {quant: each for quant, each in entries.items() if each != self.entry}
            names = self.places - places_of(kept.values())
            doomed = [
                place for place in sorted(model_folder.folder.glob("*@*")) if place.name in names
            ]
            before = _bytes_in(model_folder.folder)
            _refuse_if_in_use(self.name, doomed)
            _set_aside(self.name, doomed)
            model_folder.write(kept)
            for place in doomed:
                (file_ops.remove if place.is_symlink() else file_ops.discard_folder)(place)
            freed = before - _bytes_in(model_folder.folder)
        if left := [place for place in doomed if place.exists()]:
            raise TightfitError(f"Cannot remove all of {left[0]}. Check its permissions.")
        model_folder.discard_if_empty()
        return freed


def own_models(say: Say) -> Iterator[OwnModel]:
    for folder in entries_of(store_folder(), say):
        yield from _on_shelf(ModelFolder(folder.name), say)


def _on_shelf(model_folder: ModelFolder, say: Say) -> Iterator[OwnModel]:
    places = {path.name for path in entries_of(model_folder.folder, say) if "@" in path.name}
    repo = model_folder.repo
    title = repo or label_of(model_folder.folder.name) or model_folder.folder.name
    try:
        entries = dict.fromkeys(model_folder.entries().values())
    except TightfitError as error:
        yield replace(_loose(model_folder, title, places), repo=repo, problem=str(error))
        return
    for entry in entries:
        lacking = [file for file in entry.files if not model_folder.holds(file)]
        yield OwnModel(
            name=f"{title}:{entry.quant}",
            shards=tuple(map(model_folder.path, entry.shards)),
            projector=model_folder.path(entry.projector) if entry.projector else None,
            draft=model_folder.path(entry.draft) if entry.draft else None,
            repo=repo,
            quant=entry.quant,
            problem=f"{model_folder.path(lacking[0])} is missing or cut short. Pull it again."
            if lacking
            else None,
            model_folder=model_folder,
            entry=entry,
            places=frozenset(places_of([entry])),
        )
    unfinished: dict[str, set[str]] = defaultdict(set)
    for place in sorted(places - places_of(entries), key=lambda p: label_of(p) in _SIDE_FILES):
        quant = QUANT if label_of(place) == "sources" else label_of(place)
        unfinished[next(iter(unfinished), "") if quant in _SIDE_FILES else quant].add(place)
    for quant, its_places in unfinished.items():
        is_update = not quant or any(entry.quant == quant for entry in entries)
        name = (f"{title}:{quant}" if quant else title) + ".part" * is_update
        problem = "It is unfinished. The command that started it resumes it."
        model = _loose(model_folder, name, its_places)
        yield replace(model, repo=repo, quant=quant, problem=problem, is_unfinished=True)


def _loose(model_folder: ModelFolder, name: str, places: set[str]) -> OwnModel:
    files = [file for place in sorted(places) for file in _files_in(model_folder.folder / place)]
    return OwnModel(
        name=name, shards=tuple(files), model_folder=model_folder, places=frozenset(places)
    )


def _files_in(folder: Path) -> list[Path]:
    return list(files_below(folder, _DEPTH, lambda message: None).values())


def _files_within(places: Iterable[Path]) -> list[Path]:
    """List the files that go with these folders, which leaves out whatever a link leads to."""
    walks = (os.walk(place) for place in places if not place.is_symlink())
    return [Path(folder, name) for walk in walks for folder, _, names in walk for name in names]


def _bytes_in(model_folder: Path) -> int:
    statuses = [file.lstat() for file in _files_within(model_folder.glob("*@*"))]
    return sum(status.st_size for status in statuses if status.st_nlink == 1)


def _refuse_if_in_use(name: str, places: Sequence[Path]) -> None:
    """Look for a reader, which would keep the space and fail at its next load."""
    if sys.platform == "win32":  # where the rename fails, and listing handles can hang
        return
    import psutil

    files = {str(file.resolve()) for place in places for file in _files_in(place)}
    for process in psutil.process_iter() if files else ():
        with suppress(psutil.Error, OSError):
            held = {file.path for file in process.open_files()}
            if sys.platform == "linux":  # llama.cpp closes a file once it is mapped
                held |= {mapping.path for mapping in process.memory_maps()}
            if held & files:
                raise TightfitError(
                    f"{name} is in use by {process.name()} (process {process.pid}), and was not "
                    "removed. Stop that program first."
                )


def _set_aside(name: str, places: Sequence[Path]) -> None:
    """Rename all their files or none, so that one open shard does not leave half a model."""
    moved: dict[Path, Path] = {}
    try:
        for file in _files_within(places):
            file_ops.rename(file, aside := file.with_name(f"{file.name}.removed"))
            moved[file] = aside
    except OSError as error:
        for file, aside in moved.items():
            file_ops.rename(aside, file)
        raise TightfitError(
            f"{name} was not removed: {error.strerror} ({error.filename}). Stop any program "
            "that uses it, and check the permissions."
        ) from error

"""What `tightfit pull` does: bring a stored model up to date, and check it again on request."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightfit.errors import BadInput, TightfitError
from tightfit.files.disk import explain_failures, sha256_of, size_of
from tightfit.files.progress import Progress
from tightfit.model.choose import first_offer
from tightfit.model.locate import locate, resolve
from tightfit.model.model import Model
from tightfit.model.other_tools import OWN_MODELS_ONLY, copies_of
from tightfit.model.other_tools.foreign import ForeignModel, stated_checksum
from tightfit.model.own import OwnModel
from tightfit.model.spec import HubSpec
from tightfit.model.store import ModelFolder, ModelRecord, StoredFile

if TYPE_CHECKING:
    from tightfit.model.hub.repository import RemoteFile

_NO_PROJECTOR = (
    "That copy lacks the repository's projector, so it cannot read images. For a complete copy "
    f"in tightfit's store, set {OWN_MODELS_ONLY}=1 and pull it again."
)


@dataclass(frozen=True)
class Pulled:
    model: Model
    entry: ModelRecord | None  # none for GGUF files that were not compared with a hub's

    def to_json(self) -> dict[str, Any]:
        model, entry = self.model, self.entry
        known = [file.sha256 or None for file in entry.files] if entry else []
        return {
            "path": str(model.path),
            "projector": str(model.projector.path) if model.projector else None,
            "draft": str(model.draft.path) if model.draft else None,
            "quant": entry.quant if entry else None,
            "revision": entry.revision if entry else None,
            "files": [
                {"path": str(file.path), "size": size_of(file.path), "sha256": checksum}
                for file, checksum in zip_longest(model.files, known)
            ],
        }


def pull(spec: str, progress: Progress, *, verify: bool = False) -> Pulled:
    source = resolve(spec, progress.note)
    if isinstance(source, HubSpec):
        return _pull_from_hub(source, progress, verify)
    if isinstance(source, ForeignModel):
        return _in_place(source, progress, verify)
    model_folder = (
        source.model_folder if isinstance(source, OwnModel) else ModelFolder.of_folder(source)
    )
    if verify and (stored := model_folder.entries().get("")):
        _verify(model_folder, stored, spec, progress)
    model = source.open(progress) if isinstance(source, OwnModel) else locate(spec, progress)
    converted = model_folder.find("") if model.path.is_relative_to(model_folder.folder) else None
    if verify and not converted:
        raise _no_checksum(spec)
    return Pulled(model, converted)


def _pull_from_hub(source: HubSpec, progress: Progress, verify: bool) -> Pulled:
    from tightfit.files.web import Unreachable
    from tightfit.model.hub.fetch import fetch

    model_folder = ModelFolder.of_repo(source.repo)
    recorded = model_folder.entries().get(source.quant.lower())
    # Before the update, which would mend a short file without a word, and checks what it fetches.
    if verify and recorded:
        _verify(model_folder, recorded, str(source), progress)
    if not recorded and (pulled := _current_copy(source, progress, verify)):
        return pulled
    stored = model_folder.find(source.quant)
    try:
        entry = fetch(source, model_folder, progress)
    except Unreachable as error:
        if not stored:
            raise
        progress.note(f"{error.cause} Keeping the stored copy, which may not be the newest.")
        entry = stored
    return Pulled(model_folder.open(entry), entry)


def _current_copy(source: HubSpec, progress: Progress, verify: bool) -> Pulled | None:
    """Return another tool's copy, unless the hub says that its files are other ones."""
    from tightfit.model.hub.repository import open_repository

    if not (copies := copies_of(source, progress.note)):
        return None
    if not (copy := copies[0]).repo:
        return _in_place(copy, progress, verify)
    try:
        repository = open_repository(source)
        offer = first_offer(repository.files)
        chosen = offer.choose(source.quant or copy.quant, source.repo)
    except TightfitError as error:
        progress.note(f"The copy from {copy.tool} is not compared with the hub's. {error}")
        return _in_place(copy, progress, verify)

    published = [repository.files[name] for name in chosen.files]

    def is_same(path: Path, file: "RemoteFile") -> bool:
        if size_of(path) != file.size:
            return False
        stated = None if verify else stated_checksum(path)
        return file.is_git_blob or file.checksum == (stated or sha256_of(path, progress))

    for copy in copies:
        with suppress(OSError, BadInput):
            if len(copy.shards) == len(published) and all(map(is_same, copy.shards, published)):
                model = copy.use(progress)
                if not model.projector and offer.projector(chosen, related=True):
                    progress.note(_NO_PROJECTOR)
                if verify:
                    progress.note(f"SHA-256 verified: {len(published)} of {len(copy.files)} files.")
                shards = tuple(map(_described, copy.shards, published))
                return Pulled(
                    model, ModelRecord(offer.selector(chosen), repository.revision, shards)
                )
        progress.note(f"The copy from {copy.tool} is damaged or outdated, and is left as it is.")
    return None


def _described(path: Path, file: "RemoteFile") -> StoredFile:
    return StoredFile(str(path), file.size, "" if file.is_git_blob else file.checksum)


def _in_place(copy: ForeignModel, progress: Progress, verify: bool) -> Pulled:
    model = copy.use(progress)
    for path in copy.files if verify else ():
        if not (stated := stated_checksum(path)):
            raise _no_checksum(copy.name)
        if (found := sha256_of(path, progress)) != stated:
            raise TightfitError(
                f"{path} is damaged: its SHA-256 is {found}, and should be {stated}. "
                f"To repair it, {copy.removal}, and download it again."
            )
    if verify:
        progress.note(f"SHA-256 verified: {len(copy.files)} of {len(copy.files)} files.")
    return Pulled(model, None)


def _no_checksum(spec: str) -> BadInput:
    return BadInput(
        f"{spec} is a local GGUF model, so there is no checksum to verify it against. "
        "Give --verify the org/repo[:QUANT] that was pulled."
    )


def _verify(model_folder: ModelFolder, entry: ModelRecord, spec: str, progress: Progress) -> None:
    with explain_failures(model_folder.folder):
        present = [file for file in entry.files if model_folder.path(file).exists()]
        found = {file: sha256_of(model_folder.path(file), progress) for file in present}
    if damage := [
        f"{model_folder.path(file)} is damaged: its SHA-256 is {checksum}, "
        f"and should be {file.sha256}.\n"
        for file, checksum in found.items()
        if checksum != file.sha256
    ]:
        raise TightfitError(
            f"{''.join(damage)}Delete {'that file' if len(damage) == 1 else 'those files'} "
            f'and run `tightfit pull "{spec}"` to repair the model.'
        )
    progress.note(f"SHA-256 verified: {len(found)} of {len(entry.files)} stored files.")

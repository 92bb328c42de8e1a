"""What `tightfit pull` does: bring a stored model up to date, and check it again on request."""

from dataclasses import dataclass
from typing import Any

from tightfit.errors import BadInput, TightfitError
from tightfit.model.disk import explain_failures, sha256_of, size_of
from tightfit.model.locate import locate
from tightfit.model.model import Model
from tightfit.model.progress import Progress
from tightfit.model.spec import HubSpec, parse_spec
from tightfit.model.store import Entry, Shelf


@dataclass(frozen=True)
class Pulled:
    model: Model
    entry: Entry | None  # none for GGUF files that are used where they lie

    def to_json(self) -> dict[str, Any]:
        model, entry = self.model, self.entry
        files = model.files
        checksums = [file.sha256 for file in entry.files] if entry else [None] * len(files)
        return {
            "path": str(model.path),
            "projector": str(model.projector.path) if model.projector else None,
            "draft": str(model.draft.path) if model.draft else None,
            "quant": entry.quant if entry else None,
            "revision": entry.revision if entry else None,
            "files": [
                {"path": str(file.path), "size": size_of(file.path), "sha256": checksum}
                for file, checksum in zip(files, checksums, strict=False)
            ],
        }


def pull(spec: str, progress: Progress, *, verify: bool = False) -> Pulled:
    source = parse_spec(spec)
    if isinstance(source, HubSpec):
        shelf, quant = Shelf.of_repo(source.repo), source.quant
    else:
        shelf, quant = Shelf.of_folder(source), ""
    # Before the update, which would mend a short file without a word, and checks what it fetches.
    if verify and (stored := shelf.entries().get(quant.lower())):
        _verify(shelf, stored, spec, progress)
    if isinstance(source, HubSpec):
        entry = _update(source, shelf, progress)
        return Pulled(shelf.open(entry), entry)
    model = locate(spec, progress)
    converted = shelf.find(quant) if model.path.is_relative_to(shelf.folder) else None
    if verify and not converted:
        raise BadInput(
            f"{spec} is a local GGUF model, so there is no checksum to verify it against. "
            "Give --verify the org/repo[:QUANT] that was pulled."
        )
    return Pulled(model, converted)


def _update(source: HubSpec, shelf: Shelf, progress: Progress) -> Entry:
    from tightfit.model.hub.fetch import fetch
    from tightfit.model.web import Unreachable

    stored = shelf.find(source.quant)
    try:
        return fetch(source, shelf, progress)
    except Unreachable as error:
        if not stored:
            raise
        progress.note(f"{error.cause} Keeping the stored copy, which may not be the newest.")
        return stored


def _verify(shelf: Shelf, entry: Entry, spec: str, progress: Progress) -> None:
    with explain_failures(shelf.folder):
        present = [file for file in entry.files if shelf.path(file).exists()]
        found = {file: sha256_of(shelf.path(file), progress) for file in present}
    if damage := [
        f"{shelf.path(file)} is damaged: its SHA-256 is {checksum}, and should be {file.sha256}.\n"
        for file, checksum in found.items()
        if checksum != file.sha256
    ]:
        raise TightfitError(
            f"{''.join(damage)}Delete {'that file' if len(damage) == 1 else 'those files'} "
            f'and run `tightfit pull "{spec}"` to repair the model.'
        )
    progress.note(f"SHA-256 verified: {len(found)} of {len(entry.files)} stored files.")

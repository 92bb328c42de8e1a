"""Find the MTP file that goes with a model, among the files that lie or were published with it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.files.progress import Progress
from tightfit.model.choose import FileSet
from tightfit.model.drafts import drafts_for, wants_draft_file
from tightfit.model.header import read_header
from tightfit.model.model import File, Model


def pick_draft(
    model: Model, names: list[str], read: Callable[[str], File], progress: Progress
) -> tuple[str, File] | None:
    """Return the first of `names` whose header fits. Drafts are optional, so faults are notes."""
    for name in names if names and wants_draft_file(model) else ():
        try:
            file = read(name)
        except BadInput as error:
            progress.note(f"An MTP file is passed over. {error}")
            continue
        if drafts_for(file, model):
            return name, file
        if file.is_draft:  # else it is a whole model, with MTP in its name
            progress.note(f"{name} is passed over: its MTP block was made for another model.")
    return None


def with_local_draft(model: Model, progress: Progress, folder: Path | None = None) -> Model:
    """Look in the model's folder, or in `folder`, and in a sub-folder named MTP."""
    folder, names = folder or model.path.parent, []
    with suppress(OSError):  # a folder may allow a file to be read, and not be listed
        paths = (*folder.glob("*"), *folder.glob("[Mm][Tt][Pp]/*"))
        names = [path.relative_to(folder).as_posix() for path in paths]

    def read(name: str) -> File:
        return File((folder / name).absolute(), read_header(folder / name))

    found = pick_draft(model, FileSet(names).drafts(model.name, related=False), read, progress)
    return replace(model, draft=found[1]) if found else model

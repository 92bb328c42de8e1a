"""Find the model in a folder on disk."""

from pathlib import Path

from tightfit.errors import BadInput
from tightfit.families import open_file
from tightfit.files.disk import require_space
from tightfit.files.progress import Progress
from tightfit.model import conversion
from tightfit.model.beside import with_local_draft
from tightfit.model.choose import NAMED_AS_DRAFT, FileSet, first_offer
from tightfit.model.model import Model
from tightfit.model.store import ModelFolder


def open_folder(folder: Path, progress: Progress, *, convert: bool) -> Model:
    try:
        names = [path.name for path in folder.iterdir() if not path.is_dir()]
        offer = FileSet(names)
        if not offer.models and any(map(conversion.is_weights, names)):
            return _open_converted(folder, names + _below(folder, "jinja"), progress, convert)
        # As in a copy of a repository, with a folder for each quant.
        if all(each.draft_likeness == NAMED_AS_DRAFT for each in offer.models):
            offer = FileSet(names + _below(folder, "gguf"))
        if not offer.models:
            offer = first_offer(names)
    except OSError as error:
        raise BadInput(
            f"Cannot read {error.filename or folder}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error
    if not offer.models:
        raise BadInput(
            f"{folder} holds no model. Name a .gguf file, or a folder with one or with "
            f"safetensors weights and their {conversion.CONFIG}."
        )
    model, *others = offer.models
    if others:
        choices = "".join(f"\n  {folder / each.files[0]}" for each in offer.models)
        raise BadInput(f"{folder} holds {len(offer.models)} models. Name one of them:{choices}")
    projector = offer.projector(model, related=False)
    opened = open_file(folder / model.files[0], folder / projector.files[0] if projector else None)
    return with_local_draft(opened, progress, folder)


def _below(folder: Path, ending: str) -> list[str]:
    return [f"{path.parent.name}/{path.name}" for path in folder.glob(f"*/*.{ending}")]


def _open_converted(folder: Path, names: list[str], progress: Progress, convert: bool) -> Model:
    from tightfit.model.convert import source_files

    stats = {name: (folder / name).stat() for name in source_files(names)}
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    model_folder = ModelFolder.of_folder(folder)
    job = conversion.Conversion(model_folder, folder.resolve().name, stamps)
    if entry := job.done():
        return model_folder.open(entry)
    conversion.check_config((folder / conversion.CONFIG).read_bytes(), str(folder))
    if not convert:
        raise conversion.not_converted(str(folder))
    with model_folder.writing(progress):
        if not (entry := job.done()):  # another process may have done it meanwhile
            needed = conversion.output_size({name: size for name, size, _ in stamps})
            require_space(model_folder.folder, needed, f"Converting {folder}")
            entry = job.run(folder, None, progress)
        return model_folder.open(entry)

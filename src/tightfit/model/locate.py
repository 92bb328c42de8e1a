"""Turn the MODEL argument into a model whose files are on this machine."""

from pathlib import Path

from tightfit.errors import BadInput
from tightfit.families import open_file
from tightfit.files.progress import SILENT, Progress
from tightfit.model.beside import with_local_draft
from tightfit.model.folder import open_folder
from tightfit.model.local import LocalModel, Say, named, only_one
from tightfit.model.model import Model
from tightfit.model.other_tools import copies_of, foreign_models
from tightfit.model.other_tools.foreign import ForeignModel
from tightfit.model.own import OwnModel, own_models
from tightfit.model.spec import HubSpec, missing, parse_spec
from tightfit.model.store import ModelFolder


def locate(spec: str, progress: Progress = SILENT, *, download: bool = True) -> Model:
    """Open a file, a folder, `org/repo[:QUANT]` or a name, fetching and converting if need be.

    With `download=False` nothing is written: a hub model that is not stored is described from
    its headers, under the paths that its files would have.
    """
    source = resolve(spec, progress.note)
    if isinstance(source, LocalModel):
        return source.use(progress) if isinstance(source, ForeignModel) else source.open(progress)
    if isinstance(source, Path):
        if source.is_dir():
            return open_folder(source, progress, convert=download)
        return with_local_draft(open_file(source), progress)
    if model := open_if_here(source, progress):
        return model

    from tightfit.model.hub.fetch import fetch, preview

    model_folder = ModelFolder.of_repo(source.repo)
    if download:
        return model_folder.open(fetch(source, model_folder, progress))
    return preview(source, model_folder, progress)


def resolve(spec: str, say: Say) -> Path | HubSpec | OwnModel | ForeignModel:
    """Look a name up. For a model that tightfit fetched, return its address, which can mend it."""
    if not isinstance(source := parse_spec(spec), str):
        return source
    if not (matches := named(source, local_models(say))):
        raise missing(spec)
    model = only_one(spec, [each for each in matches if not each.problem] or matches)
    if not isinstance(model, OwnModel):
        return model
    if spec.lower() != model.name.lower():
        say(f"Using {model.name}.")
    return model.spec or model


def open_if_here(spec: HubSpec, progress: Progress) -> Model | None:
    """Open the stored model, or else another tool's copy."""
    model_folder = ModelFolder.of_repo(spec.repo)
    if entry := model_folder.find(spec.quant):
        return model_folder.open(entry)
    for copy in copies_of(spec, progress.note):
        try:
            return copy.use(progress)
        except BadInput as error:
            if not copy.repo:  # no hub has it
                raise
            progress.note(f"The copy of {copy.name} from {copy.tool} is passed over. {error}")
    return None


def local_models(say: Say) -> list[OwnModel | ForeignModel]:
    """Return every model on this machine that has a name, with tightfit's own first."""
    return [*own_models(say), *foreign_models(say)]

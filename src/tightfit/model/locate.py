"""Turn the MODEL argument into a model whose files are on this machine."""

from tightfit.families import open_file
from tightfit.model.beside import with_local_draft
from tightfit.model.folder import open_folder
from tightfit.model.model import Model
from tightfit.model.progress import SILENT, Progress
from tightfit.model.spec import HubSpec, parse_spec
from tightfit.model.store import Shelf


def locate(spec: str, progress: Progress = SILENT, *, download: bool = True) -> Model:
    """Open a file, a folder or `org/repo[:QUANT]`, fetching and converting it if need be.

    With `download=False` nothing is written: a hub model that is not stored is described from
    its headers, under the paths that its files would have.
    """
    source = parse_spec(spec)
    if not isinstance(source, HubSpec):
        if source.is_dir():
            return open_folder(source, progress, convert=download)
        return with_local_draft(open_file(source), progress)
    shelf = Shelf.of_repo(source.repo)
    if entry := shelf.find(source.quant):
        return shelf.open(entry)

    from tightfit.model.hub.fetch import fetch, preview

    if download:
        return shelf.open(fetch(source, shelf, progress))
    return preview(source, shelf, progress)

"""Bring `org/repo[:QUANT]` into the store, or describe it as if it were there."""

from dataclasses import replace
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.files.disk import require_space, sha256_of
from tightfit.files.download import bytes_to_fetch
from tightfit.files.progress import Progress
from tightfit.model.beside import pick_draft
from tightfit.model.choose import Candidate, FileSet, first_offer
from tightfit.model.conversion import is_weights, not_converted
from tightfit.model.hub.holdings import Holdings
from tightfit.model.hub.peek import peek_header, peek_whole
from tightfit.model.hub.repository import RemoteFile, Repository, open_repository
from tightfit.model.hub.safetensors import check_repository, fetch_and_convert
from tightfit.model.model import File, Model, load_model
from tightfit.model.spec import HubSpec
from tightfit.model.store import ModelFolder, ModelRecord, safe_name
from tightfit.units import GiB, format_size

Targets = dict[Path, RemoteFile]
LONG_DOWNLOAD = 2 * GiB


def fetch(spec: HubSpec, model_folder: ModelFolder, progress: Progress) -> ModelRecord:
    """Download whatever the store lacks of the newest revision."""
    repository = open_repository(spec)
    offer = _offer(repository)
    if not offer.models:
        check_repository(repository, spec.quant)
        return fetch_and_convert(repository, model_folder, progress)
    model = offer.choose(spec.quant, spec.repo)
    shards, projector = _targets(repository, model_folder, offer, model)
    whole = _peek_whole(repository, shards)  # several forks publish files that look alike
    draft: Targets = {}
    may_have_drafts = model.draft_likeness or offer.drafts(model.name, related=True)
    if may_have_drafts and not whole:  # only the headers can settle it
        draft, _ = _draft(
            repository, model_folder, offer, model, _peek(repository, shards), progress
        )
    quant, targets = offer.selector(model), shards | projector | draft
    with model_folder.writing(progress):
        needed = sum(bytes_to_fetch(file.size, path) for path, file in targets.items())
        if needed >= LONG_DOWNLOAD and len(offer.models) > 1:
            progress.note(_other_files(spec, offer, model, needed))
        require_space(model_folder.folder, needed, f"Downloading {spec.repo}:{quant}")
        stored = []
        for path, file in targets.items():
            repository.download(file).save(path, progress)
            sha256 = sha256_of(path, progress) if file.is_git_blob else file.checksum
            stored.append(model_folder.describe(path, sha256))
        drafts = stored.pop() if draft else None
        vision = stored.pop() if projector else None
        entry = ModelRecord(quant, repository.revision, tuple(stored), vision, drafts)
        spellings = (spec.quant, quant, quant.removeprefix("UD-"), "")
        model_folder.put(entry, [each for each in spellings if offer.matching(each) == [model]])
    return entry


def _other_files(spec: HubSpec, offer: FileSet, chosen: Candidate, size: int) -> str:
    default = "" if spec.quant else ", which is the default on every machine"
    holdings = Holdings(spec.repo, offer)
    held = ", ".join(
        f"{spec.repo}:{offer.selector(each)} (from {tool})"
        for each in offer.models
        if each != chosen and (tool := holdings.tool_with(each))
    )
    return (
        f"Fetching {format_size(size)} for {offer.selector(chosen)}{default}. "
        f"{held and f'You already have {held}. '}`tightfit plan {spec.repo}` compares the "
        f"{len(offer.models)} files on offer for this machine. "
        "If you stop now, the download resumes later."
    )


def preview(spec: HubSpec, model_folder: ModelFolder, progress: Progress) -> Model:
    repository = open_repository(spec)
    offer = _offer(repository)
    if not offer.models:
        check_repository(repository, spec.quant)
        raise not_converted(spec.repo)
    chosen = offer.choose(spec.quant, spec.repo)
    shards, projector = _targets(repository, model_folder, offer, chosen)
    if whole := _peek_whole(repository, shards):
        return whole
    model = _peek(repository, shards, next(iter(projector.items()), None))
    return replace(model, draft=_draft(repository, model_folder, offer, chosen, model, progress)[1])


def _peek(
    repository: Repository, shards: Targets, projector: tuple[Path, RemoteFile] | None = None
) -> Model:
    files = [*shards.items(), *filter(None, [projector])]
    headers = {path: peek_header(repository, file) for path, file in files}
    return load_model(next(iter(shards)), projector and projector[0], headers)


def _draft(
    repository: Repository,
    model_folder: ModelFolder,
    offer: FileSet,
    chosen: Candidate,
    model: Model,
    progress: Progress,
) -> tuple[Targets, File | None]:
    """Return where the model's MTP file goes, and that file as if it were there."""

    def target(name: str) -> Targets:
        return _lay_out(repository, model_folder, "mtp", (name,))

    def read(name: str) -> File:
        return File(next(iter(target(name))), peek_header(repository, repository.files[name]))

    found = pick_draft(model, offer.drafts(chosen.name, related=True), read, progress)
    return (target(found[0]), found[1]) if found else ({}, None)


def _offer(repository: Repository) -> FileSet:
    """GGUF files come first, then safetensors weights, for which it is empty, then other kinds."""
    offer = FileSet(repository.files)
    is_settled = offer.models or any(map(is_weights, repository.files))
    return offer if is_settled else first_offer(repository.files)


def _peek_whole(repository: Repository, shards: Targets) -> Model | None:
    target, file = next(iter(shards.items()))
    return peek_whole(repository, file, target)


def _targets(
    repository: Repository, model_folder: ModelFolder, offer: FileSet, model: Candidate
) -> tuple[Targets, Targets]:
    """Where the model's shards go, and where its projector goes, which all quants share."""
    if missing := model.missing:
        raise BadInput(
            f"{repository.name} lacks the shard {missing[0]}, perhaps because its upload is "
            "unfinished. Try again later, or choose another QUANT."
        )
    projector = offer.projector(model, related=True)
    shards = _lay_out(repository, model_folder, offer.selector(model), model.files)
    return shards, _lay_out(
        repository, model_folder, "mmproj", projector.files[:1]
    ) if projector else {}


def _lay_out(
    repository: Repository, model_folder: ModelFolder, label: str, names: tuple[str, ...]
) -> Targets:
    files = {safe_name(name.rpartition("/")[2]): repository.files[name] for name in names}
    place = model_folder.place(label, [(name, file.checksum) for name, file in files.items()])
    return {place / name: file for name, file in files.items()}

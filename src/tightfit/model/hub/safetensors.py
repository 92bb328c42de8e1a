"""A repository without GGUF files: download its weights, convert them, and delete them again."""

from tightfit import file_ops
from tightfit.errors import BadInput
from tightfit.files.disk import require_space
from tightfit.files.download import bytes_to_fetch
from tightfit.files.progress import Progress
from tightfit.model import conversion
from tightfit.model.hub.repository import Repository
from tightfit.model.store import ModelFolder, ModelRecord, safe_name


def check_repository(repository: Repository, quant: str) -> None:
    """Refuse what cannot be converted, before any weights are fetched."""
    config = repository.files.get(conversion.CONFIG)
    if not config or not any(map(conversion.is_weights, repository.files)):
        raise BadInput(
            f"{repository.name} holds no GGUF model, and no safetensors weights with a "
            f"{conversion.CONFIG}. Name a GGUF repository of this model; most end in -GGUF."
        )
    conversion.check_config(b"".join(repository.read(config)), repository.name)
    if quant.upper() not in ("", conversion.QUANT):
        raise BadInput(
            f"{repository.name} has no {quant}: it holds safetensors weights, which are converted "
            f"to {conversion.QUANT} only. Leave out :{quant}, or name a GGUF repository."
        )


def fetch_and_convert(
    repository: Repository, model_folder: ModelFolder, progress: Progress
) -> ModelRecord:
    from tightfit.model.convert import source_files

    files = [repository.files[name] for name in sorted(source_files(repository.files))]
    content = [(file.name, file.checksum) for file in files]
    job = conversion.Conversion(model_folder, repository.name.rpartition("/")[2], content)
    sources = model_folder.place("sources", content)
    targets = {file: sources.joinpath(*map(safe_name, file.name.split("/"))) for file in files}
    with model_folder.writing(progress):
        for outdated in set(model_folder.folder.glob("sources@*")) - {sources}:
            file_ops.discard_folder(outdated)
        if not (entry := job.done()):
            needed = sum(bytes_to_fetch(file.size, target) for file, target in targets.items())
            needed += conversion.output_size({file.name: file.size for file in files})
            require_space(
                model_folder.folder, needed, f"Downloading and converting {repository.name}"
            )
            for file, target in targets.items():
                repository.download(file).save(target, progress)
            try:
                entry = job.run(sources, repository.revision, progress)
            except BadInput:  # unlike a full disk, this would fail again on the same sources
                file_ops.discard_folder(sources)
                raise
        file_ops.discard_folder(sources)
    return entry

"""Join a model to the draft and the LoRAs that the user named, once they are known to suit it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightfit.errors import BadInput
from tightfit.files.progress import SILENT, Progress
from tightfit.model import drafts
from tightfit.model.adapters import open_adapter
from tightfit.model.header import LongArray, read_header, read_strings
from tightfit.model.locate import locate
from tightfit.model.model import File, Model
from tightfit.model.shape import shape_of
from tightfit.parsers import existing

_TOKENS = "tokenizer.ggml.tokens"
# The engine's own rules: the sizes may differ by padding, and the first tokens by their names.
_MOST_EXTRA_TOKENS, _FIRST_COMPARED = 128, 5


def with_companions(
    model: Model, pinned: Mapping[str, Any], progress: Progress = SILENT, *, download: bool = True
) -> Model:
    """Open what `pinned` names. Another engine's file is left to its planner, which refuses."""
    if type(model) is not Model:
        return model
    if spec := pinned.get("draft_model"):
        if pinned.get("pooling", model.pooling):
            raise BadInput(f"{model.name} writes no text, so it has no use for -md. Leave it out.")
        path = existing(spec)
        file = File(path, read_header(path)) if path and _is_gguf(path) else None
        if file and file.is_draft:
            model = _with_mtp_file(model, file)
        else:
            draft = _checked(locate(spec, progress, download=download), model)
            model = replace(model, draft=None, draft_model=draft)
    adapters = (open_adapter(Path(path), model) for path, _ in pinned.get("adapters", ()))
    return replace(model, adapters=(*adapters,)) if pinned.get("adapters") else model


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def _with_mtp_file(model: Model, file: File) -> Model:
    if drafts.has_own_blocks(model) and drafts.draft_blocks(file):
        raise BadInput(f"{model.name} has an MTP block of its own. Leave out -md.")
    if not drafts.draft_blocks(file):
        raise BadInput(
            f"{file.path} is a draft of the kind {file.header.metadata['general.architecture']}, "
            "which tightfit cannot plan for. Give -md a small model or an MTP file, or give this "
            "file's flags to a llama-server after `--`."
        )
    if not drafts.drafts_for(file, model):
        raise BadInput(
            f"The MTP block in {file.path} was made for another model than {model.name}. "
            "Give -md the file that was published with this one."
        )
    return replace(model, draft=file)


def _checked(draft: Model, model: Model) -> Model:
    if type(draft) is not Model or draft.pooling:
        raise BadInput(f"{draft.path} cannot draft. Give -md a GGUF model that writes text.")
    if mismatch := _vocabulary_mismatch(draft, model):
        raise BadInput(
            f"{draft.name} cannot draft for {model.name}, because their vocabularies differ: "
            f"{mismatch}. Give -md a small model of the same family."
        )
    if _is_recurrent(draft) and not _is_recurrent(model):
        raise BadInput(
            f"{draft.name} has a recurrent state and {model.name} has none, and llama.cpp crashes "
            "on such a pair at the first rejected draft. Give -md a model without that state."
        )
    return Model(draft.name, draft.shards)


def _is_recurrent(model: Model) -> bool:
    return any(layer.state_bytes for layer in shape_of(model).layers)


def _vocabulary_mismatch(draft: Model, model: Model) -> str | None:
    """Say how they differ, the draft first. The engine would start, and never draft."""

    def both(key: str) -> tuple[Any, Any]:
        theirs, ours = (each.metadata.get(f"tokenizer.ggml.{key}") for each in (draft, model))
        return theirs, ours

    theirs, ours = both("model")
    if theirs != ours:
        return f"the draft's tokenizer is of the kind {theirs}, and the model's of the kind {ours}"
    theirs, ours = (len(x) if isinstance(x, tuple | LongArray) else 0 for x in both("tokens"))
    if abs(theirs - ours) > _MOST_EXTRA_TOKENS:
        return f"the draft has {theirs:,} tokens, and the model {ours:,}"
    for mark, place in (("bos", "before"), ("eos", "after")):
        added, numbers = both(f"add_{mark}_token"), both(f"{mark}_token_id")
        if set(added) == {True, False}:
            return f"only one of them adds a token {place} each text"
        if all(added) and numbers[0] != numbers[1]:
            return f"the draft adds token {numbers[0]} {place} each text, the model {numbers[1]}"
    if not (draft.path.exists() and model.path.exists()):  # a plan from a hub's headers
        return None
    pairs = zip(*(read_strings(each.path, _TOKENS) for each in (draft, model)), strict=False)
    for number, (theirs, ours) in enumerate(pairs):
        if theirs != ours and number >= _FIRST_COMPARED:
            return (
                f"token {number:,} is {theirs[:40]!r} in the draft, and {ours[:40]!r} in the model"
            )
    return None

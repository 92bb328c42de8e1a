"""Decide which models `tightfit models remove` means. Only tightfit's own can be among them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from tightfit.errors import BadInput, TightfitError
from tightfit.model.local import LocalModel, Say, named, only_one
from tightfit.model.locate import local_models
from tightfit.model.other_tools.foreign import ForeignModel
from tightfit.model.own import OwnModel
from tightfit.model.spec import existing_path, hub_spec
from tightfit.model.store import ModelFolder


def to_remove(names: Sequence[str], served: Mapping[str, str], say: Say) -> list[OwnModel]:
    """Return the models, or refuse all if one name is unknown, ambiguous or another tool's.

    `served` has a server's address for each file that it loads. It may hold none of them open.
    """
    models = local_models(say)
    chosen: list[OwnModel] = []
    for name in names:
        if not (matches := _matches(name, models)):
            raise BadInput(
                f"{name!r} is no model that tightfit stores. `tightfit models` lists them."
            )
        model = only_one(name, matches)
        if isinstance(model, ForeignModel):
            raise BadInput(
                f"{model.name} belongs to {model.tool}, whose files tightfit never changes. "
                f"To remove it, {model.removal}."
            )
        assert isinstance(model, OwnModel)
        if model.is_record_damaged and name.lower() != model.name.lower():
            raise BadInput(
                f"Nothing was removed. {model.problem} To remove all of its files, give the name "
                f"{model.name}."
            )
        if model.shards and (server := served.get(os.path.realpath(model.shards[0]))):
            raise TightfitError(
                f"{model.name} is in use by the server at {server}, so nothing was removed. "
                "Stop that server first."
            )
        if all(model.files != each.files for each in chosen):
            chosen.append(model)
    return chosen


def _matches(name: str, models: Sequence[LocalModel]) -> list[LocalModel]:
    if (path := existing_path(name)) and (found := _at(path, models)):
        return found
    if not (spec := hub_spec(name)):
        found = named(name, models)
        if path and found and name.lower() not in found[0].spellings:  # as after a shell's `*`
            raise BadInput(
                f"{name} is a file or folder here that tightfit did not store, so nothing was "
                f"removed. If you mean {found[0].name}, give that whole name."
            )
        return found

    def is_meant(model: LocalModel) -> bool:
        if not isinstance(model, OwnModel):  # LM Studio names a model after its repository
            return not spec.quant and model.name.lower() == spec.repo.lower()
        if model.repo.lower() != spec.repo.lower():
            return False
        return not spec.quant or bool(
            model.entry and model.model_folder.entries().get(spec.quant.lower()) == model.entry
        )

    return list(filter(is_meant, models)) or named(str(spec), models) or named(name, models)


def _at(path: Path, models: Sequence[LocalModel]) -> list[LocalModel]:
    """Find a model by one of its shards, by its folder, or by the folder it was converted from."""
    real = os.path.realpath(path)
    model_folders = (real, os.path.realpath(ModelFolder.of_folder(path).folder))
    return [
        each
        for each in models
        if path.absolute() in each.shards
        or (
            isinstance(each, OwnModel)
            and os.path.realpath(each.model_folder.folder) in model_folders
        )
    ]

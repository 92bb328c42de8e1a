"""Describe every quantisation in a repository from its headers, and download no weights."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightfit.errors import BadInput, TightfitError
from tightfit.files.progress import SILENT
from tightfit.files.web import Unreachable
from tightfit.model.beside import pick_draft
from tightfit.model.choose import Candidate, FileSet
from tightfit.model.header import Header
from tightfit.model.hub.holdings import Holdings
from tightfit.model.hub.peek import peek_header
from tightfit.model.hub.repository import Repository, open_repository
from tightfit.model.model import File, Model, load_model
from tightfit.model.precision import Quantisation
from tightfit.model.spec import HubSpec
from tightfit.model.store import ModelFolder

_CONNECTIONS = 8
_MOST_OUTAGES = 3  # files that get no answer, before the hub itself is taken to be down


def quantisations(spec: HubSpec) -> list[Quantisation]:
    """Return them from the smallest up, or none if the repository offers no choice."""
    repository, model_folder = open_repository(spec), ModelFolder.of_repo(spec.repo)
    offer = FileSet(repository.files)
    if len(offer.models) < 2:
        return []
    headers = _Headers(repository, model_folder.folder)
    headers.fetch([name for each in offer.models if not each.missing for name in each.files])

    holdings = Holdings(spec.repo, offer)
    default = holdings.default()

    def described(candidate: Candidate) -> Quantisation:
        quant = offer.selector(candidate)
        listed = Quantisation(
            replace(spec, quant=quant),
            candidate.quant,
            sum(repository.files[name].size for name in candidate.files),
            is_default=default == [candidate],
            stored_by=holdings.tool_with(candidate),
        )
        try:
            return replace(listed, model=headers.model(offer, candidate))
        except TightfitError as error:  # which may name a file that is not here yet
            return replace(listed, error=str(error).replace(f"{model_folder.folder}{os.sep}", ""))

    return sorted(map(described, offer.models), key=lambda each: each.size)


class _Headers:
    """Reads each file's header once, and places the file in `folder`."""

    def __init__(self, repository: Repository, folder: Path) -> None:
        self._repository, self._folder = repository, folder.absolute()
        self._read: dict[str, Header | TightfitError] = {}
        self._outages: list[Unreachable] = []

    def fetch(self, names: list[str]) -> None:
        """Read one at a time until one succeeds, so that the rest can skip its vocabulary."""
        left = iter(names)
        any(map(self._is_readable, left))
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(self._is_readable, left))

    def model(self, offer: FileSet, candidate: Candidate) -> Model:
        """Return it with the projector and the MTP file that a download would bring."""
        if missing := candidate.missing:
            raise BadInput(f"The repository lacks its shard {missing[0]}.")
        projector = offer.projector(candidate, related=True)
        shards = [self._file(name) for name in candidate.files]
        vision = [self._file(projector.files[0])] if projector else []
        known = {file.path: file.header for file in (*shards, *vision)}
        model = load_model(shards[0].path, vision[0].path if vision else None, known)
        draft = pick_draft(model, offer.drafts(candidate.name, related=True), self._file, SILENT)
        return replace(model, draft=draft[1]) if draft else model

    def _is_readable(self, name: str) -> bool:
        with suppress(TightfitError):
            return bool(self._file(name))
        return False

    def _file(self, name: str) -> File:
        if name not in self._read:
            self._read[name] = self._peek(name)
        if isinstance(header := self._read[name], TightfitError):
            raise header
        return File(self._folder / name, header)

    def _peek(self, name: str) -> Header | TightfitError:
        if len(self._outages) >= _MOST_OUTAGES:
            return self._outages[-1]
        try:
            return peek_header(self._repository, self._repository.files[name])
        except TightfitError as error:
            if isinstance(error, Unreachable):
                self._outages.append(error)
            return error

"""Which of a repository's models are on this machine already, whoever downloaded them."""

from contextlib import suppress

from tightfit.errors import BadInput
from tightfit.files.progress import SILENT
from tightfit.model.choose import Candidate, FileSet
from tightfit.model.other_tools import copies_among, foreign_models
from tightfit.model.own import TIGHTFIT
from tightfit.model.spec import HubSpec
from tightfit.model.store import ModelFolder


class Holdings:
    """It prefers one copy to another as `locate` does."""

    def __init__(self, repo: str, offer: FileSet) -> None:
        self._repo, self._offer = repo, offer
        self._foreign = list(foreign_models(SILENT.note))  # locating the model has named the faults

    def tool_with(self, model: Candidate) -> str | None:
        """Return the tool whose copy would be used in place of a download."""
        held = self._held(self._offer.selector(model))
        return held[0] if held else None

    def default(self) -> list[Candidate]:
        """Return what the repository's name alone means on this machine."""
        held = self._held("")
        return self._offer.matching(held[1] if held else "")

    def _held(self, quant: str) -> tuple[str, str] | None:
        """Return the tool, and the QUANT of its copy."""
        if entry := ModelFolder.of_repo(self._repo).find(quant):
            return TIGHTFIT, entry.quant
        with suppress(BadInput):  # several match
            for copy in copies_among(self._foreign, HubSpec(self._repo, quant)):
                with suppress(BadInput):
                    copy.open(SILENT)
                    return copy.tool, copy.quant
        return None

"""A model that belongs to another tool."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.families import open_file
from tightfit.files.progress import Progress
from tightfit.model.beside import pick_draft
from tightfit.model.header import read_header
from tightfit.model.local import LocalModel
from tightfit.model.model import File, Model


@dataclass(frozen=True, kw_only=True)
class ForeignModel(LocalModel):
    removal: str  # how its own tool removes it
    hub_name: str = ""  # of its first file, within its repository
    remark: str = ""  # what its own tool would do differently

    def open(self, progress: Progress) -> Model:
        if self.problem:
            raise BadInput(self.problem)
        model = replace(open_file(self.shards[0], self.projector), name=self.name)

        def read(path: str) -> File:
            return File(Path(path), read_header(Path(path)))

        found = pick_draft(model, [str(self.draft)] if self.draft else [], read, progress)
        return replace(model, draft=found[1]) if found else model

    def use(self, progress: Progress) -> Model:
        """Open it, and say whose it is."""
        model = self.open(progress)
        progress.note(f"Using {self.name} in place, from {self.tool}. {self.remark}".strip())
        return model


def stated_checksum(path: Path) -> str | None:
    """Return the SHA-256 after which Hugging Face and Ollama name a file."""
    match = re.fullmatch(r"(?:sha256-)?([0-9a-f]{64})", path.resolve().name)
    return match[1] if match else None

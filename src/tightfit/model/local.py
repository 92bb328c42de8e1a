"""A model on this machine that has a name, whoever downloaded it, and how a name finds one."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tightfit.errors import BadInput
from tightfit.files.progress import Progress
from tightfit.model.model import SHARD_NAME, Model
from tightfit.model.spec import HubSpec

Say = Callable[[str], None]
_MOST_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class LocalModel(ABC):
    name: str
    tool: str  # that downloaded it
    shards: tuple[Path, ...] = ()
    projector: Path | None = None
    draft: Path | None = None
    repo: str = ""  # on a hub, if it came from one
    quant: str = ""  # which picks it out of that repository
    problem: str | None = None  # why it cannot run, if that shows before its header is read

    @abstractmethod
    def open(self, progress: Progress) -> Model:
        """Read its headers. Nothing is written."""

    @property
    def address(self) -> str:
        return str(HubSpec(self.repo, self.quant)) if self.repo else ""

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.shards, *filter(None, (self.projector, self.draft)))

    @property
    def size(self) -> int:
        return total_size(self.files)

    @property
    def spellings(self) -> set[str]:
        """Return its whole names in lower case. Its file's name is one, but a checksum is not."""
        names = {self.name, self.name.removesuffix(":latest"), self.address}
        if self.shards and (first := self.shards[0]).suffix:
            split = SHARD_NAME.fullmatch(first.name)
            names.add(split["stem"] if split else first.stem)
        return {name.lower() for name in names if name}

    def is_copy_of(self, other: "LocalModel") -> bool:
        ours, theirs = ((each.address or each.name).lower() for each in (self, other))
        return ours == theirs or bool(self.files and self.files == other.files)


Local = TypeVar("Local", bound=LocalModel)


def named(text: str, models: Sequence[Local]) -> list[Local]:
    """Return the models that have this name or, failing that, have it as a part of theirs.

    A text with a slash is a whole name, so that org/repo never finds org/repo-2.
    """
    wanted = text.strip().lower()
    if not any(map(str.isalnum, wanted)):  # "." is a folder, and a part of many names
        return []
    head, _, tag = wanted.rpartition(":")

    def has_part(name: str) -> bool:
        start, _, end = name.rpartition(":")
        return wanted in name or bool(head and head in start and end in (tag, f"ud-{tag}"))

    return (
        [each for each in models if wanted == each.name.lower()]
        or [each for each in models if wanted in each.spellings]
        or [each for each in models if wanted == each.repo.lower()]
        or [each for each in models if "/" not in wanted and any(map(has_part, each.spellings))]
    )


def only_one(text: str, matches: Sequence[Local]) -> Local:
    """Return the first match, if the others are copies of it."""
    if all(each.is_copy_of(matches[0]) for each in matches):
        return matches[0]
    names = Counter((each.name, each.tool) for each in matches)
    lines = [
        f"\n  {each.shards[0] if names[each.name, each.tool] > 1 and each.shards else each.name}"
        f"  ({each.tool})"
        for each in matches[:_MOST_SHOWN]
    ]
    more = "\n`tightfit models` lists the rest." * (len(matches) > _MOST_SHOWN)
    raise BadInput(f"{text} matches {len(matches)} models. Name one of them:{''.join(lines)}{more}")


def total_size(files: Iterable[Path]) -> int:
    """Add up the files that are there, each one once."""
    total = 0
    for path in set(files):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def files_below(folder: Path, depth: int, say: Say) -> dict[str, Path]:
    """List the visible files, broken links included, down to `depth` levels."""
    found: dict[str, Path] = {}
    for path in entries_of(folder, say):
        if path.name.startswith("."):
            continue
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where access is denied)
            found[path.name] = path
        elif depth > 1:
            below = files_below(path, depth - 1, say)
            found |= {f"{path.name}/{name}": file for name, file in below.items()}
    return found


def entries_of(folder: Path, say: Say) -> list[Path]:
    """List a folder that may not exist."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        say(f"Cannot look for models in {folder}: {error.strerror}. Check its permissions.")
        return []

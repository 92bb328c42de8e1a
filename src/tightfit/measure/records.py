"""Runs of `bench`, stored as the JSON that it prints."""

import secrets
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tightfit.errors import BadInput
from tightfit.home import expand_user, home
from tightfit.measure.result import Result
from tightfit.stored import read_json, write_json
from tightfit.text import read_text

FORMAT = 1


@dataclass(frozen=True)
class Run:
    id: str
    time: str
    tightfit: str
    results: list[Result] = field(default_factory=list)

    @classmethod
    def begin(cls) -> "Run":
        now = datetime.now(UTC)
        name = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        return cls(name, now.isoformat(timespec="milliseconds"), version("tightfit"))

    def as_json(self) -> dict[str, Any]:
        results = [{"test": each.workload.label, **asdict(each)} for each in self.results]
        return {"format": FORMAT, **asdict(self), "results": results}

    def save(self) -> None:
        write_json(_folder() / f"{self.id}.json", self.as_json())


def read_run(path: Path) -> Run:
    """Read a run as a user's text, since a shell may have redirected it to the file."""
    return read_json(path, Run, FORMAT, "results of `tightfit bench`", read_text)


def stored_runs() -> list[Path]:
    """The oldest first."""
    return sorted(_folder().glob("*.json"), key=lambda path: (path.stem[:15], path.stat().st_mtime))


def find_run(name: str) -> Run:
    """`last`, a file, or any part of an ID."""
    stored = stored_runs()
    found = stored[-1:] if name == "last" else [path for path in stored if name in path.stem]
    if name != "last" and (path := expand_user(name)).is_file():
        found = [path]
    if len(found) != 1 or not name:
        fault = f"{len(found)} stored runs match" if found else "No stored run or file matches"
        raise BadInput(f"{fault} {name!r}. `tightfit bench --list` gives the IDs.")
    return read_run(found[0])


def _folder() -> Path:
    return home() / "results"

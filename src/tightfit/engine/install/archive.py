"""An engine's archive: where its publisher keeps it, and the checksum that it must have."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tightfit.errors import TightfitError
from tightfit.files.disk import partial_path, require_space, size_of
from tightfit.files.download import Download
from tightfit.files.progress import Progress
from tightfit.files.web import GITHUB, OFFICIAL, Site
from tightfit.model.store import safe_name
from tightfit.units import GiB, format_size

LARGEST_ARCHIVE = 4 * GiB


@dataclass(frozen=True)
class Archive:
    name: str
    url: str
    sha256: str
    site: Site  # whose mirror to suggest

    def save(self, folder: Path, progress: Progress) -> Path:
        path = folder / safe_name(self.name)

        def check_size(size: int) -> None:
            if size > LARGEST_ARCHIVE:
                raise TightfitError(
                    f"{self.name} is over {format_size(LARGEST_ARCHIVE)}, which no engine is. "
                    f"Check {self.site.variable} and any proxy."
                )
            needed = size - (size_of(partial_path(path)) or 0)
            require_space(folder, needed, f"Downloading {self.name}")

        connect = partial(self.site.get, self.url)
        download = Download(self.name, self.site, connect, self.sha256, check_size=check_size)
        download.save(path, progress)
        return path


def listed_archive(name: str, url: str, digest: str, listed_by: Site) -> Archive:
    """`digest` is GitHub's `sha256:...` or an index's `sha256=...`."""
    if not (match := re.fullmatch(r"sha256[:=]([0-9a-f]{64})", digest.lower())):
        raise TightfitError(
            f"No SHA-256 checksum is listed for {name}, so it cannot be verified and was not "
            f"fetched. Check {listed_by.variable}, or pass your own engine with --engine PATH."
        )
    github = OFFICIAL[GITHUB.variable]
    if url.startswith(f"{github}/"):
        return Archive(name, GITHUB.url + url.removeprefix(github), match[1], GITHUB)
    return Archive(name, url, match[1], listed_by)

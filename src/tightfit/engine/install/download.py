"""Download an archive, and check it against the checksum that its publisher lists."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tightfit.engine.install.web import GITHUB, OFFICIAL, Site, Unreachable
from tightfit.errors import TightfitError
from tightfit.model.disk import require_space, sha256_of
from tightfit.model.progress import Progress
from tightfit.model.store import safe_name
from tightfit.units import GiB, format_size

RETRY_PAUSES: tuple[float, ...] = (1, 3, 10)
LARGEST_ARCHIVE = 4 * GiB


@dataclass(frozen=True)
class Archive:
    name: str
    url: str
    sha256: str
    site: Site  # whose mirror to suggest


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


def download(archive: Archive, folder: Path, progress: Progress) -> Path:
    path, pauses = folder / safe_name(archive.name), list(RETRY_PAUSES)
    with path.open("wb") as file:
        while True:
            try:
                _fetch_rest(archive, file, folder, progress)
                break
            except Unreachable:
                if not pauses:
                    raise
                time.sleep(pauses.pop(0))
    if (sha256 := sha256_of(path, progress)) != archive.sha256:
        raise TightfitError(
            f"{archive.name} arrived damaged and was not unpacked: its SHA-256 checksum is "
            f"{sha256}, and its publisher lists {archive.sha256}. Run the command again; if this "
            f"repeats, try without the proxy or the {archive.site.variable} mirror."
        )
    return path


def _fetch_rest(archive: Archive, file: BinaryIO, folder: Path, progress: Progress) -> None:
    headers = {"accept-encoding": "identity"}
    if file.tell():
        headers["range"] = f"bytes={file.tell()}-"
    with archive.site.get(archive.url, headers) as response:
        if response.status_code != 206:
            file.seek(0)
            file.truncate()
        remaining = int(response.headers.get("content-length", 0))
        total = file.tell() + remaining
        _check_size(archive, total)
        require_space(folder, remaining, f"Downloading {archive.name}")
        for chunk in response.iter_bytes():
            file.write(chunk)
            _check_size(archive, file.tell())
            progress.update(f"Downloading {archive.name}", file.tell(), max(total, file.tell()))


def _check_size(archive: Archive, size: int) -> None:
    if size > LARGEST_ARCHIVE:
        raise TightfitError(
            f"{archive.name} is over {format_size(LARGEST_ARCHIVE)}, which no engine is. "
            f"Check {archive.site.variable} and any proxy."
        )

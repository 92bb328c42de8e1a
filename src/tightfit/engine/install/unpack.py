"""Unpack a zip archive or a wheel: only plain files, and only inside the given folder."""

import stat
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile, ZipInfo

from tightfit.errors import TightfitError
from tightfit.model.disk import require_space, sync
from tightfit.model.progress import Progress
from tightfit.model.store import safe_name
from tightfit.units import GiB, MiB, format_size

MOST_BYTES = 8 * GiB
MOST_FILES = 10_000


def unpack(archive: Path, folder: Path, progress: Progress) -> dict[str, int]:
    """Replace `archive` with its content in `folder`. Returns each file's size by its name."""
    try:
        with ZipFile(archive) as source:
            members = [member for member in source.infolist() if _is_file(member)]
            done, total = 0, sum(member.file_size for member in members)
            if total > MOST_BYTES or len(members) > MOST_FILES:
                raise BadZipFile(f"it would unpack to {len(members):,} files, {format_size(total)}")
            require_space(archive.parent, total, f"Unpacking {archive.name}")
            for member in members:
                path = folder / member.filename
                path.parent.mkdir(parents=True, exist_ok=True)
                # ZipFile stops at the declared size, so the total above is binding.
                with source.open(member) as content, path.open("wb") as file:
                    while chunk := content.read(MiB):
                        done += file.write(chunk)
                        progress.update(f"Unpacking {archive.name}", done, total)
                    sync(file)
                if _mode(member) & stat.S_IXUSR:
                    path.chmod(0o755)
    # RuntimeError is how ZipFile reports encryption and unknown methods of compression.
    except (BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        raise TightfitError(
            f"Refusing {archive.name}: {error}. Nothing was installed. Try without any mirror, or "
            "get an engine yourself and pass --engine PATH."
        ) from error
    archive.unlink()
    return {member.filename: member.file_size for member in members}


def _is_file(member: ZipInfo) -> bool:
    """False for a folder. Anything else, and any name that is unsafe on some system, is refused."""
    if not all(
        part and part == safe_name(part) for part in member.filename.removesuffix("/").split("/")
    ):
        raise BadZipFile(f"it holds the unsafe path {member.filename!r}")
    if stat.S_IFMT(_mode(member)) not in (0, stat.S_IFREG, stat.S_IFDIR):
        raise BadZipFile(f"{member.filename!r} in it is a link or a device")
    return not member.is_dir()


def _mode(member: ZipInfo) -> int:
    return member.external_attr >> 16

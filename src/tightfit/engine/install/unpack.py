"""Unpack a zip archive, a wheel or a tar archive, and only inside the given folder."""

import gzip
import stat
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile, ZipInfo

from tightfit import file_ops
from tightfit.errors import TightfitError
from tightfit.files.disk import require_space, sync
from tightfit.files.progress import Progress
from tightfit.model.store import safe_name
from tightfit.units import GiB, MiB, format_size

MOST_BYTES = 8 * GiB
MOST_FILES = 10_000
# RuntimeError is how ZipFile reports encryption and unknown methods of compression.
_DAMAGE = (BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)


class _Unsafe(Exception):
    pass


def unpack(archive: Path, folder: Path, progress: Progress) -> dict[str, int]:
    """Replace `archive` with its content in `folder`. Returns each file's size by its name."""
    unpacker = _untar if archive.name.endswith(".tar.gz") else _unzip
    try:
        files = unpacker(archive, folder, progress)
    except (*_DAMAGE, _Unsafe, UnicodeError) as error:
        raise TightfitError(
            f"Refusing {archive.name}: {error}. Nothing was installed. Try without any mirror, or "
            "get an engine yourself and pass --engine PATH."
        ) from error
    file_ops.remove(archive)
    return files


def _unzip(archive: Path, folder: Path, progress: Progress) -> dict[str, int]:
    task, done = f"Unpacking {archive.name}", 0

    def advance(size: int) -> None:
        nonlocal done
        progress.update(task, done := done + size, total)

    with ZipFile(archive) as source:
        members = [member for member in source.infolist() if _is_file(member)]
        total = sum(member.file_size for member in members)
        _check_size(len(members), total)
        require_space(archive.parent, total, task)
        for member in members:
            # ZipFile stops at the declared size, so the total above is binding.
            with source.open(member) as content:
                _write(content, folder / member.filename, _mode(member), advance)
    return {member.filename: member.file_size for member in members}


def _untar(archive: Path, folder: Path, progress: Progress) -> dict[str, int]:
    """Unpacks without the archive's top folder, so that a runtime lands beside its program."""
    task, packed = f"Unpacking {archive.name}", archive.stat().st_size
    files, links, total = dict[str, int](), dict[str, str](), 0
    with archive.open("rb") as raw, tarfile.open(fileobj=raw, mode="r:gz") as source:
        for count, member in enumerate(source, 1):  # it has no index to check beforehand
            _check_size(count, total := total + member.size)
            _check_path(member.name)
            name = member.name.partition("/")[2]
            if member.isdir():
                continue
            if not name:
                raise _Unsafe(f"{member.name!r} in it lies outside its folder")
            if member.issym():
                links[name] = member.linkname
            elif member.isfile() and (content := source.extractfile(member)):
                require_space(folder, member.size, task)
                path = folder / name
                _write(
                    content, path, member.mode, lambda _: progress.update(task, raw.tell(), packed)
                )
                files[name] = member.size
            else:
                raise _Unsafe(f"{member.name!r} in it is a hard link or a device")
    progress.update(task, packed, packed)
    return files | {name: files[_link(folder, name, links, files)] for name in links}


def _link(folder: Path, name: str, links: dict[str, str], files: dict[str, int]) -> str:
    """Links one of a library's names to its file, which must lie beside it. Returns that file."""
    place, target = name[: name.rfind("/") + 1], name
    for _ in links:
        target = place + links[target] if target in links else target
    if name in files or target not in files or "/" in target.removeprefix(place):
        raise _Unsafe(f"the link {name!r} in it does not lead to a file beside it")
    (folder / name).symlink_to(target.removeprefix(place))
    return target


def _write(content: IO[bytes], path: Path, mode: int, advance: Callable[[int], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        while chunk := content.read(MiB):
            advance(file.write(chunk))
        sync(file)
    if mode & stat.S_IXUSR:
        path.chmod(0o755)


def _check_size(files: int, size: int) -> None:
    if size > MOST_BYTES or files > MOST_FILES:
        raise _Unsafe(f"it would unpack to {files:,} files, {format_size(size)}")


def _check_path(name: str) -> None:
    """Refuses any name that is unsafe on some system."""
    if not all(part and part == safe_name(part) for part in name.removesuffix("/").split("/")):
        raise _Unsafe(f"it holds the unsafe path {name!r}")


def _is_file(member: ZipInfo) -> bool:
    """False for a folder. Anything else is refused."""
    _check_path(member.filename)
    if stat.S_IFMT(_mode(member)) not in (0, stat.S_IFREG, stat.S_IFDIR):
        raise _Unsafe(f"{member.filename!r} in it is a link or a device")
    return not member.is_dir()


def _mode(member: ZipInfo) -> int:
    return member.external_attr >> 16

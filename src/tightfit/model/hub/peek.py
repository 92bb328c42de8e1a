"""Read the header of a model on the hub without downloading its weights."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from tightfit.families import family_of_file
from tightfit.model.header import Header, Vocabularies, parse_header
from tightfit.model.hub.repository import RemoteFile, Repository
from tightfit.model.model import Model
from tightfit.units import KiB, MiB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Nearly all of a header is its vocabulary, which a model's quantisations and its MTP file share.
_SEEN: Vocabularies = {}


def peek_header(repository: Repository, file: RemoteFile) -> Header:
    with io.BufferedReader(_RangeReader(repository, file), 96 * KiB) as stream:
        return parse_header(stream, file.size, f"{repository.name}/{file.name}", _SEEN)


def peek_whole(repository: Repository, file: RemoteFile, target: Path) -> Model | None:
    """Describe the model, if its family keeps all of one in a single file."""
    family = family_of_file(file.name)
    with io.BufferedReader(_RangeReader(repository, file), 2 * MiB) as stream:
        return family.peek(stream, file.size, target, f"{repository.name}/{file.name}")


class _RangeReader(io.RawIOBase):
    def __init__(self, repository: Repository, file: RemoteFile) -> None:
        self._repository, self._file, self._position = repository, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        end = self._position + len(view)
        data = b"".join(self._repository.read(self._file, self._position, end))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

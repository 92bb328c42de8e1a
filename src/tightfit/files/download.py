"""Download a file: resumed within a run and across runs, and checked before it gets its name.

`hf_hub_download` does neither: it deletes its temporary file on failure, and checks only the size.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from tightfit import file_ops
from tightfit.errors import TightfitError
from tightfit.files.disk import partial_path, read_chunks, size_of, sync
from tightfit.files.progress import Progress
from tightfit.files.web import Site, Unreachable
from tightfit.units import GiB

RETRY_PAUSES: tuple[float, ...] = (0.5, 1, 3, 8)  # seconds; any progress starts them afresh
_LARGEST_REQUEST = 8 * GiB  # huggingface_hub expects plain HTTP to fail above 50 GB

Connect = Callable[[Mapping[str, str]], AbstractContextManager[httpx2.Response]]


@dataclass(frozen=True)
class Download:
    name: str
    site: Site  # whose mirror to suggest
    connect: Connect  # asks with further headers, and raises Unreachable if a retry may help
    checksum: str
    size: int | None = None  # unless only the answer tells
    is_git_blob: bool = False  # git hashes a prefix too, and mostly with SHA-1
    check_size: Callable[[int], None] = lambda size: None  # may refuse what the answer tells

    def save(self, target: Path, progress: Progress) -> None:
        """Fetch what `target` lacks. An interrupted download stays beside it, to be resumed."""
        if self.size is not None and size_of(target) == self.size:
            return
        digest = hashlib.sha1() if len(self.checksum) == 40 else hashlib.sha256()
        if self.is_git_blob:
            digest.update(b"blob %d\0" % (self.size or 0))
        partial, task = partial_path(target), f"Downloading {target.name}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab") as output:
            for chunk in read_chunks(partial, progress):
                digest.update(chunk)
            if self.size is not None:
                progress.update(task, output.tell(), self.size)
            for chunk, total in self._chunks(output.tell(), self.size):
                output.write(chunk)
                digest.update(chunk)
                progress.update(task, output.tell(), total)
            sync(output)
        if digest.hexdigest() != self.checksum:
            file_ops.remove(partial)
            raise TightfitError(
                f"{self.name} arrived damaged and was deleted: its "
                f"{digest.name.replace('sha', 'SHA-')} checksum is {digest.hexdigest()}, and its "
                f"publisher lists {self.checksum}. Run the command again; if this repeats, try "
                f"without the proxy or the {self.site.variable} mirror."
            )
        file_ops.rename(partial, target)

    def read(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the bytes from `start` to `end`, which no checksum covers."""
        ends = [each for each in (end, self.size) if each is not None]
        return (chunk for chunk, _ in self._chunks(start, min(ends, default=None)))

    def _chunks(self, start: int, end: int | None) -> Iterator[tuple[bytes, int]]:
        """Yield each piece with the file's size, and reconnect where the transfer breaks."""
        pauses = iter(RETRY_PAUSES)
        while end is None or start < end:
            try:
                for chunk, total in self._request(
                    start, end and min(end, start + _LARGEST_REQUEST)
                ):
                    start += len(chunk)
                    pauses = iter(RETRY_PAUSES)
                    yield chunk, total
                if end is None:
                    return
            except Unreachable:
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def _request(self, start: int, end: int | None) -> Iterator[tuple[bytes, int]]:
        span = f"bytes={start}-{'' if end is None else end - 1}"
        with self.connect({"Range": span, "Accept-Encoding": "identity"}) as response:
            position = _first_byte(response, start)
            total = self.size or position + int(response.headers.get("content-length", 0))
            self.check_size(total)
            for chunk in response.iter_bytes():
                last = None if end is None else max(end - position, 0)
                wanted = chunk[max(start - position, 0) : last]
                position += len(chunk)
                if self.size is None and position > total:
                    self.check_size(total := position)
                if wanted:
                    yield wanted, total
                if end is not None and position > end:
                    return
        if end is not None and position < end:
            raise Unreachable(
                f"{self.name} ends after {position:,} of {total:,} bytes.",
                f"Check any proxy and {self.site.variable}. The same command resumes.",
            )


def bytes_to_fetch(size: int, target: Path) -> int:
    if size_of(target) == size:
        return 0
    return max(size - (size_of(partial_path(target)) or 0), 0)


def _first_byte(response: httpx2.Response, asked: int) -> int:
    """Return where the answer starts in the file, since a mirror may ignore Range."""
    stated = re.match(r"bytes (\d+)-", response.headers.get("content-range", ""))
    if stated and int(stated[1]) <= asked:
        return int(stated[1])
    return asked if response.status_code == 206 else 0

"""Small JSON files in tightfit's home whose loss costs only speed or precision."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tightfit import file_ops
from tightfit.home import home


class CacheFile:
    def __init__(self, folder: str, subject: object, format: int) -> None:
        name = hashlib.sha256(repr(subject).encode()).hexdigest()[:32]
        # The format is in the name too, so that two releases never overwrite each other's files.
        self._path = home() / folder / f"{name}.v{format}.json"
        self._format = format

    def read(self) -> Any:
        """Whatever the file holds, which the caller checks; None if that is nothing."""
        with suppress(OSError, ValueError, RecursionError):
            return json.loads(self._path.read_bytes())
        return None

    def write(self, fields: Mapping[str, Any]) -> None:
        with suppress(OSError), file_ops.replacing(self._path, durable=False) as partial:
            partial.write_bytes(json.dumps({"format": self._format, **fields}).encode())

    def remove(self) -> None:
        file_ops.discard(self._path)

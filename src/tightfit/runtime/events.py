"""Server-sent events."""

import json
from typing import Any


class EventSplitter:
    """Not httpx's iter_lines(), which also splits at separators such as U+2028 in the text."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> list[Any]:
        """The JSON objects of the events that `data` completes."""
        *lines, self._pending = (self._pending + data).split(b"\n")
        return [json.loads(line[5:]) for line in lines if line.startswith((b"data: {", b"data:{"))]

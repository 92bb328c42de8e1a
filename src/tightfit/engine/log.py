"""An engine's log, without what it quotes of requests and answers."""

import re
from collections import deque
from collections.abc import Iterator

_LINES = 4000
_STAMPED = re.compile(r"[\d.]+ [A-Z] ")
_QUOTING = re.compile(
    r"got exception|got another exception|task id = \d+, error|unparsed .* output"
    r"|error (parsing|initializing) grammar|downloading image from|Tool call mismatch|api_keys"
)
_FATAL = re.compile(
    r"\S+\.(c|cpp|cu|cuh|h):\d+: |terminate called|\s*what\(\): |libgomp: |tightfit: "
)
# Logged before each of a prompt's batches. Older builds say `kv cache rm`.
_POSITION = re.compile(r"id +(\d+) \|.*(?:memory_seq_rm|kv cache rm) \[(\d+), end\)")


class Log:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_LINES)
        self._has_stamps = self._in_quotation = False
        self.count = self.batches = 0  # of lines, and of a prompt's batches begun
        self.positions: dict[int, int] = {}  # by slot: how much of its prompt has been read

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._lines))

    def add(self, line: str) -> str | None:
        """What was kept of it."""
        self.count += 1
        stamped = _STAMPED.match(line) is not None
        self._has_stamps |= stamped
        if self._in_quotation and not (stamped or _FATAL.match(line)):
            return None
        quoting = _QUOTING.search(line)
        # Without stamps, nothing shows where a quotation of several lines ends.
        self._in_quotation = self._has_stamps and quoting is not None
        if quoting:
            line = f"{line[: quoting.end()]} [left out]"
        elif position := _POSITION.search(line):
            self.positions[int(position[1])] = int(position[2])
            self.batches += 1
        self._lines.append(line)
        return line

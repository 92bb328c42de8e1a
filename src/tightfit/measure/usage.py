"""The memory and the disk reads of an engine that we started."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from tightfit.machine.nvml import nvidia_cards

_SECONDS_BETWEEN_VRAM_READINGS = 2


def vram_in_use() -> int | None:
    """By all programs, since Windows and WSL2 give no figure for one. NVIDIA's cards only."""
    cards = nvidia_cards()
    return sum(card.vram_used for card in cards) if cards else None


class Usage:
    def __init__(self, pid: int, vram_before: int | None) -> None:
        self.peak_ram = 0
        self.peak_vram: int | None = None
        self.bytes_read: int | None = None
        self._pid, self._vram_before = pid, vram_before
        self._read_before: int | None = None
        self._vram_due = 0.0
        self._lock = threading.RLock()  # one thread looks while another restores a state
        self.look()

    @contextmanager
    def without_reads(self) -> Iterator[None]:
        """Leaves what the engine reads meanwhile out of `bytes_read`."""
        self.look()
        before = self.bytes_read
        yield
        with self._lock:
            self.look()
            if self._read_before is not None and self.bytes_read is not None and before is not None:
                self._read_before += self.bytes_read - before
                self.bytes_read = before

    def look(self) -> None:
        with self._lock, suppress(psutil.Error):
            engine = psutil.Process(self._pid)
            # On Windows a virtual environment's Python is a launcher, and its child the engine.
            family = [engine, *engine.children(recursive=True)] if psutil.WINDOWS else [engine]
            self.peak_ram = max(self.peak_ram, sum(each.memory_info().rss for each in family))
            if hasattr(engine, "io_counters"):  # not on macOS
                read = sum(each.io_counters().read_bytes for each in family)
                self._read_before = read if self._read_before is None else self._read_before
                self.bytes_read = read - self._read_before
        if self._vram_before is not None and time.monotonic() >= self._vram_due:
            self._vram_due = time.monotonic() + _SECONDS_BETWEEN_VRAM_READINGS
            self.peak_vram = max(self.peak_vram or 0, (vram_in_use() or 0) - self._vram_before)

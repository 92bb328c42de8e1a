"""Whether an engine's process does anything at all."""

import time
from contextlib import suppress

import psutil

_LEAST_EFFORT = 0.25  # seconds of CPU time; an idle server's threads need minutes for that much
_BYTES_PER_SECOND = 10e6  # at which reading and writing count as effort
_LONGEST_TICK = 2.0


class Vitals:
    """Call `tick` about once a second."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.still_seconds = 0.0
        self._effort, self._ticked = 0.0, time.monotonic()

    def tick(self, progressed: bool) -> float:
        """Return the seconds since the last tick, less any in which this machine slept."""
        now = time.monotonic()
        elapsed, self._ticked = min(now - self._ticked, _LONGEST_TICK), now
        self.still_seconds += elapsed
        if progressed:
            self.still_seconds = 0
        elif abs((effort := self._measure()) - self._effort) >= _LEAST_EFFORT:
            self.still_seconds, self._effort = 0, effort
        return elapsed

    def _measure(self) -> float:
        """Count its children too: a wrapper or a launcher may stand before the engine."""
        effort = 0.0
        with suppress(psutil.Error):
            root = psutil.Process(self._pid)
            for process in (root, *root.children(recursive=True)):
                effort += sum(process.cpu_times()[:2])
                if hasattr(process, "io_counters"):  # macOS has none
                    moved = process.io_counters()
                    effort += (moved.read_bytes + moved.write_bytes) / _BYTES_PER_SECOND
        return effort

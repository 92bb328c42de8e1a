"""What kind of disk a file lies on, and how fast it reads."""

import io
import mmap
import os
import sys
import time
from pathlib import Path

import psutil

from tightfit.machine.machine import Disk
from tightfit.units import GiB, MiB

_CHUNK = 4 * MiB


def probe_disk(file: Path) -> Disk:
    return Disk(_filesystem(file.resolve()), measure_bandwidth(file))


def measure_bandwidth(file: Path, seconds: float = 0.05) -> float | None:
    """Bytes per second of large reads around the OS's cache; None where that cannot be told."""
    if sys.platform != "linux":
        return None
    try:
        status = file.stat()
        if min(status.st_size, status.st_blocks * 512) < GiB // 4:  # small, or mostly a hole
            return None
        with io.FileIO(os.open(file, os.O_RDONLY | os.O_DIRECT)) as stream:
            return _time_reads(stream, status.st_size // _CHUNK, seconds)
    except OSError:
        return None


def _time_reads(stream: io.FileIO, chunks: int, seconds: float) -> float:
    with mmap.mmap(-1, _CHUNK) as aligned:
        stream.readinto(aligned)  # wakes the disk and maps the buffer
        start, done = time.perf_counter(), 0
        for chunk in range(1, chunks):
            stream.seek(chunk * 7919 % chunks * _CHUNK)
            done += stream.readinto(aligned) or 0
            if time.perf_counter() - start >= seconds:
                break
        return done / (time.perf_counter() - start)


def _filesystem(file: Path) -> str:
    holding = [
        mount for mount in psutil.disk_partitions(all=True) if file.is_relative_to(mount.mountpoint)
    ]
    # Of two mounts at one place, the later hides the earlier.
    return max(reversed(holding), key=lambda mount: len(mount.mountpoint)).fstype if holding else ""

"""How fast the disks are that a server reads from."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from tightfit.doctor.finding import DiskInUse, Finding
from tightfit.doctor.rules.speed import ON_WINDOWS_DRIVE, slow_model_path
from tightfit.home import home
from tightfit.machine.disk import probe_disk, probe_folder
from tightfit.machine.machine import Disk, System
from tightfit.machine.swap import swap_areas

_SLOW = 300e6
_MUCH_SLOWER = 3
_MOVES = {
    "model": "Move the model, or TIGHTFIT_HOME, to an SSD. Cold experts are read all the time.",
    "conversations": "Give --conversations-dir a folder on an SSD. Each restore reads from it.",
}


def measure_disks(model: Path | None, conversations: Path) -> tuple[DiskInUse, ...]:
    """Without a model, the store's disk stands for it."""
    sampled = cache(probe_folder)
    if model and (disk := probe_disk(model, seconds=0.3)).bandwidth is None:
        disk = sampled(model.parent)
    place = model.resolve() if model else home() / "models"
    return (
        DiskInUse("model", str(place), disk if model else sampled(place)),
        DiskInUse("conversations", str(conversations), sampled(conversations)),
        *(
            DiskInUse("swap", swap.name, sampled(swap.folder) if swap.folder else Disk())
            for swap in swap_areas()
        ),
    )


def disk_findings(disks: Sequence[DiskInUse], system: System) -> Iterator[Finding]:
    fastest = max(each.disk.bandwidth or 0 for each in disks)
    for each in disks:
        speed, on_windows = each.disk.bandwidth, ON_WINDOWS_DRIVE.match(each.path)
        if each.holds == "swap":
            if speed and speed < max(_SLOW, fastest / _MUCH_SLOWER):
                swap = "The page file" if system == "windows" else "Swap"
                yield Finding(
                    "slow-swap",
                    "warning",
                    f"{swap}, {each.path}, is on a disk that reads {speed / 1e6:,.0f} MB/s. "
                    "Whatever the system moves there stalls the server.",
                    "Move it to the fastest disk, and keep --ram within what is free.",
                )
        elif each.holds == "model" and system == "wsl2" and on_windows:
            yield slow_model_path(each.path)
        elif each.disk.remote:
            message = f"{each.path} is on a slow kind of file system ({each.disk.filesystem})."
            yield Finding("slow-disk", "warning", message, _MOVES[each.holds])
        else:
            yield from slow_disk(f"The disk of {each.path}", speed, each.holds)


def slow_disk(subject: str, speed: float | None, holds: str = "model") -> Iterator[Finding]:
    if speed and speed < _SLOW:
        message = f"{subject} reads only {speed / 1e6:,.0f} MB/s."
        yield Finding("slow-disk", "warning", message, _MOVES[holds])

"""Where the system swaps to."""

import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_MEMORY_MANAGEMENT = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


@dataclass(frozen=True)
class Swap:
    name: str
    folder: Path | None  # one on the same disk, if any is mounted


def swap_areas() -> list[Swap]:
    """Those on a disk: compressed RAM is left out."""
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_MANAGEMENT) as key:
                return page_files(winreg.QueryValueEx(key, "ExistingPageFiles")[0])
        elif sys.platform == "darwin":  # always on the start-up disk
            return [Swap("/private/var/vm", Path(tempfile.gettempdir()))]
        else:
            mounts = {each.device: each.mountpoint for each in psutil.disk_partitions()}
            return linux_swap(Path("/"), mounts)
    return []


def page_files(entries: list[str]) -> list[Swap]:
    names = [entry.removeprefix("\\??\\") for entry in entries if entry]
    return [Swap(name, Path(name[:3])) for name in names]


def linux_swap(root: Path, mounts: dict[str, str]) -> list[Swap]:
    """`mounts` has the folder of each mounted device."""

    def disk_of(device: str) -> Path:
        block = (root / "sys/class/block" / Path(device).resolve().name).resolve()
        return block.parent if (block / "partition").exists() else block

    areas = []
    for line in (root / "proc/swaps").read_text("utf-8", "replace").splitlines()[1:]:
        escaped, kind = line.split()[:2]
        name = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if kind == "file":
            areas.append(Swap(name, Path(name).parent))
        elif "zram" not in name:
            beside = (folder for each, folder in mounts.items() if disk_of(each) == disk_of(name))
            areas.append(Swap(name, next(map(Path, beside), None)))
    return areas

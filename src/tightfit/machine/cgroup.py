"""The limits that Linux control groups (containers, systemd units) put on this process."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Limits:
    memory: float = math.inf
    memory_available: float = math.inf
    cpus: float = math.inf


def read_limits(root: Path = Path("/")) -> Limits:
    """The tightest limits of this process's groups and their ancestors, in either version."""
    memory = available = cpus = math.inf
    for group in _groups(root, "memory"):
        limit = min(
            _number(_read(group / name))
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        )
        memory = min(memory, limit)
        available = min(available, max(limit - _unreclaimable(group), 0))
    for group in _groups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if _number(quota[0]) < math.inf:
            cpus = min(cpus, _number(quota[0]) / _number(quota[-1]))
    return Limits(memory, available, cpus)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Inside a container the path is the host's and the group is mounted at the top.
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            yield mount / (controller if controllers else "") / group


def _unreclaimable(group: Path) -> int:
    used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or "0"
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    cached = sum(
        int(stat.get(f"total_{kind}", stat.get(kind, 0)))
        for kind in ("active_file", "inactive_file")
    )
    return max(int(used) - cached, 0)


def _number(text: str) -> float:
    """No limit is written as `max`, as -1, or not at all."""
    return int(text) if text.isdecimal() else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""

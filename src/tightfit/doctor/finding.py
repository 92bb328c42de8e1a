"""What the doctor has to say. The codes and field names are part of the command-line contract."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from tightfit.machine.machine import Disk, Machine

Severity = Literal["error", "warning", "info"]
_ORDER = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str
    line: int | None = None
    harmful: tuple[str, ...] = ()  # the settings or flags that a better command leaves out


@dataclass(frozen=True)
class DiskInUse:
    holds: str  # "model", "conversations" or "swap"
    path: str
    disk: Disk


@dataclass(frozen=True)
class Checkup:
    machine: Machine
    facts: Mapping[str, str]
    disks: tuple[DiskInUse, ...]
    findings: tuple[Finding, ...]


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(dict.fromkeys(findings), key=lambda each: _ORDER.index(each.severity)))

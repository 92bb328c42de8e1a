"""What the doctor has to say. The codes and field names are part of the command-line contract."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from tightfit.machine.machine import Disk, Machine

Severity = Literal["error", "warning", "info"]
_ORDER = ("error", "warning", "info")
# Within a severity. A code that is not listed is a mistake that stops a start or a request.
_BY_COST = (
    *("unknown-flag", "flag-syntax", "removed-flag", "open-to-network"),
    # Ten times slower, or an end some time after the start:
    *("vram-overflow", "gpu-not-used", "mixed-kv-types", "vram-tight", "auto-fit-off"),
    *("ram-overflow", "swap-as-tier", "slow-swap", "wsl-memory-cap", "pager-unavailable"),
    # Less context, or worse answers:
    *("context-full", "context-cut", "context-split", "context-capped", "needless-rope-scale"),
    *("thinking-used-budget", "prompt-reprocessed", "kv-not-on-disk", "slot-save-unreliable"),
    # A part of the speed:
    *("no-avx2", "vram-unused", "default-slots", "caches-crowd-ram", "drafts-may-slow"),
    *("fused-kernel-off", "too-many-threads", "slow-disk", "slow-model-path"),
    *("prompt-prefix-changed", "memory-not-locked", "vision-memory", "repeated-flag"),
    # What was not checked:
    *("fork-flags", "conditional-flag", "unresolved-value", "projector-not-found"),
    *("file-not-found", "model-not-found", "harmless-error"),
)
_RANKS = {code: rank for rank, code in enumerate(_BY_COST)}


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
    def cost(finding: Finding) -> tuple[int, int]:
        return _ORDER.index(finding.severity), _RANKS.get(finding.code, -1)

    return tuple(sorted(dict.fromkeys(findings), key=cost))

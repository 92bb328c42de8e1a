"""What a command asks for, in tightfit's own terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tightfit.doctor.finding import Finding
from tightfit.doctor.scripts.invocation import Invocation
from tightfit.doctor.scripts.llama_bench import BENCH

UNLIMITED = -1  # a prompt cache's size


@dataclass(frozen=True)
class ListenOptions:
    """Where it serves, as seen from outside any container."""

    host: str | None = None
    port: int | None = None
    alias: str | None = None
    api_key: str | None = field(default=None, repr=False)
    locked: bool = False  # it has a key, which we may be unable to read


@dataclass(frozen=True)
class ParsedCommand:
    invocation: Invocation
    pins: Mapping[str, Any]  # by Settings field, with llama.cpp's -c as `total_context`
    spelled: Mapping[str, str]  # how each of those, and of `others`, was written
    others: Mapping[str, str] = field(repr=False)  # flags without a setting, and their values
    listen: ListenOptions
    model: str | None = None
    on_hub: bool = False
    projector: str | None = None
    findings: tuple[Finding, ...] = ()  # about its spelling
    passable: Mapping[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # words, for some `others`

    @property
    def load_mode(self) -> str:
        if mode := self.others.get("--load-mode"):
            return mode
        locked = "--mlock" in self.others
        if self.others.keys() & {"--no-mmap", "--direct-io"}:
            return "mlock" if locked else "none"
        return "mmap+mlock" if locked else "auto"

    @property
    def cpu_only(self) -> bool:
        return self.pins.get("devices") == ("none",)

    @property
    def fits_itself(self) -> bool:
        is_mainline = self.invocation.program != BENCH and not self.invocation.fork
        default = "on" if is_mainline or "--fit-target" in self.others else "off"
        return self.others.get("--fit", default).lower() in ("on", "1", "true", "enabled")

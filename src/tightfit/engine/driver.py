"""What every engine's driver offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tightfit.engine.api import Api
from tightfit.engine.command import Command
from tightfit.machine.machine import Gpu
from tightfit.model.model import Model
from tightfit.plan.plan import Capabilities, Plan
from tightfit.settings import Settings

HOST = "127.0.0.1"  # where every engine listens


@dataclass(frozen=True)
class Description:
    version: str
    capabilities: Capabilities
    devices: tuple[Gpu, ...]  # all that it sees, integrated ones too


@dataclass(frozen=True)
class Launch:
    model: Model
    plan: Plan
    alias: str
    port: int
    key: str
    rpc: tuple[str, ...] = ()
    projecting: bool = False  # have it log its own projection of its memory first
    state_folder: Path | None = None  # where it may save and restore its slots
    request_log: Path | None = None

    @property
    def loads_library(self) -> bool:
        return self.plan.settings.needs_library and not self.projecting


class Driver(Protocol):
    family: str

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> Path | None: ...

    def describe(self, rpc: Sequence[str] = ()) -> Description:
        """Ask the engine, which also measures its devices' free memory anew."""

    def api(self, alias: str, settings: Settings) -> Api:
        """For one launch."""

    def command(self, launch: Launch) -> Command: ...

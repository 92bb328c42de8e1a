"""All that is known of one command."""

from dataclasses import dataclass

from tightfit.doctor.launch import ParsedCommand
from tightfit.doctor.outcome import Outcome
from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.settings import Settings


@dataclass(frozen=True)
class Case:
    launch: ParsedCommand
    machine: Machine
    model: Model | None
    outcome: Outcome

    @property
    def settings(self) -> Settings:
        return self.outcome.settings

    @property
    def keeps_experts_in_ram(self) -> bool:
        """As far as the flags alone tell."""
        overridden = (buffer == "CPU" for _, buffer in self.settings.tensor_overrides)
        return bool(self.settings.cpu_moe_layers) or any(overridden)

    def written(self, *names: str) -> str:
        return " ".join(self.launch.spelled[name] for name in names if name in self.launch.spelled)

"""How the commands, the logs and the engines of one family are judged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tightfit.doctor.environment import Environment
from tightfit.doctor.finding import Finding
from tightfit.doctor.fork import Fork
from tightfit.doctor.launch import ParsedCommand
from tightfit.doctor.outcome import Outcome
from tightfit.doctor.rules.case import Case
from tightfit.doctor.scripts.invocation import Invocation
from tightfit.engine.catalogue import ChosenEngine
from tightfit.engine.failures import Signature
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import Model


class Examiner(ABC):
    rules: Sequence[Callable[[Case], Iterable[Finding]]]
    signatures: Sequence[Signature]  # of its failures, in a log
    signatures_have_prefix = False  # they match a line's time stamp and level too
    how_to_name_a_model: str

    @abstractmethod
    def environment(
        self, machine_file: Path | None, engine: str | None, own_engine: bool
    ) -> Environment:
        """Find what a script is judged for. With `own_engine`, tightfit is to run it."""

    @abstractmethod
    def read(self, invocation: Invocation, folder: Path, environment: Environment) -> ParsedCommand:
        """Put a command into tightfit's terms."""

    def fork_of(self, invocation: Invocation) -> Fork | None:
        """Return the fork of the engine that a command is for, if it is for one."""
        return None

    def as_loaded(self, launch: ParsedCommand, model: Model) -> Model:
        """Return the model with the files that the command would load. Raises `BadInput`."""
        return model

    @abstractmethod
    def outcome(
        self, launch: ParsedCommand, environment: Environment, model: Model | None
    ) -> Outcome:
        """Work out what the engine would make of a command."""

    def needless_pins(self, model: Model) -> Mapping[str, Any]:
        """Return the values that a better command leaves to the planner."""
        return {}

    def figures_in(self, line: str) -> str:
        """Return a sentence on the figures in a line that matched a signature, if it has any."""
        return ""

    @abstractmethod
    def check_engine(
        self, choice: ChosenEngine, machine: Machine, cards: Sequence[Gpu]
    ) -> tuple[dict[str, str], list[Finding]]:
        """Return facts and findings about an engine on this machine."""

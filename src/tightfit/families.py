"""What differs between engine families, and the one registry through which the rest finds it."""

from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol

if TYPE_CHECKING:
    from tightfit.doctor.examiner import Examiner
    from tightfit.engine.driver import Driver
    from tightfit.errors import BadInput
    from tightfit.goal import Goal
    from tightfit.machine.machine import Machine
    from tightfit.model.model import Model
    from tightfit.runtime.strategy import Strategy


class Family(ABC):
    """Engines that run the same files. A method imports what it needs, to keep every start fast."""

    name: str  # in JSON, in stored files and in `Knob.engines`
    title: str  # in messages
    ending: str  # of its models' files
    program: str  # its server
    other_programs: tuple[str, ...] = ()  # that a script may run a model with
    places: tuple[str, ...]  # where its server lies in a folder of programs, or of its source

    uses_cpu: bool  # so that weights can be divided between the cards and RAM
    maps_files: bool  # so that it may go on reading them after the load
    logs_buffers: bool  # its log has their sizes, which correct later plans
    saves_states: bool
    takes_draft_files: bool
    needs_model_flag: bool  # else a command gives the model as its first word

    @abstractmethod
    def open(self, path: Path, projector: Path | None, draft: Path | None) -> "Model":
        """Read the headers of a model on disk."""

    def peek(self, stream: BinaryIO, size: int, path: Path, source: str) -> "Model | None":
        """Describe a model from the start of its file, if a model is always a single file."""
        return None

    def offer(self, model: "Model", machine: "Machine", goal: "Goal") -> str | None:
        """Say how it would run the model of another family's file, if it would run it well."""
        return None

    @abstractmethod
    def driver(self, name: str, path: Path) -> "Driver":
        """Return the driver for a server program."""

    @abstractmethod
    def missing_engine(self, name: str) -> "BadInput":
        """Return the error for an --engine that does not exist."""

    @abstractmethod
    def strategy(self) -> "Strategy":
        """Return how its engines are chosen, planned for and started again."""

    @abstractmethod
    def examiner(self) -> "Examiner":
        """Return how its commands, its logs and its engines are judged."""


class Member(Protocol):
    """A model, a plan, a driver or a script's command."""

    @property
    def family(self) -> str: ...


@cache
def all_families() -> tuple[Family, ...]:
    """Return them with the default first, which takes whatever no other one claims."""
    from tightfit.llama_cpp.family import LlamaCpp
    from tightfit.ninfer.family import Ninfer

    return LlamaCpp(), Ninfer()


def family_of(*members: Member | None) -> Family:
    """Return the family of the first member that is not of the default one, else that."""
    default, *others = all_families()
    names = [member.family for member in members if member]
    return next((each for name in names for each in others if each.name == name), default)


def family_of_file(name: str) -> Family:
    default, *others = all_families()
    return next((each for each in others if name.lower().endswith(each.ending)), default)


def family_of_program(name: str) -> Family:
    default, *others = all_families()
    return next((each for each in others if each.name in name.lower()), default)


def model_endings() -> tuple[str, ...]:
    return tuple(family.ending for family in all_families())


def open_file(path: Path, projector: Path | None = None, draft: Path | None = None) -> "Model":
    """Open a model of the family that its name tells."""
    return family_of_file(path.name).open(path, projector, draft)

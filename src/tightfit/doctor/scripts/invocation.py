"""A command as a script gives it, before its flags mean anything."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightfit.families import family_of_program

# Stands before a part of a word that only running the script would fill in.
UNKNOWN = "\ue000"
Break = tuple[int, str]  # a line at which the shell ends a command too early, and why


@dataclass
class Statement:
    line: int
    words: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    breaks: list[Break] = field(default_factory=list)
    folder: str = ""  # after any `cd`


@dataclass(frozen=True)
class Container:
    volumes: tuple[tuple[str, str], ...] = ()  # outside, inside
    ports: tuple[str, ...] = ()  # as given to -p
    host_network: bool = False
    lacks_gpu: bool = False  # a CUDA image that was given none


@dataclass(frozen=True)
class Invocation:
    program: str  # llama-server, llama-cli or ninfer-serve
    words: tuple[str, ...]
    line: int
    environment: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None  # of its section or entry
    breaks: tuple[Break, ...] = ()
    folder: str = ""
    container: Container | None = None
    # What llama-swap's file says beside the command:
    aliases: tuple[str, ...] = ()
    idle_seconds: int | None = None
    unread: tuple[str, ...] = ()  # its other keys

    @property
    def family(self) -> str:
        return family_of_program(self.program).name


def shown(word: str) -> str:
    return word.replace(UNKNOWN, "")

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
    memory: str | None = None  # as given to --memory


@dataclass(frozen=True)
class Variant:
    """What a command becomes when one condition turns out the other way."""

    line: int  # of the condition
    guessed: bool  # it may well be the usual way: only running the script would tell
    command: "Invocation"


@dataclass(frozen=True)
class Invocation:
    program: str  # such as llama-server, llama-bench or tightfit
    words: tuple[str, ...]
    line: int
    environment: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None  # of its section or entry
    breaks: tuple[Break, ...] = ()
    folder: str = ""
    container: Container | None = None
    memory_cap: int | None = None  # in bytes, from systemd or Docker
    path: str = field(default="", compare=False)  # of the program
    fork: str | None = None  # of llama.cpp, whose own flags have been taken out
    choice: str | None = None  # the answers to the script's menus that lead to it
    by_default: bool = False  # the script runs it when it is started plainly
    variants: tuple[Variant, ...] = field(default=(), compare=False)
    untried: bool = False  # the script has more ways through it than were read
    # What llama-swap's file says beside the command:
    aliases: tuple[str, ...] = ()
    idle_seconds: int | None = None
    unread: tuple[str, ...] = ()  # its other keys

    @property
    def is_own(self) -> bool:
        return self.program == "tightfit"

    @property
    def family(self) -> str:
        return family_of_program(self.program).name


def shown(word: str) -> str:
    return word.replace(UNKNOWN, "")

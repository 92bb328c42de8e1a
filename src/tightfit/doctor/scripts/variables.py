"""A script's variables. Each is expanded as it is assigned, so none can refer to itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from tightfit.doctor.scripts.invocation import UNKNOWN

_LONGEST = 32_768  # what Windows allows a whole command line
_ALLOWANCE = 2_000_000  # characters that all of a script's expansions may add up to
_HOMES = ("HOME", "USERPROFILE")
_FOR_THE_ENGINE = ("LLAMA_ARG_", "LLAMA_API_KEY", "HF_TOKEN", "TIGHTFIT_API_KEY")
_MOST_EXPORTED = 512

# Not set by the script; a default that its caller can change; typed in; or a command's output.
Openness = Literal["unset", "default", "prompted", "computed"]


class OpenValue(NamedTuple):
    """A variable whose value the script's text does not fix."""

    name: str
    position: int  # of its assignment
    how: Openness


class Variables:
    """Only what the script sets is known: our own environment is not the script's."""

    def __init__(self, ignore_case: bool = False) -> None:
        self._key = str.upper if ignore_case else str
        self._values: dict[str, list[str]] = {home: ["~"] for home in _HOMES}
        self._open: dict[str, OpenValue] = {}
        self._exported: set[str] = set()
        self._left = _ALLOWANCE
        self.last_open: OpenValue | None = None  # of those that were read

    def assign(
        self, name: str, words: Sequence[str], how: Openness | None = None, position: int = 0
    ) -> None:
        too_long = sum(len(word) + 1 for word in words) > _LONGEST
        self._values[key := self._key(name)] = [f"{UNKNOWN}${name}"] if too_long else list(words)
        self._open.pop(key, None)
        if how:
            self._open[key] = OpenValue(key, position, how)

    def restorer(self, name: str) -> Callable[[], None]:
        """Return a function that puts a variable back as it is now."""
        words, source = self._values.get(key := self._key(name)), self._open.get(key)
        if words is None:
            return partial(self.forget, name)
        how, position = (source.how, source.position) if source else (None, 0)
        return partial(self.assign, name, words, how, position)

    def forget(self, name: str) -> None:
        self._values.pop(self._key(name), None)
        self._open.pop(self._key(name), None)

    def export(self, name: str) -> None:
        if self._key(name).startswith(_FOR_THE_ENGINE) and len(self._exported) < _MOST_EXPORTED:
            self._exported.add(self._key(name))

    def words(self, name: str) -> list[str] | None:
        words = self._values.get(key := self._key(name))
        unset = OpenValue(key, 0, "unset") if words is None else None
        self.last_open = self._open.get(key) or unset or self.last_open
        if words is None or self._left < 0:
            return None
        self._left -= sum(len(word) + 1 for word in words)
        return list(words)

    def text(self, name: str) -> str | None:
        return None if (words := self.words(name)) is None else " ".join(words)

    @property
    def environment(self) -> dict[str, str]:
        return {name: " ".join(self._values[name]) for name in self._exported & self._values.keys()}

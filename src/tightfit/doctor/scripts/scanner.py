"""What the three shells' readers share: a place in the text, continued lines and branches."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from tightfit.doctor.scripts.conditions import Answers, Condition, Operand
from tightfit.doctor.scripts.invocation import UNKNOWN, Break, Statement
from tightfit.doctor.scripts.variables import Openness, Variables
from tightfit.errors import BadInput

_MARK = re.compile(r"([\\^`])([ \t]+#[^\n]*|[ \t]*)(?:\n|\Z)")
_CHANGE_FOLDER = ("cd", "pushd", "chdir", "set-location", "push-location")
_ABSOLUTE = re.compile(r"[/\\~]|\w:")
_ALONE = re.compile(rf"{UNKNOWN}(\$(env:)?\w+|%[^%]*%?)")  # a variable, and nothing beside it
_DEEPEST_CALL, _MOST_ROUNDS, _MOST_REREAD = 8, 32, 100_000
_compiled = cache(re.compile)


class Scanner(ABC):
    """It follows a script as its shell would, and collects the commands that it would run."""

    mark: str  # which continues a line in this shell
    shell: str
    ignores_case = True

    def __init__(self, text: str, folder: str = ".", answers: Answers | None = None) -> None:
        self.text, self.at, self.own_folder = text, 0, folder
        self.variables, self.answers = Variables(self.ignores_case), answers or Answers()
        self.stopped = ""  # by an exit, a return or the like, until its reach ends
        self.arguments: list[str] | None = None  # of a function; the script's own are open
        self.breaks: list[Break] = []
        self.on_return: list[list[Callable[[], object]]] = []  # for each call under way
        self._newlines = [match.start() for match in re.finditer("\n", text)]
        self._found: list[Statement] = []
        self._calls: tuple[int, ...] = ()
        self._taken, self._folder = True, ""

    @abstractmethod
    def read(self) -> None:
        """Read on from here, by at least one character."""

    def statements(self) -> list[Statement]:
        try:
            while self.at < len(self.text):
                self.read()
        except RecursionError:
            raise BadInput(
                f"The blocks around line {self.line} are nested too deeply. Give fewer of them."
            ) from None
        return self._found

    @property
    def follows(self) -> bool:
        """Whether it follows one way through the script, and not every branch."""
        return self.answers.given is not None

    @property
    def runs(self) -> bool:
        return self._taken and not self.stopped

    @property
    def condition(self) -> Condition:
        return Condition(
            self.answers, self.variables, (*self._calls, self.at), self.line, self.runs
        )

    @contextmanager
    def branch(self, taken: bool) -> Iterator[None]:
        before = self._taken
        self._taken = before and (taken or not self.follows)
        try:
            yield
        finally:
            self._taken = before

    def stop(self, how: str) -> None:
        if self.runs and self.follows:
            self.stopped = how

    def resume(self, *after: str) -> None:
        self.stopped = "" if self.stopped in after else self.stopped

    def call(self, position: int, arguments: list[str] | None, body: Callable[[], object]) -> None:
        """Read a function's body, and come back."""
        if self.runs and len(self._calls) < _DEEPEST_CALL and self.may_reread():
            before = self.at, self.arguments, self._calls
            self.at, self.arguments, self._calls = position, arguments, (*self._calls, self.at)
            self.on_return.append([])
            body()
            for restore in reversed(self.on_return.pop()):
                restore()
            self.answers.reread += abs(self.at - position)
            self.at, self.arguments, self._calls = before
            self.resume("return")

    def make_local(self, name: str) -> None:
        if self.on_return and self.runs:
            self.on_return[-1].append(self.variables.restorer(name))

    def loop(self, name: str, values: Sequence[str], body: Callable[[], object]) -> None:
        start, is_short = self.at, len(values) <= _MOST_ROUNDS and self.follows
        for index, value in enumerate(values if is_short else [f"{UNKNOWN}${name}"]):
            if index and not (self.runs and self.may_reread()):
                break
            self.answers.reread += self.at - start
            self.at, self.variables.last_open = start, None
            self.assign(name, [value])
            body()
            self.resume("continue")
        if self.at == start:
            with self.branch(False):
                body()
        self.resume("break")

    def may_reread(self) -> bool:
        return self.answers.reread < _MOST_REREAD

    def begin(self) -> Statement:
        self.breaks, self.variables.last_open = [], None
        return Statement(self.line)

    def run(self, found: Statement) -> None:
        if not (self.runs and found.words):
            self.answers.skipped |= bool(found.words)
        elif found.words[0].lower() in _CHANGE_FOLDER:
            self._folder = within(self._folder, found.words[-1])[:4096]
        else:
            found.environment = self.variables.environment | found.environment
            found.breaks, found.folder = list(self.breaks), self._folder
            self._found.append(found)

    def assign(self, name: str, words: Sequence[str], how: Openness | None = None) -> None:
        """Set a variable, which stays open if its value came from one that is."""
        source = self.variables.last_open
        is_copy = (
            source and source.how == "unset" and len(words) == 1 and _ALONE.fullmatch(words[0])
        )
        if source and (source.how == "prompted" or is_copy):
            how = how or source.how
        elif any(UNKNOWN in word for word in words):
            how = how or "computed"
        if self.runs:
            self.variables.assign(name, words, how or ("default" if source else None), self.at)

    def offer(self, name: str, options: Sequence[str]) -> None:
        """Let the user pick a variable's value."""
        self.assign(name, [f"{UNKNOWN}${name}"], "prompted")
        picked = self.operand(lambda: self.variables.text(name) or "")
        for option in options:
            self.condition.equals(picked, Operand(option))

    def operand(self, read: Callable[[], str]) -> Operand:
        self.variables.last_open = None
        return Operand(read(), self.variables.last_open)

    @property
    def line(self) -> int:
        return bisect_left(self._newlines, self.at) + 1

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := _compiled(pattern).match(self.text, self.at):
            self.at = match.end()
        return match

    def sees(self, pattern: str) -> bool:
        return _compiled(pattern).match(self.text, self.at) is not None

    def take_continuation(self) -> bool:
        """Also one that was only meant as such, which is noted."""
        match = _MARK.match(self.text, self.at)
        if not match or (match[1] != self.mark and not self.text[self.at - 1].isspace()):
            return False
        if match[1] != self.mark:
            why = f"{self.shell} continues a line with {self.mark}, not with {match[1]}"
            self.breaks.append((self.line, why))
        elif match[2] and self.text[match.end() : match.end() + 200].split("\n")[0].strip():
            follows = "a comment" if "#" in match[2] else "a space"
            self.breaks.append((self.line, f"{follows} follows the {self.mark}"))
        self.at = match.end()
        return True

    def take_bracketed(self, opening: str, closing: str) -> str:
        """Up to the bracket that closes one that has just been read."""
        start, depth = self.at, 1
        others = f"[^{re.escape(opening + closing)}]*"
        while depth and (found := self.take(f"{others}(.)")):
            depth += 1 if found[1] == opening else -1
        if depth:
            self.at = len(self.text)
        return self.text[start : self.at - (not depth)]


def within(folder: str, path: str) -> str:
    return path if not folder or _ABSOLUTE.match(path) else f"{folder}/{path}"

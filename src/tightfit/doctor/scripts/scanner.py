"""What the readers of the three shells share: a place in the text, and continued lines."""

import re
from collections.abc import Iterator

from tightfit.doctor.scripts.invocation import Break, Statement
from tightfit.doctor.scripts.variables import Variables

_MARK = re.compile(r"([\\^`])([ \t]+#[^\n]*|[ \t]*)(?:\n|\Z)")
_CHANGE_FOLDER = ("cd", "pushd", "chdir", "set-location")
_ABSOLUTE = re.compile(r"[/\\~]|\w:")


class Scanner:
    mark: str  # which continues a line in this shell
    shell: str
    ignores_case = True

    def __init__(self, text: str, folder: str = ".") -> None:
        self.text, self.at, self.own_folder = text, 0, folder
        self.variables = Variables(self.ignores_case)
        self._breaks: list[Break] = []
        self._counted, self._lines, self._folder = 0, 1, ""

    def statement(self) -> Statement:
        """Read the next, and at least one character. It has no words unless it runs something."""
        raise NotImplementedError

    def statements(self) -> Iterator[Statement]:
        while self.at < len(self.text):
            self._breaks = []
            found = self.statement()
            if found.words and found.words[0].lower() in _CHANGE_FOLDER:
                self._folder = within(self._folder, found.words[-1])[:4096]
            elif found.words:
                found.environment = self.variables.environment | found.environment
                found.breaks, found.folder = self._breaks, self._folder
                yield found

    @property
    def line(self) -> int:
        self._lines += self.text.count("\n", self._counted, self.at)
        self._counted = max(self.at, self._counted)
        return self._lines

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self.text, self.at):
            self.at = match.end()
        return match

    def sees(self, pattern: str) -> bool:
        return re.compile(pattern).match(self.text, self.at) is not None

    def take_continuation(self) -> bool:
        """Also one that was only meant as such, which is noted."""
        match = _MARK.match(self.text, self.at)
        if not match or (match[1] != self.mark and not self.text[self.at - 1].isspace()):
            return False
        if match[1] != self.mark:
            why = f"{self.shell} continues a line with {self.mark}, not with {match[1]}"
            self._breaks.append((self.line, why))
        elif match[2] and self.text[match.end() : match.end() + 200].split("\n")[0].strip():
            follows = "a comment" if "#" in match[2] else "a space"
            self._breaks.append((self.line, f"{follows} follows the {self.mark}"))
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

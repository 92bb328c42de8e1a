"""Windows batch files."""

import re

from tightfit.doctor.scripts.invocation import UNKNOWN, Statement
from tightfit.doctor.scripts.scanner import Scanner

_REFERENCE = re.compile(r"%%|%~dp0|%\*|%~?\d|%([^%\s\"]{1,99})%")
_DELAYED = re.compile(r"!(\w{1,99})!")
_SET = re.compile(r'(?i)set\s+(/[ap]\s+)?(?:"([^="]+)=(.*)"[^"]*|([^="]+)=(.*))', re.S)
_CONDITION = (
    r'(?i)if +(?:/i +)?(not +)?(?:defined +(\w+)|exist +(?:"[^"\n]*"|\S+)|errorlevel +\d+'
    r'|("[^"\n]*"|[^\s=]+) *== *("[^"\n]*"|[^\s(]+)'
    r'|(?:"[^"\n]*"|\S+) +(?:equ|neq|lss|leq|gtr|geq) +(?:"[^"\n]*"|\S+)) +'
)


class Batch(Scanner):
    mark, shell = "^", "a batch file"
    _delayed, _open_blocks = False, 0

    def statement(self) -> Statement:
        self._take_brackets(r"(?i)(?:[\s@&|()]|else\b)*")
        found = Statement(self.line)
        if self.take(r"(?i)(?:rem\b|:)[^\n]*"):
            return found
        condition = self.take(_CONDITION)
        self._take_brackets(r"[ (@]*")
        text = self._command()
        if text.lower().startswith("setlocal"):
            self._delayed = "enabledelayedexpansion" in text.lower()
        elif not (match := _SET.fullmatch(text)):
            found.words = split_windows(text)
        elif not condition or self._holds(condition):
            name, value = match[2] or match[4], match[3] or match[5] or ""
            asks = match[1] and not (match[1].lower().startswith("/a") and value.isdecimal())
            self.variables.assign(name, [f"{UNKNOWN}%{name}%" if asks else value])
            self.variables.export(name)
        return found

    def _take_brackets(self, pattern: str) -> None:
        for each in taken[0] if (taken := self.take(pattern)) else "":
            self._open_blocks = max(self._open_blocks + (each == "(") - (each == ")"), 0)

    def _holds(self, condition: re.Match[str]) -> bool:
        """What cannot be told from the script is taken to hold."""
        negated, name, left, right = condition.groups()
        if name:
            return bool(self.variables.text(name)) != bool(negated)
        if left:
            left, right = (re.sub(f"{UNKNOWN}%[^%]*%?", "", self._expand(x)) for x in (left, right))
            return (left.lower() == right.lower()) != bool(negated)
        return True

    def _command(self) -> str:
        """Up to the end of the line, or to an operator outside quotes."""
        parts = []
        while not self.sees(r"[\n&|)]|\Z" if self._open_blocks else r"[\n&|]|\Z"):
            if self.take_continuation():
                while self.sees(r"(?i)[ \t]*(?:rem\s|::)"):
                    self._breaks.append((self.line, "a comment stands among the continued lines"))
                    self.take(r"[^\n]*\n?")
            elif self.take(r'\d?(?:>>?|<)(?:&\d| *(?:"[^"\n]*"|[^\s)]*))'):
                continue
            elif piece := self.take(r'\^(.)|"[^"\n]*"?|[^\s"^&|<>)]+|.'):
                parts.append(piece[1] or piece[0])
        return self._expand("".join(parts))

    def _expand(self, text: str) -> str:
        text = _REFERENCE.sub(self._value, text)
        return _DELAYED.sub(self._value, text) if self._delayed else text

    def _value(self, match: re.Match[str]) -> str:
        fixed = {"%%": "%", "%*": "", "%~dp0": f"{self.own_folder}/", "%cd%": "."}
        if match[0].lower() in fixed:
            return fixed[match[0].lower()]
        value = self.variables.text(match[1]) if match[1] else None
        return f"{UNKNOWN}{match[0]}" if value is None else value


def split_windows(text: str) -> list[str]:
    """As a Windows program splits its command line: backslashes are special only before quotes."""
    words: list[str] = []
    quoted, between = False, True
    for token in re.findall(r'\\*"|\\+|\s+|[^\s"\\]+', text):
        if token.isspace() and not quoted:
            between = True
            continue
        if token.endswith('"'):
            pairs, escaped = divmod(len(token) - 1, 2)
            token, quoted = "\\" * pairs + '"' * escaped, quoted ^ (not escaped)
        if between:
            words.append("")
        words[-1], between = words[-1] + token, False
    return words

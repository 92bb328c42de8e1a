"""PowerShell."""

import re

from tightfit.doctor.scripts.batch import split_windows
from tightfit.doctor.scripts.invocation import UNKNOWN, Statement
from tightfit.doctor.scripts.scanner import Scanner

_SINGLE, _DOUBLE = "'\u2018-\u201b", '"\u201c-\u201e'  # typographic quotes count too
_NAME = r"(?i:(env:)|script:|global:)?(\w+)"
_ASSIGNMENT = rf"(?:\[[\w\[\]]+\] *)?\${_NAME}[ \t]*(\+?)=\s*"
_REDIRECTION = r"""[\d*]?>>?(?:&\d|[ \t]*(?:"[^"\n]*"|'[^'\n]*'|\S*))"""
_ATTRIBUTE = r"(?i)\[(?:Parameter|Validate\w+|Alias|CmdletBinding)\([^\n]{0,200}?\)\]"
_MEMBER = r"(?:\.\w+)*"
_DEEPEST = 16


class PowerShell(Scanner):
    mark, shell = "`", "PowerShell"
    _depth, _in_param = 0, False

    def statement(self) -> Statement:
        while between := self.take(rf"{_ATTRIBUTE}|[\s;&|{{}},]+|\. |(param\s*\()|(\))"):
            self._in_param = bool(between[1]) or (self._in_param and not between[2])
        found = Statement(self.line)
        if not (target := self.take(_ASSIGNMENT)):
            keeps_commas = not (self._in_param or self.sees("(?i)Start-Process"))
            found.words = _without_start_process(self._words(keeps_commas=keeps_commas))
            return found
        in_environment, name, appends = target.groups()
        if self.take(r"(?:\[\w+\])?@\{"):
            self._table(name)
            return found
        is_value = self.sees(rf"[-\d$@({_SINGLE}{_DOUBLE}]")
        is_array, words = self.sees(r"@\("), self._words()
        if not is_value and words[:1] != ["Join-Path"]:  # a command, whose output is assigned
            found.words, words = _without_start_process(words), [f"{UNKNOWN}${name}"]
        elif not is_array:
            words = _evaluated(words)
        else:  # arrays may be joined into one
            words = [word for word in words if word != "+"]
        before = (self.variables.words(name) or []) if appends else []
        self.variables.assign(name, before + words)
        if in_environment:
            self.variables.export(name)
        return found

    def _table(self, name: str) -> None:
        self.variables.forget(name)
        while key := self.take(r"""(?:[\s;]|#[^\n]*)*+["']?(\w+)["']?[ \t]*=[ \t]*"""):
            self.variables.assign(f"{name}.{key[1]}", _evaluated(self._words()))

    def _words(self, nested: bool = False, keeps_commas: bool = False) -> list[str]:
        """A program gets 3,1 as one word, where PowerShell's own commands get an array."""
        words: list[str] = []
        while not self.sees(r"\)|\Z" if nested else r"[\n;|{})]|&|\Z"):
            if keeps_commas and words and self.take(r",(?=\S)"):
                words[-1] += "," + " ".join(self._word())
            elif self.take(r",\s*"):
                if self._in_param and not nested:
                    break
            elif not (
                self.take_continuation()
                or self.take(rf"[^\S\n]+|(?s:<#.*?(?:#>|\Z))|#[^\n]*|{_REDIRECTION}|--%")
                or (nested and self.take(r"[\n;|{}&]"))
            ):
                words += self._word()
        return words

    def _word(self) -> list[str]:
        if bracket := self.take(r"@?\("):
            return self._bracketed(is_array=bracket[0] != "(")
        if whole := self.take(rf"[@$]{_NAME}({_MEMBER})(?=[\s,;)}}]|\Z)"):
            return self._value(whole[2] + whole[3])
        parts = []
        while not self.sees(r"[\s,;|{})&]|\Z"):
            if self.sees(r"`\s") and self.take_continuation():
                break
            if text := self.take(rf"[{_SINGLE}]((?:[^{_SINGLE}]|[{_SINGLE}]{{2}})*+)[{_SINGLE}]?"):
                parts.append(re.sub(rf"([{_SINGLE}])[{_SINGLE}]", r"\1", text[1]))
            elif self.take(f"[{_DOUBLE}]"):
                while not self.take(rf"[{_DOUBLE}](?![{_DOUBLE}])|\Z"):
                    doubled = self.take(f"[{_DOUBLE}]{{2}}")
                    parts.append('"' if doubled else self._piece(f"[^`${_DOUBLE}]+"))
            else:
                parts.append(self._piece(rf"[^\s,;|{{}})&`${_SINGLE}{_DOUBLE}]+"))
        return ["".join(parts)]

    def _bracketed(self, is_array: bool) -> list[str]:
        is_value = is_array or self.sees(rf"\s*(?:[-\d$@({_SINGLE}{_DOUBLE}]|Join-Path)")
        if not is_value or self._depth >= _DEEPEST:
            self.take_bracketed("(", ")")
            return [f"{UNKNOWN}(...)"]
        self._depth += 1
        words = self._words(nested=True)
        self._depth -= 1
        self.take(r"\)")
        return words if is_array else _evaluated(words)

    def _piece(self, plain: str) -> str:
        if name := self.take(rf"\$\(\${_NAME}({_MEMBER})\)"):
            return " ".join(self._value(name[2] + name[3]))
        if self.take(r"\$\("):
            self.take_bracketed("(", ")")
            return f"{UNKNOWN}$(...)"
        if name := self.take(rf"\$\{{{_NAME}\}}") or self.take(rf"\${_NAME}"):
            return " ".join(self._value(name[2]))
        text = self.take(rf"(?s)`(.)|{plain}|.")
        return (text[1] or text[0]) if text else ""

    def _value(self, name: str) -> list[str]:
        built_in = {"args": [], "null": [], "psscriptroot": [self.own_folder], "pwd": ["."]}
        if (words := self.variables.words(name)) is not None:
            return words
        return built_in.get(name.lower(), [f"{UNKNOWN}${name}"])


def _evaluated(words: list[str]) -> list[str]:
    """The two ways in which scripts put a path together; any other operator needs running."""
    if words[:1] == ["Join-Path"]:
        return ["/".join(word for word in words[1:] if word not in ("-Path", "-ChildPath"))]
    if len(words) > 1 and set(words[1::2]) == {"+"}:
        return ["".join(words[::2])]
    return [f"{UNKNOWN}(...)"] if words[1:2] in (["*"], ["/"], ["-"], ["-f"]) else words


def _without_start_process(words: list[str]) -> list[str]:
    """It joins its -ArgumentList with spaces, and the program splits that again."""
    if not words or words[0].lower() != "start-process":
        return words
    own = re.compile(r"(?i)-(Wait|NoNewWindow|PassThru|(W\w+(Style|Directory)|Verb|Redirect\w+))")
    rest, kept = iter(words[1:]), []
    for word in rest:
        if (option := own.fullmatch(word)) and option[2]:
            next(rest, None)
        elif not option and word.lower() not in ("-filepath", "-argumentlist", "-args"):
            kept.append(word)
    return kept[:1] + split_windows(" ".join(kept[1:]))

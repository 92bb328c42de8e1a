"""POSIX shells and bash."""

import math
import re

from tightfit.doctor.scripts.invocation import UNKNOWN, Statement
from tightfit.doctor.scripts.scanner import Scanner

_DECLARING = ("export", "declare", "local", "readonly", "typeset")
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "{", "}", "!")
_REDIRECTION = r"(?:\d|&)?(?:>>?|<<?<?)&?[ \t]*"
_HERE_DOCUMENT = r"""<<-?[ \t]*["']?(\w+)["']?"""
_REFERENCE = re.compile(r"(\w+|[@*])(\[[@*]\])?(?:(:?[-=?+])(.*))?", re.S)
# The usual ways to ask for the script's own folder, without their quotes and spaces.
_SELF = r"\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?"
_DIRNAME = rf"dirname(?:--)?(?:{_SELF}|\$\((?:realpath|readlink-f){_SELF}\))"
_OWN_FOLDER = re.compile(
    rf"{_DIRNAME}|cd(?:-P|--)*\$\({_DIRNAME}\)((?:/\.\.)*)"
    r"(?:&?>/dev/null(?:2>&1)?)?(?:&&|;)pwd(?:-P)?"
)
_DEEPEST = 8  # defaults within defaults


class Sh(Scanner):
    mark, shell, ignores_case = "\\", "a shell script", False
    _depth, _exports_all = 0, False

    def statement(self) -> Statement:
        self.take(r"[\s;&|()]*")
        found, declaring, skip_to = Statement(self.line), "", None
        while self._finds_word():
            if here := self.take(_HERE_DOCUMENT):
                skip_to = here[1]
            elif self.take(_REDIRECTION):
                self._word()
            elif not found.words and (name := self.take(r"([A-Za-z_]\w*)(\+?)=")):
                self._assignment(name[1], bool(name[2]), found)
            elif not found.words and (word := self.take(rf"({'|'.join(_DECLARING)})(?=\s)")):
                declaring = "export" if word[1] == "export" or self.sees(r" +-\w*x") else word[1]
            else:
                words = self._word()
                if declaring and (quoted := re.fullmatch(r"(?s)(\w+)=(.*)", " ".join(words))):
                    found.environment[quoted[1]] = quoted[2]
                elif declaring:
                    self.variables.export("".join(words) if declaring == "export" else "")
                elif found.words or (words and words[0] not in _KEYWORDS):
                    found.words += words
        if skip_to:
            self.take(rf"(?ms).*?(?:^[ \t]*{skip_to}$|\Z)")
        self._apply(found, exported=declaring == "export")
        return found

    def _apply(self, found: Statement, exported: bool) -> None:
        """Assignments before a command are for that command alone."""
        if found.words[:2] == ["set", "-a"]:
            self._exports_all = True
        for name in found.words[1:] if found.words[:1] == ["unset"] else ():
            self.variables.forget(name)
        for name, value in () if found.words else found.environment.items():
            self.variables.assign(name, [value])
            if exported or self._exports_all:
                self.variables.export(name)

    def _finds_word(self, ends: str = r"[\n;|()]|&(?!>)|\Z") -> bool:
        while self.take(r"[^\S\n]+|#[^\n]*") or self.take_continuation():
            pass
        return not self.sees(ends)

    def _assignment(self, name: str, appends: bool, found: Statement) -> None:
        before = (self.variables.words(name) or []) if appends else []
        if not self.take(r"\("):
            found.environment[name] = " ".join(before) + " ".join(self._word(splits=False))
            return
        while self._finds_word(r"\)|\Z"):
            if not self.take(r"[\n;&|(<>]"):
                before += self._word()
        self.variables.assign(name, before)

    def _word(self, splits: bool = True) -> list[str]:
        """What one word expands to, which may be none or several."""
        words: list[str | None] = [None]  # None until anything, even "", is added

        def add(parts: list[str]) -> None:
            if parts:
                words[-1:] = [(words[-1] or "") + parts[0], *parts[1:]]

        while not self.sees(r"[\s;&|()<>]|\Z"):
            if self.sees(r"\\\s") and self.take_continuation():
                continue
            if plain := self.take(r"""'([^']*)'?|\\(.?)|([^\s;&|()<>'"\\$`]+)"""):
                add([plain[1] or plain[2] or plain[3] or ""])
            elif self.take(r'"'):
                add([] if self.sees(r'\$(@|\{\w*\[?@\]?\})"') else [""])
                while not self.take(r'"|\Z'):
                    text = self.take(r'\\\n|\\([$`"\\])|([^"$`\\]+|\\)')
                    add([text[1] or text[2] or ""] if text else self._expansion())
            else:
                value = " ".join(self._expansion())
                for index, part in enumerate(re.split(r"\s+", value) if splits else [value]):
                    words += [None] * bool(index)
                    add([part] if part else [])
        return [word for word in words if word is not None]

    def _expansion(self) -> list[str]:
        if command := self.take(r"`([^`]*)`?"):  # `# like this` is a comment among continued lines
            return [] if command[1].lstrip().startswith("#") else [f"{UNKNOWN}`...`"]
        if product := self.take(r"\$\(\( *(\d{1,9}(?: *\* *\d{1,9}){0,3}) *\)\)"):
            return [str(math.prod(map(int, product[1].split("*"))))]
        if self.take(r"\$\("):
            inside = re.sub(r"""[\s"']""", "", self.take_bracketed("(", ")")[:200])
            if own := _OWN_FOLDER.fullmatch(inside):
                return [self.own_folder + (own[1] or "")]
            return ["." if inside == "pwd" else f"{UNKNOWN}$(...)"]
        if self.take(r"\$\{"):
            return self._value(self.take_bracketed("{", "}"))
        if name := self.take(r"\$([A-Za-z_]\w*|[\d@*])"):
            return self._value(name[1])
        self.at += 1
        return ["$"]

    def _value(self, reference: str) -> list[str]:
        if not (match := _REFERENCE.fullmatch(reference)):
            return [f"{UNKNOWN}${{...}}"]
        name, _, operator, other = match.groups("")
        words = [] if name in "@*" else self.variables.words(name)
        is_set = words is not None and (any(words) or not operator.startswith(":"))
        if operator.endswith("+") and not is_set:
            return []
        if operator.endswith("+") or (operator.endswith(("-", "=")) and not is_set):
            words = self._nested(other)
            if operator.endswith("="):
                self.variables.assign(name, words)
        return [f"{UNKNOWN}${name}"] if words is None else words

    def _nested(self, text: str) -> list[str]:
        if self._depth >= _DEEPEST:
            return [f"{UNKNOWN}${{...}}"]
        inner = Sh(text)
        inner.variables, inner._depth = self.variables, self._depth + 1
        parts = []
        while inner.at < len(text):
            between = inner.take(r"[\s;&|()<>]+")
            parts += [between[0]] if between else inner._word(splits=False)
        return ["".join(parts)]

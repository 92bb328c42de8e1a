"""How POSIX shells and bash turn text into words."""

import re
from fnmatch import fnmatchcase

from tightfit.doctor.scripts.conditions import arithmetic
from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.doctor.scripts.scanner import Scanner

_REFERENCE = re.compile(
    r"(#(?=\w))?(\w+|[@*#])(?:\[([^\]]{1,99})\])?(?:(:?[-=?+]|##?|%%?|,,|\^\^)(.*))?", re.S
)
# The usual ways to ask for the script's own folder, without their quotes and spaces.
_SELF = r"\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?"
_DIRNAME = rf"dirname(?:--)?(?:{_SELF}|\$\((?:realpath|readlink-f){_SELF}\))"
_OWN_FOLDER = re.compile(
    rf"{_DIRNAME}|(?:CDPATH=)?cd(?:-P|--)*\$\({_DIRNAME}\)((?:/\.\.)*)"
    r"(?:&?>/dev/null(?:2>&1)?)?(?:&&|;)pwd(?:-P)?"
)
# Commands that print another name of the same file.
_SAME_FILE = re.compile(
    r"""\s*(?:realpath|readlink -[fe]|command -v|which)(?: --)? +("[^"]*"|[^\s"|;&-]\S*)\s*"""
    r"|\s*cd +(\S+) *&& *pwd\s*"
)
_DEEPEST = 8  # defaults within defaults


class ShWords(Scanner):
    mark, shell, ignores_case = "\\", "a shell script", False
    _depth = 0

    def word(self, splits: bool = True) -> list[str]:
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
            elif guarded := self.take(r'\$\{(\w+)\[@\]:?\+"\$\{\1\[@\]\}"\}'):  # for `set -u`
                add(self.variables.words(guarded[1]) or [])
            elif escaped := self.take(r"\$'((?:[^'\\]|\\.)*)'"):
                add([f"{UNKNOWN}$'...'" if "\\" in escaped[1] else escaped[1]])
            elif self.take(r'"'):
                add([] if self.sees(r'\$(@|\{\w*\[?@\]?(\}|\+[^\n]*?\}))"') else [""])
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
        if self.take(r"\$\("):
            return [self._output(self.take_bracketed("(", ")"))]
        if self.take(r"\$\{"):
            return self._value(self.take_bracketed("{", "}"))
        if name := self.take(r"\$([A-Za-z_]\w*|[\d@*#?!$])"):
            return self._value(name[1])
        self.at += 1
        return ["$"]

    def _output(self, command: str) -> str:
        if len(command) > 400:
            return f"{UNKNOWN}$(...)"
        if command[:1] + command[-1:] == "()":
            number = arithmetic(self._nested(command[1:-1])[0], self.variables)
            return f"{UNKNOWN}$((...))" if number is None else str(number)
        bare = re.sub(r"""[\s"']""", "", command)
        if own := _OWN_FOLDER.fullmatch(bare):
            return self.own_folder + (own[1] or "")
        if same := _SAME_FILE.fullmatch(command):
            return self._nested(same[1] or same[2])[0]
        return "." if bare == "pwd" else f"{UNKNOWN}$(...)"

    def _value(self, reference: str) -> list[str]:
        if not (match := _REFERENCE.fullmatch(reference)):
            return [f"{UNKNOWN}${{...}}"]
        counted, name, index, operator, other = match.groups("")
        words = self._variable(name, index)
        if counted:
            is_known = index == "@" and words is not None and UNKNOWN not in "".join(words)
            return [str(len(words or ())) if is_known else f"{UNKNOWN}${{#{name}}}"]
        is_set = words is not None and (any(words) if operator[:1] == ":" else bool(words))
        if operator.endswith("+") and not is_set:
            return []
        if operator.endswith("+") or (operator.endswith(("-", "=")) and not is_set):
            source, words = self.variables.last_open, self._nested(other)
            self.variables.last_open = source or self.variables.last_open
            if operator.endswith("="):
                self.assign(name, words)
        elif words and operator[:1] in ("#", "%", ",", "^"):
            return [_edited(word, operator, self._nested(other)[0]) for word in words]
        return [f"{UNKNOWN}${name}"] if words is None else words

    def _variable(self, name: str, index: str) -> list[str] | None:
        arguments = self.arguments
        if name in "@*":
            return list(arguments or ())
        if name == "#":
            return [self.variables.text("#") or "0" if arguments is None else str(len(arguments))]
        if name.isdecimal() and name != "0" and arguments is not None:
            return arguments[int(name[:9]) - 1 : int(name[:9])] or [""]
        words = self.variables.words(name)
        if index in ("@", "*") or words is None:
            return [" ".join(words)] if index == "*" and words else words
        at = arithmetic(self._nested(index)[0], self.variables) if index else 0
        if at is None or UNKNOWN in "".join(words[:at]):
            return [f"{UNKNOWN}${{{name}[...]}}"]
        return words[at:][:1]

    def _nested(self, text: str) -> list[str]:
        """Expand the text within braces or brackets. Only an array gives several words."""
        if self._depth >= _DEEPEST:
            return [f"{UNKNOWN}${{...}}"]
        inner = type(self)(text, self.own_folder)
        inner.variables, inner.arguments = self.variables, self.arguments
        inner._depth, inner.stopped = self._depth + 1, "" if self.runs else "skipped"
        if re.fullmatch(r'"\$\{\w+\[@\]\}"', text):
            return inner.word() or [""]
        parts = []
        while inner.at < len(text):
            between = inner.take(r"[\s;&|()<>]+")
            parts += [between[0]] if between else inner.word(splits=False)
        return ["".join(parts)]


def _edited(word: str, operator: str, pattern: str) -> str:
    """Change a word's case, or cut a pattern off its start or its end."""
    if operator in (",,", "^^"):
        return word.lower() if operator == ",," else word.upper()
    if UNKNOWN in word + pattern or len(word) > 400 or len(pattern) > 100:
        return f"{UNKNOWN}${{...}}"
    for length in sorted(range(len(word) + 1), reverse=len(operator) == 2):
        cut = length if operator[0] == "#" else len(word) - length
        gone, kept = (word[:cut], word[cut:])[:: 1 if operator[0] == "#" else -1]
        if fnmatchcase(gone, pattern):
            return kept
    return word

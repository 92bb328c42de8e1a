"""Windows batch files."""

import re

from tightfit.doctor.scripts.conditions import Answers, Operand, arithmetic
from tightfit.doctor.scripts.invocation import UNKNOWN, Statement
from tightfit.doctor.scripts.scanner import Scanner
from tightfit.doctor.scripts.variables import OpenValue

_REFERENCE = re.compile(r"(?i)%%(~[a-z]*?)?([a-z]\b)?|%~dp0|%\*|%(~[a-z]*)?(\d)|%([^%\s\"]{1,99})%")
_DELAYED = re.compile(r"!([^!\s\"]{1,99})!")
_SET = re.compile(r'(?i)set\s+(?:/([ap])\s*)?(?:"([^="]+)=(.*)"[^"]*|([^="]+)=(.*))', re.S)
_OPERAND = r'((?:"[^"\n]*"|[^\s="])+)'
_IF = (
    rf"(?i)if +(/i +)?(not +)?(?:(defined|exist|errorlevel) +{_OPERAND}"
    rf"|{_OPERAND}(?: *== *| +(equ|neq|lss|leq|gtr|geq) +){_OPERAND}) *"
)
_FOR = r"(?i)for +[^\n]*?%%([a-z]) +in *\((?s:(.{0,2000}?))\) *do +"
_LABEL = re.compile(r"(?m)^[ \t]*:([^\s:]+)")
_ORDERS = {"lss": "lt", "leq": "le", "gtr": "gt", "geq": "ge"}
_KEEPS_ERRORLEVEL = re.compile(r"(?i)echo\W?.*|cls|title|goto|pause")


class Batch(Scanner):
    mark, shell = "^", "a batch file"

    def __init__(self, text: str, folder: str = ".", answers: Answers | None = None) -> None:
        super().__init__(text, folder, answers)
        labels = reversed(list(_LABEL.finditer(text)))
        self._labels = {label[1].lower(): label.start() for label in labels}
        self._delayed, self._open_blocks, self._target = False, 0, ""
        self._loops: set[str] = set()
        # cmd fills in %NAME% before it runs a line or a block, so these count until its end.
        self._earlier: dict[str, tuple[str | None, OpenValue | None]] = {}

    def read(self) -> None:
        """Read to the end, or to the end of a subroutine. A loop is followed once."""
        visited: set[str] = set()
        while self.at < len(self.text) and self.stopped not in ("exit", "return", "goto"):
            self._earlier = {}
            self._line()
            self.take(r"[\s&|)]*")
            if self.stopped == "goto" and self._target in self._labels.keys() - visited:
                visited.add(self._target)
                self.answers.reread += max(self.at - self._labels[self._target], 0)
                self.at, self.stopped = (
                    self._labels[self._target],
                    "" if self.may_reread() else "exit",
                )
        if self.arguments is None:
            self.at = len(self.text)

    def _line(self) -> None:
        self._command()
        while joint := self.take(r"[ \t]*(&&?|\|\|?)"):
            succeeded = len(joint[1]) == 2 and self.condition.either(True)
            with self.branch(len(joint[1]) == 1 or succeeded == (joint[1] == "&&")):
                self._command()

    def _command(self) -> None:
        self.take(r"(?:[^\S\n]|@)*")
        if self.take(r"(?i)(?:rem\b|:)[^\n]*"):
            return
        if self.take(r"\("):
            self._open_blocks += 1
            while self.take(r"[\s&|]*") and not self.take(r"\)|\Z"):
                self._line()
            self._open_blocks -= 1
        elif test := self.take(_IF):
            holds = self._holds(test)
            with self.branch(holds):
                self._line()
            if self.take(r"(?i)[ \t]*else\b"):
                with self.branch(not holds):
                    self._line()
        elif header := self.take(_FOR):
            is_plain = re.match(r"(?i)for +%", header[0]) and not re.search(r"[*?]", header[2])
            values = re.findall(r'"[^"]*"|[^\s,;]+', self._expand(header[2]))
            self._loops.add(header[1])
            self.loop(
                f"%{header[1]}", values if is_plain else [f"{UNKNOWN}%%{header[1]}"], self._line
            )
            self._loops.discard(header[1])
        else:
            found = self.begin()
            self._execute(found, self._expand(self._text()))

    def _holds(self, test: re.Match[str]) -> bool:
        fold, negated, kind, subject, left, sign, right = test.groups("")
        condition, kind, sign = self.condition, kind.lower(), sign.lower()
        if kind == "defined":
            holds = condition.is_filled(self.operand(lambda: self.variables.text(subject) or ""))
        elif kind == "exist":
            holds = condition.either(True)
        elif kind:
            level = self.operand(lambda: self.variables.text("errorlevel") or "0")
            holds = condition.compares(level, "ge", Operand(subject))
        elif sign in _ORDERS:
            holds = condition.compares(self._operand(left), _ORDERS[sign], self._operand(right))
        else:
            sides = self._operand(left), self._operand(right)
            holds = condition.equals(*sides, fold=bool(fold)) != (sign == "neq")
        return holds != bool(negated)

    def _operand(self, text: str) -> Operand:
        return self.operand(lambda: self._expand(text).strip('"[]'))

    def _execute(self, found: Statement, text: str) -> None:
        if setting := _SET.fullmatch(text):
            self._set(
                (setting[1] or "").lower(), setting[2] or setting[4], setting[3] or setting[5] or ""
            )
            return
        found.words = split_windows(text)
        name, *rest = [word.lower() for word in found.words] or [""]
        if name == "setlocal":
            self._delayed = "enabledelayedexpansion" in rest or (self._delayed and not rest)
        elif name == "choice":
            keys = re.search(r"(?i)/c[: ] *(\w+)", text)
            self.offer("errorlevel", [str(at + 1) for at in range(len(keys[1]) if keys else 2)])
        elif jump := re.match(r"(?i)goto[ :]+(\S+)", text):
            self._goto(jump[1].lower())
        elif name == "exit":
            self.answers.skipped = True
            self.stop("return" if "/b" in rest else "exit")
        elif name == "call" and rest and rest[0][:1] == ":" and rest[0][1:] in self._labels:
            outer = self._open_blocks, self._earlier
            self._open_blocks, arguments = 0, re.findall(r'(?:"[^"]*"|[^\s,;="])+', text)[2:]
            if self.follows:
                self.call(self._labels[rest[0][1:]], arguments, self.read)
            self._open_blocks, self._earlier = outer
        elif name == "shift":
            self.arguments = self.arguments and self.arguments[self.runs :]
        else:
            self.run(found)
            if name and not _KEEPS_ERRORLEVEL.fullmatch(name):
                self.assign("errorlevel", ["0"], "default")

    def _goto(self, label: str) -> None:
        self.answers.skipped = True
        if UNKNOWN in label:  # the user's answer is a part of the label
            start = label.partition(UNKNOWN)[0]
            picked = Operand(label.removeprefix(start), self.variables.last_open)
            fitting = [each for each in reversed(self._labels) if each.startswith(start)]
            taken = [x for x in fitting if self.condition.equals(picked, Operand(x[len(start) :]))]
            label = taken[0] if taken else label
        if self.runs:
            self._target = label
        self.stop("return" if label == "eof" else "goto")

    def _set(self, switch: str, name: str, value: str) -> None:
        if not self.runs:
            return
        source, unknown = self.variables.last_open, f"{UNKNOWN}%{name}%"
        if switch == "a":
            name, sign = re.split(r"(?=[-+*/]$|$)", name.strip(), maxsplit=1)
            number = arithmetic(f"{name}{sign}({value})" if sign else value, self.variables)
            name, value = name.strip(), unknown if number is None else str(number)
        self.variables.last_open = None
        before = self.variables.text(name), self.variables.last_open
        self._earlier.setdefault(name.upper(), before)
        self.variables.last_open = source
        self.assign(
            name, [unknown if switch == "p" else value], "prompted" if switch == "p" else None
        )
        self.variables.export(name)

    def _text(self) -> str:
        """Read up to the end of the line, or to an operator outside quotes."""
        parts = []
        while not self.sees(r"[\n&|)]|\Z" if self._open_blocks else r"[\n&|]|\Z"):
            if self.take_continuation():
                while self.sees(r"(?i)[ \t]*(?:rem\s|::)"):
                    self.breaks.append((self.line, "a comment stands among the continued lines"))
                    self.take(r"[^\n]*\n?")
            elif self.take(r'(?:(?<!\S)\d)?(?:>>?|<)(?:&\d| *(?:"[^"\n]*"|[^\s)&|]*))'):
                continue
            elif piece := self.take(r'\^(.)|"[^"\n]*"?|[^\s"^&|<>)]+|.'):
                parts.append(piece[1] or piece[0])
        return "".join(parts)

    def _expand(self, text: str) -> str:
        text = _REFERENCE.sub(self._value, text)
        if self._delayed:
            return _DELAYED.sub(lambda match: self._variable(match[1], match[0], early=False), text)
        return text

    def _value(self, match: re.Match[str]) -> str:
        loop_edit, loop, edit, number, name = match.groups("")
        if loop in self._loops:
            return _modified(self.variables.text(f"%{loop}") or "", loop_edit, match[0])
        if match[0].startswith("%%"):
            return match[0][1:]
        if number and number != "0" and self.arguments is not None:
            return _modified("".join(self.arguments[int(number) - 1 : int(number)]), edit, match[0])
        fixed = {"%*": " ".join(self.arguments or ()), "%~dp0": f"{self.own_folder}/", "%cd%": "."}
        if match[0].lower() in fixed:
            return fixed[match[0].lower()]
        return self._variable(name or number, match[0], early=True)

    def _variable(self, reference: str, written: str, early: bool) -> str:
        name, _, edit = reference.partition(":")
        if early and name.upper() in self._earlier:
            value, source = self._earlier[name.upper()]
            self.variables.last_open = source or self.variables.last_open
        else:
            value = self.variables.text(name)
        if value is None or (edit and UNKNOWN in value):
            return f"{UNKNOWN}{written}"
        if part := re.fullmatch(r"~(-?\d{1,5})(?:,(-?\d{1,5}))?", edit):
            return value[int(part[1]) :][: int(part[2]) if part[2] else None]
        old, _, new = edit.partition("=")
        return re.sub(f"(?i){re.escape(old)}", lambda _: new, value) if old else value


def _modified(value: str, edit: str, written: str) -> str:
    """Of the modifiers in the likes of %~f1, only those that keep the file are followed."""
    if not edit:
        return value
    return value.strip('"') if edit.lower() in ("~", "~f") else f"{UNKNOWN}{written}"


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

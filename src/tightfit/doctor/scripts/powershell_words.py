"""How PowerShell reads expressions, and the words of a command."""

import re
from abc import abstractmethod
from dataclasses import replace

from tightfit.doctor.scripts.conditions import ORDERS, Answers, Operand
from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.doctor.scripts.powershell_values import (
    UNTOLD,
    Held,
    cast,
    joined,
    member,
    operated,
    truth,
)
from tightfit.doctor.scripts.scanner import Scanner
from tightfit.doctor.scripts.variables import Openness

SINGLE, DOUBLE = "'\u2018-\u201b", '"\u201c-\u201e'  # typographic quotes count too
NAME = r"(?i:(env:)|script:|global:)?(\w+)"
SPACE = r"(?:\s|`\n|(?s:<#.*?(?:#>|\Z))|#[^\n]*)*+"
TYPE = r"\[([\w.]+(?:\[[\w.]*\])?)\]"
_GAP = r"(?:[^\S\n]|`\n)*+"
_REDIRECTION = r"""[\d*]?>>?(?:&\d|[ \t]*(?:"[^"\n]*"|'[^'\n]*'|[^\s;)}]*))"""
_LEVELS = (  # from the loosest operator to the tightest
    *(r"-(?:and|or)\b", r"-(?!and\b|or\b|f\b)[a-z]+\b", r"\+(?![+=])|-(?![a-z=-])"),
    *(r"[*/%](?![=>])", r"-f\b"),
)
_UNITS = {"": 1, "kb": 2**10, "mb": 2**20, "gb": 2**30}
_ESCAPES = {"`n": "\n", "`t": "\t", "`r": ""}
_DEEPEST = 12


class PowerShellWords(Scanner):
    mark, shell = "`", "PowerShell"

    def __init__(self, text: str, folder: str = ".", answers: Answers | None = None) -> None:
        super().__init__(text, folder, answers)
        self._held: dict[str, Held] = {}
        self._depth = 0

    @abstractmethod
    def block(self) -> Held:
        """Read statements up to a closing bracket, and return their output."""

    def store(self, name: str, value: Held, how: Openness | None = None) -> None:
        if self.runs:
            self.variables.last_open = value.source
            self.assign(name, [f"{UNKNOWN}${name}"] if value == UNTOLD else value.words, how)
            self._held[name.lower()] = value

    def make_local(self, name: str) -> None:
        super().make_local(name)
        if self.on_return and self.runs:
            before = {name.lower(): self._held.get(name.lower(), Held())}
            self.on_return[-1].append(lambda: self._held.update(before))

    def variable(self, name: str, in_environment: bool = False) -> Held:
        self.variables.last_open = None
        if (words := self.variables.words(name)) is not None:
            held = self._held.get(name.lower(), Held())
            return replace(held, words=words, source=self.variables.last_open)
        own = Held([f"{self.own_folder}/script"])
        built_in = {
            **{"args": Held(self.arguments or (), "array"), "null": Held(), "pwd": Held(["."])},
            **{"true": truth(True), "false": truth(False), "pscommandpath": own},
            "psscriptroot": Held([self.own_folder]),
            "myinvocation": Held(table={"mycommand": Held(table={"path": own, "definition": own})}),
        }
        unknown = f"{UNKNOWN}${'env:' * in_environment}{name}"
        return built_in.get(name.lower()) or Held([unknown], source=self.variables.last_open)

    def holds(self, value: Held) -> bool:
        if value.kind == "array":
            return bool(value.words)
        if value.kind == "text" or UNKNOWN in value.text:
            return bool(value.table) or self.condition.is_filled(value.operand)
        usually = value.text not in ("False", "0")
        return self.condition.either(usually, guessed=False) if value.source else usually

    def expression(self, level: int = 0, commas: bool = True) -> Held:
        if level == len(_LEVELS):
            values = [self._unary()]
            while commas and self.take(rf"{_GAP},{SPACE}"):
                values.append(self._unary())
            return joined(values) if len(values) > 1 else values[0]
        left = self.expression(level + 1, commas)
        while operator := self.take(rf"(?i){_GAP}({_LEVELS[level]}){SPACE}"):
            if level:
                left = self._applied(left, operator[1].lower(), self.expression(level + 1, commas))
                continue
            holds = self.holds(left)
            is_decided = holds == (operator[1].lower() == "-or")
            with self.branch(not is_decided):
                right = self.holds(self.expression(1, commas))
            left = truth(holds if is_decided else right)
        return left

    def _applied(self, left: Held, sign: str, right: Held) -> Held:
        test, name = self.condition, sign[1:]
        if name in ("eq", "ne", "like", "notlike"):
            if right.kind == "truth":
                same = self.holds(left) == (right.text == "True")
            else:
                same = test.equals(left.operand, right.operand, fold=True, glob="like" in name)
            return truth(same != name.startswith("n"))
        if name in ("in", "notin", "contains", "notcontains"):
            item, among = (left, right) if name.endswith("in") else (right, left)
            found = [test.equals(item.operand, Operand(x), fold=True) for x in among.words[:99]]
            return truth(any(found) != name.startswith("n"))
        if name in ("match", "notmatch"):
            return truth(test.either(True) == (name == "match"))
        if name in ORDERS:
            return truth(test.compares(left.operand, name, right.operand))
        return operated(left, sign, right)

    def _unary(self) -> Held:
        if self.take(rf"(?i)(?:-not\b|!){_GAP}"):
            return truth(not self.holds(self._unary()))
        if static := self.take(rf"{TYPE}::(\w+)"):
            inside = self._bracketed("(") if self.sees(r"\(") else UNTOLD
            if static[2].lower().startswith("isnullor"):
                return truth(not self.condition.is_filled(inside.operand))
            if static[2].lower() == "getenvironmentvariable" and inside.text.isidentifier():
                return self.variable(inside.text, in_environment=True)
            known = {"new": Held((), "array") if "list" in static[1].lower() else UNTOLD}
            known |= {"combine": Held(["/".join(inside.words)]), "getfullpath": inside}
            return self._members(known.get(static[2].lower(), UNTOLD))
        if kind := self.take(rf"{TYPE}{_GAP}"):
            return cast(self._unary(), kind[1].lower())
        if number := self.take(r"(?i)(-?\d{1,18})([kmg]b)?(?![\w.])"):
            return Held([str(int(number[1]) * _UNITS[(number[2] or "").lower()])], "number")
        if fraction := self.take(r"(-?\d*\.\d+?)0*\b"):
            return Held([fraction[1].removesuffix(".0")], "number")
        self.take(r",[ \t]*")
        return self._members(self._primary())

    def _primary(self) -> Held:
        if self.take(r"@\{"):
            return self._table()
        if bracket := self.take(r"(?=([@$]?\())[@$]?"):
            return self._bracketed(bracket[1])
        if here := self.take(r"""@(["'])[ \t]*\n(?s:.*?)(?:\n\1@|\Z)"""):
            return Held([here[0][3:-3]]) if "$" not in here[0] else UNTOLD
        if name := self.take(rf"\$\{{{NAME}\}}") or self.take(rf"\${NAME}"):
            return self.variable(name[2], bool(name[1]))
        if self.take(r"\{"):
            self.block()
        return self._string() or UNTOLD

    def _members(self, value: Held) -> Held:
        while step := self.take(r"\.(\w+)|\.(?=\$)|\["):
            if step[1]:
                arguments = self._bracketed("(") if self.sees(r"\(") else Held()
                found = None if arguments.words else member(value, step[1].lower())
                named = UNKNOWN in value.text[:1] and "." not in value.text
                value = found or (Held([f"{value.text}.{step[1]}"]) if named else UNTOLD)
                continue
            key = self.expression() if step[0] == "[" else self._primary()
            self.take(r"\]" if step[0] == "[" else "")
            if value.kind == "array" and re.fullmatch(r"-?\d{1,9}", key.text):
                value = Held(value.words[int(key.text) :][:1])
                continue
            test = self.condition
            found_in = [
                x for k, x in value.table.items() if test.equals(key.operand, Operand(k), True)
            ]
            value = found_in[0] if found_in else UNTOLD
        return value

    def _bracketed(self, bracket: str) -> Held:
        self.take(r"\(")
        if self._depth >= _DEEPEST:
            self.take_bracketed("(", ")")
            return UNTOLD
        self._depth += 1
        breaks, value = self.breaks, self.block()
        self._depth, self.breaks = self._depth - 1, breaks
        return replace(value, kind="array") if bracket == "@(" else value

    def _table(self) -> Held:
        table = {}
        while key := self.take(rf"""(?:;|{SPACE})*+["']?([\w.-]+)["']?[ \t]*={SPACE}"""):
            table[key[1].lower()] = self.value()
        self.take(rf"(?:;|{SPACE})*+\}}?")
        return Held(table=table)

    @abstractmethod
    def value(self) -> Held:
        """Read one statement, and return its output."""

    def words(self) -> list[str]:
        """A program gets 3,1 as one word, where PowerShell's own commands get an array."""
        words: list[str] = []
        while not self.sees(r"[\n;|})&]|\Z"):
            is_own = bool(words) and words[0].lower() == "start-process"
            if words and not is_own and self.take(r",(?=\S)"):
                words[-1] += "," + " ".join(self._word())
            elif not (
                self.take_continuation()
                or self.take(rf",\s*|[^\S\n]+|(?s:<#.*?(?:#>|\Z))|#[^\n]*|{_REDIRECTION}|--%")
            ):
                words += self._word()
        return words

    def _word(self) -> list[str]:
        if splat := self.take(rf"@{NAME}"):
            value = self.variable(splat[2])
            named = (
                [f"-{key}", *(() if each.kind == "truth" else each.words)]
                for key, each in value.table.items()
            )
            return [*value.words, *(word for each in named for word in each)]
        if self.sees(rf"@?[({{]|\$\(|\${NAME}(?:[\s,;)}}\[]|\.\w|\Z)"):
            value = self._members(self._primary())
            if not self.sees(r"[/\\]"):
                return list(value.words)
            return [value.text + "".join(self._word())]
        if text := self._string():
            return list(text.words)
        parts = []
        while not self.sees(r"[\s,;|{}()&]|\Z"):
            if self.sees(r"`\s") and self.take_continuation():
                break
            text = self._string()
            parts.append(
                text.text if text else self._piece(rf"[^\s,;|{{}}()&`${SINGLE}{DOUBLE}]+").text
            )
        return ["".join(parts)]

    def _string(self) -> Held | None:
        if text := self.take(rf"[{SINGLE}]((?:[^{SINGLE}]|[{SINGLE}]{{2}})*+)[{SINGLE}]?"):
            return Held([re.sub(rf"([{SINGLE}])[{SINGLE}]", r"\1", text[1])])
        if not self.take(f"[{DOUBLE}]"):
            return None
        parts = []
        while not self.take(rf"[{DOUBLE}](?![{DOUBLE}])|\Z"):
            doubled = self.take(f"[{DOUBLE}]{{2}}")
            parts.append(Held(['"']) if doubled else self._piece(f"[^`${DOUBLE}]+"))
        source = parts[0].source if len(parts) == 1 else None
        return Held(["".join(part.text for part in parts)], source=source)

    def _piece(self, plain: str) -> Held:
        if self.sees(rf"\$\(|\$\{{{NAME}\}}|\$\w"):
            return self._primary()
        text = self.take(rf"(?s)`(.)|{plain}|.")
        return Held([_ESCAPES.get(text[0], text[1] or text[0]) if text else ""])

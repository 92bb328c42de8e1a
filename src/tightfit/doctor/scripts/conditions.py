"""Decide a script's conditions, and note those that its text leaves open."""

import ast
import operator
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.doctor.scripts.variables import OpenValue, Variables

OTHER = "\0"  # the answer that equals nothing, and that turns a plain condition round
ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: lambda a, b: int(a / b), ast.Mod: operator.mod},
}
_MOST_OPTIONS = 40


class Operand(NamedTuple):
    text: str
    source: OpenValue | None = None

    @property
    def by_default(self) -> str | None:
        """Its text when the script is started plainly, if that can be told."""
        if self.source and self.source.how == "unset":
            return re.sub(rf"{UNKNOWN}(\$(env:)?\w+|%[^%]*%?)", "", self.text)
        return None if UNKNOWN in self.text else self.text

    @property
    def is_fixed(self) -> bool:
        return self.source is None and UNKNOWN not in self.text


@dataclass
class Question:
    line: int
    guessed: bool  # not even its default answer is known
    prompted: bool = False
    options: list[str] = field(default_factory=list)  # what a value is compared with


@dataclass
class Answers:
    """The way that one reading takes. Without `given`, it takes every branch in turn."""

    given: Mapping[Hashable, str] | None = None
    asked: dict[Hashable, Question] = field(default_factory=dict)
    reread: int = 0  # characters, for calls and loops
    skipped: bool = False  # some part of the script


@dataclass(frozen=True)
class Condition:
    """The tests that can be made at one place in a script."""

    answers: Answers
    variables: Variables
    place: Hashable
    line: int
    counts: bool  # it is not in a branch that is skipped

    def either(self, usually: bool, guessed: bool = True) -> bool:
        return usually != (self._ask(self.place, Question(self.line, guessed)) == OTHER)

    def is_filled(self, operand: Operand) -> bool:
        text, source = operand.by_default, operand.source
        if operand.is_fixed:
            return text != ""
        filled = self.either(text != "", guessed=text is None)
        if filled and source and text == "" and self.counts:
            self.variables.assign(source.name, [f"{UNKNOWN}${source.name}"], "computed")
        return filled

    def equals(self, left: Operand, right: Operand, fold: bool = False, glob: bool = False) -> bool:
        def same(text: str, other: str) -> bool:
            text, other = (text.lower(), other.lower()) if fold else (text, other)
            return fnmatchcase(text, other[:200]) if glob else text == other

        if left.is_fixed and right.is_fixed:
            return same(left.text, right.text)
        left, right = (right, left) if left.is_fixed else (left, right)
        text, source = left.by_default, left.source
        if not right.is_fixed:
            known = text is not None and right.by_default is not None
            return self.either(known and same(text or "", right.by_default or ""), not known)
        if not right.text:
            return not self.is_filled(left)
        prompted = source is not None and source.how == "prompted"
        question = Question(self.line, text is None or prompted, prompted)
        # Copies of an unknown value, such as a function's arguments, share one answer.
        is_copy = not prompted and re.fullmatch(rf"{UNKNOWN}\$\w+", left.text)
        answer = self._ask(
            left.text.upper() if is_copy else source or left.text, question, right.text
        )
        if answer is None:
            return text is not None and same(text, right.text)
        if answer == right.text and source and self.counts and not re.search(r"[*?[]", answer):
            self.variables.assign(source.name, [answer])
        return answer == right.text or (answer != OTHER and same(answer, right.text))

    def compares(self, left: Operand, order: str, right: Operand) -> bool:
        """`order` is one of `ORDERS`."""
        with suppress(ValueError):
            holds = bool(ORDERS[order](*(float(each.by_default or "") for each in (left, right))))
            is_answered = left.source in (self.answers.given or ())
            if right.is_fixed and (left.is_fixed or is_answered):
                return holds
            return self.either(holds, guessed=False)
        return self.either(False)

    def _ask(self, key: Hashable, question: Question, option: str | None = None) -> str | None:
        if self.counts:
            options = self.answers.asked.setdefault(key, question).options
            options += [option] if option and option not in options[:_MOST_OPTIONS] else []
            del options[_MOST_OPTIONS + 1 :]
        return (self.answers.given or {}).get(key)


def arithmetic(text: str, variables: Variables) -> int | None:
    """Work out whole numbers and variables with + - * / %. Anything else gives None."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return int((variables.text(name) or "")[:20])
            case ast.UnaryOp(ast.USub(), inner):
                return -value(inner)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
                return _OPERATIONS[type(sign)](value(left), value(right))
        raise ValueError

    if len(text) < 200 and re.fullmatch(r"(?:\b\d+\b|\b[A-Za-z_]\w*\b|[-+*/%() ])+", text):
        with suppress(SyntaxError, ValueError, ArithmeticError):
            return value(ast.parse(text.strip(), mode="eval").body)
    return None

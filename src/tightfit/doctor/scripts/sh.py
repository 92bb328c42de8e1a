"""The commands, conditions, loops and functions of POSIX shells and bash."""

import re
from collections.abc import Callable
from functools import partial

from tightfit.doctor.scripts.conditions import ORDERS, Answers, Condition, Operand
from tightfit.doctor.scripts.invocation import UNKNOWN, Statement
from tightfit.doctor.scripts.sh_words import ShWords

_END = r"(?=[\s;&|()<>]|\Z)"
_CLOSING = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|;;&?|;&|\)"
_SPACE = r"(?:\s|#[^\n]*|\\\n)*+"
_BETWEEN = r"(?:[\s&|]|;(?![;&])|#[^\n]*)*+"
_FUNCTION = r"(?:function +([\w:-]+)(?: *\(\))?|([\w:-]+) *\(\))\s*(?=[{(])"
_DECLARING = r"(export|declare|local|readonly|typeset)(?=\s)"
_REDIRECTION = r"(?:\d|&)?(?:>>?|<<?<?)&?[ \t]*"
_HERE_DOCUMENT = r"""<<-?[ \t]*["']?(\w+)["']?"""
_ONLY_ASSIGNMENTS = (
    r"""(?:\w+\+?=(?:"[^"]*"|'[^']*'|\$?\([^()]*\)|[^\s"';&|()])*+[ \t]*+){1,99}(?:[\n;&|)#]|\Z)"""
)
_SUCCEEDING = ("cd", "pushd", "echo", "printf", "set", "true", ":", "mkdir", "sleep", "read")
_Status = Callable[[], bool]  # asked for only where the script uses it


class Sh(ShWords):
    def __init__(self, text: str, folder: str = ".", answers: Answers | None = None) -> None:
        super().__init__(text, folder, answers)
        self._functions: dict[str, int] = {}
        self._status: _Status = _succeeded
        self._exports_all = False

    def read(self) -> None:
        self._block()

    def _block(self) -> str:
        """Read up to the next word that closes a block, and return that."""
        while self.take(_BETWEEN) and self.at < len(self.text):
            if closing := self.take(_CLOSING):
                return closing[0]
            self._command()
            while joint := self.take(rf"[ \t]*(&&|\|\|?)&?{_SPACE}"):
                with self.branch(joint[1] == "|" or self._holds() == (joint[1] == "&&")):
                    self._command()
        return ""

    def _holds(self) -> bool:
        holds = self._status()
        self._ends_with(lambda: holds)
        return holds

    def _ends_with(self, status: _Status) -> None:
        if self.runs:
            self._status = status

    def _command(self) -> None:
        if self.take(r"![ \t]+"):
            self._command()
            status = self._status
            self._ends_with(lambda: not status())
        elif function := self.take(_FUNCTION):
            self._functions[function[1] or function[2]] = self.at
            with self.branch(False):
                self._command()
        elif self.take(r"\(\("):
            self._arithmetic_test(self.take_bracketed("(", ")"))
            self.take(r"\)")
        elif opening := self.take(rf"\(|(?:\{{|if|case|for|select|while|until){_END}"):
            self._compound(opening[0])
            self.take(rf"(?:[ \t]*{_REDIRECTION}(?:\"[^\"\n]*\"|[^\s;&|()]+))*")
        elif self.take(r"(?:\[\[?|test)(?=\s)"):
            self._test()
        elif not self.sees(_CLOSING):
            self._simple()

    def _compound(self, opening: str) -> None:
        if opening in "({":
            ran = self.runs
            self._block()
            self.resume(*["exit"] * (opening == "(" and ran))
        elif opening == "if":
            self._if()
        elif opening == "case":
            self._case()
        else:
            ran = self.runs
            self._loop(opening)
            self.resume(*("break", "continue") * ran)

    def _if(self) -> None:
        closing, done = "elif", False
        while closing in ("elif", "else"):
            with self.branch(not done):
                holds = closing == "else" or (self._block() == "then" and self._holds())
                with self.branch(holds):
                    closing = self._block()
            done |= holds

    def _case(self) -> None:
        self._finds_word()
        subject, done = self._operand(), False
        self.take(rf"{_SPACE}in{_END}")
        while self.take(rf"{_SPACE}\(?") and not self.take(rf"esac{_END}|\Z"):
            matches = []
            while self._finds_word(r"[\n;&()<>]|\Z"):
                if not self.take(r"\|"):
                    pattern = self._operand()
                    is_any = pattern.text == "*"
                    matches.append(is_any or self.condition.equals(subject, pattern, glob=True))
            if not self.take(r"\)"):
                return
            with self.branch(any(matches) and not done):
                closing = self._block()
            if not closing.startswith(";"):
                return
            done |= any(matches)

    def _loop(self, kind: str) -> None:
        if kind in ("while", "until"):
            # One that goes through the script's arguments has none to go through.
            over_arguments = self.arguments is None and self.sees(r"[^\n]*(\$#|\$\{?1|getopts)")
            with self.branch(not over_arguments):
                if self._block() == "do":
                    self._block()
            return
        header = self.take(r"[ \t]+(\w+)([ \t]+in\b)?|[ \t]*\(\([^\n]*\)\)")
        if not header:
            return
        name = header[1] or "_"
        values = [] if header[2] else list(self.arguments or ()) if header[1] else [UNKNOWN]
        while self._finds_word(r"[\n;&|()<>]|do\s|\Z"):
            values += self.word()
        if not self.take(rf"{_BETWEEN}do{_END}"):
            return
        if kind == "select":
            self.offer(name, [value for value in values if UNKNOWN not in value])
            self._block()
        else:
            values = [f"{UNKNOWN}${name}" if re.search(r"[*?{]", x) else x for x in values]
            self.loop(name, values, self._block)

    def _test(self) -> None:
        parts: list[Operand] = []
        while self._finds_word(r"[\n;]|\Z") and not self.take(rf"\]\]?{_END}"):
            if self.sees(r"&&|\|\|") and not self.sees(
                r"(?:[^\n\[]|\[(?! )|(?<=\\)\n){0,999}?\]\]"
            ):
                break
            sign = self.take(r"&&|\|\||[()<>&|]")
            parts.append(Operand(sign[0]) if sign else self._operand())
        holds = self._evaluated(parts)
        self._ends_with(lambda: holds)

    def _evaluated(self, parts: list[Operand], offset: int = 0) -> bool:
        texts = [part.text if part.is_fixed else "" for part in parts]
        test = self._at_part(offset)
        if "(" in texts and "=~" not in texts:
            return test.either(True)
        for signs, is_or in ((("||", "-o"), True), (("&&", "-a"), False)):
            if at := next((at for at, text in enumerate(texts) if text in signs), 0):
                left = self._evaluated(parts[:at], offset)
                return left if left == is_or else self._evaluated(parts[at + 1 :], offset + at + 1)
        match texts:
            case ["!", _, *_]:
                return not self._evaluated(parts[1:], offset)
            case [_] | ["-n" | "-z", _]:
                return test.is_filled(parts[-1]) != (len(texts) == 2 and texts[0] == "-z")
            case [_, "=" | "==" | "-eq" | "!=" | "-ne" as sign, _]:
                return test.equals(parts[0], parts[2], glob=True) != (sign in ("!=", "-ne"))
            case [_, sign, _] if sign[1:] in ORDERS:
                return test.compares(parts[0], sign[1:], parts[2])
        is_unset = any(part.by_default == "" for part in parts)  # and no file has an empty name
        return test.either(not is_unset, guessed=not is_unset)

    def _at_part(self, offset: int) -> Condition:
        here = self.condition
        return Condition(here.answers, here.variables, (here.place, offset), here.line, here.counts)

    def _arithmetic_test(self, text: str) -> None:
        def number(name: str) -> Operand:
            return self.operand(lambda: name if name.isdecimal() else self._value(name)[0])

        match = re.fullmatch(r" *\$?\{?(\w+)\}? *(?:(==|!=|[<>]=?) *\$?\{?(\w+)\}? *)?", text)
        if not match or not all(self._value(name) for name in (match[1], match[3] or "0")):
            self._ends_with(partial(self.condition.either, True))
            return
        left, sign, right = number(match[1]), match[2] or ">", number(match[3] or "0")
        if order := {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}.get(sign):
            holds = self.condition.compares(left, order, right)
        else:
            holds = self.condition.equals(left, right) == (sign == "==")
        self._ends_with(lambda: holds)

    def _operand(self) -> Operand:
        return self.operand(lambda: " ".join(self.word(splits=False)))

    def _simple(self) -> None:
        found, declaring, skip_to, start = self.begin(), "", None, self.at
        while self._finds_word():
            if here := self.take(_HERE_DOCUMENT):
                skip_to = here[1]
            elif self.take(rf"(?:{_REDIRECTION})?[<>]\("):
                self.take_bracketed("(", ")")
            elif self.take(_REDIRECTION):
                self.word()
            elif not found.words and (name := self.take(r"([A-Za-z_]\w*)(\+?)=")):
                self._assignment(name[1], bool(name[2]), found, declaring)
            elif not found.words and (word := self.take(_DECLARING)):
                declaring = "export" if word[1] == "export" or self.sees(r" +-\w*x") else word[1]
            elif declaring:
                name_alone, is_set, value = " ".join(self.word()).partition("=")
                if declaring == "local":
                    self.make_local(name_alone)
                if is_set:
                    self.assign(name_alone, [value])
                self._export(name_alone, declaring)
            else:
                found.words += self.word()
        if skip_to:
            end = re.compile(rf"(?m)^[ \t]*{skip_to}$|\Z").search(self.text, self.at)
            self.at = end.end() if end else self.at
        self._ends_with(_succeeded)
        if found.words:
            self._execute(found, passes_all='"$@"' in self.text[start : self.at])

    def _execute(self, found: Statement, passes_all: bool) -> None:
        name, *rest = found.words
        if name in self._functions and self.follows:
            self.answers.skipped = True
            arguments = self.arguments if passes_all and not rest else rest
            self.call(self._functions[name], arguments, self._command)
            return
        if name not in _SUCCEEDING:
            fails = name == "false" or (name == "return" and rest[:1] not in ([], ["0"]))
            is_plain = name in ("false", "return")
            self._ends_with(
                (lambda: not fails) if is_plain else partial(self.condition.either, True)
            )
        self.run(found)
        if not self.runs:
            return
        if name in ("exit", "return", "break", "continue") or (name == "exec" and rest):
            self.stop("exit" if name == "exec" else name)
        elif name == "read":
            self.assign(
                each := rest[-1] if rest and rest[-1].isidentifier() else "REPLY",
                [f"{UNKNOWN}${each}"],
                "prompted",
            )
        elif name == "shift" and self.arguments:
            self.arguments = self.arguments[
                int(rest[0][:9]) if rest and rest[0].isdecimal() else 1 :
            ]
        elif name == "set":
            self._exports_all |= rest[:1] == ["-a"]
            self.arguments = rest[1:] if rest[:1] == ["--"] else self.arguments
        for each in rest if name == "unset" else ():
            self.variables.forget(each)

    def _finds_word(self, ends: str = r"[\n;|()]|&(?!>)|\Z") -> bool:
        while self.take(r"[^\S\n]+|#[^\n]*") or self.take_continuation():
            pass
        return not self.sees(ends)

    def _assignment(self, name: str, appends: bool, found: Statement, declaring: str) -> None:
        self.variables.last_open = None
        words = (self.variables.words(name) or []) if appends else []
        if self.take(r"\("):
            while self._finds_word(r"\)|\Z"):
                if not self.take(r"[\n;&|(<>]"):
                    words += self.word()
            self.take(r"\)")
            self.variables.last_open = None  # its words may vary, but hardly their number
        else:
            words = [" ".join(words) + " ".join(self.word(splits=False))]
            if not declaring and self._finds_word() and not self.sees(_ONLY_ASSIGNMENTS):
                found.environment[name] = words[0]  # for the command that follows alone
                return
        if declaring in ("local", "declare", "typeset"):
            self.make_local(name)
        self.assign(name, words)
        self._export(name, declaring)

    def _export(self, name: str, declaring: str) -> None:
        if self.runs and (declaring == "export" or self._exports_all):
            self.variables.export(name)


def _succeeded() -> bool:
    return True

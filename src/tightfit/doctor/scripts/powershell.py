"""PowerShell's statements: assignments, commands, conditions, loops and functions."""

import re
from dataclasses import replace

from tightfit.doctor.scripts.conditions import Answers, Operand
from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.doctor.scripts.powershell_values import (
    UNTOLD,
    Held,
    cast,
    joined,
    operated,
    output_of,
    truth,
    without_start_process,
)
from tightfit.doctor.scripts.powershell_words import (
    DOUBLE,
    NAME,
    SINGLE,
    SPACE,
    TYPE,
    PowerShellWords,
)
from tightfit.doctor.scripts.variables import OpenValue

_ASSIGNMENT = rf"(?:{TYPE} *)?\${NAME}(?:\.(\w+))?[ \t]*([-+*]?)={SPACE}"
_ADDITION = rf"(?i)(?:\[void\] *)?\${NAME}\.Add(?:Range)?(?=\()"
_ATTRIBUTE = r"\[\w+\("
_KEYWORD = (
    r"(?i)(if|switch|foreach|for|while|param)(?=\s*(?:-\w+\s*)?\()"
    r"|(try|catch|finally|do)(?=\s*[{\[])|(function|exit|return|throw|break|continue)(?![\w.-])"
)
# A program in quotes or in a variable is meant as a command, even without its &.
_EXPRESSION = (
    rf"(?![{SINGLE}{DOUBLE}$][^\n]{{0,260}}?llama-\w+(?:\.exe)?[{SINGLE}{DOUBLE}]?"
    rf" +(?:`|--|-\w\w? ))"
    rf"(?:[$@(\[!,{SINGLE}{DOUBLE}]|-?\d|(?i:-not\b))"
)


class PowerShell(PowerShellWords):
    def __init__(self, text: str, folder: str = ".", answers: Answers | None = None) -> None:
        super().__init__(text, folder, answers)
        self._functions: dict[str, int] = {}
        self._output = Held()  # of the function that has just returned
        self._is_legacy = False  # programs then read a backslash before a quote as its escape

    def read(self) -> None:
        self.block()

    def block(self) -> Held:
        outputs = []
        while self.take(rf"(?:[;|]|&&|{SPACE})*+") and not self.take(r"[)}]|\Z"):
            runs = self.runs
            if (value := self.value()) != Held() and runs:
                outputs.append(value)
        return outputs[0] if len(outputs) == 1 else joined(outputs) if outputs else Held()

    def value(self) -> Held:
        if self.take(_ATTRIBUTE):
            self.take_bracketed("[", "]")
            return Held()
        if keyword := self.take(_KEYWORD):
            return self._compound(keyword[0].lower())
        if target := self.take(_ASSIGNMENT):
            kind, in_environment, name, key, sign = target.groups("")
            value = cast(self.value(), kind.lower())
            if ":" not in target[0].partition("=")[0] and not key:
                self.make_local(name)
            self._assign(name, key.lower(), sign, value)
            if in_environment and self.runs:
                self.variables.export(name)
            return Held()
        if added := self.take(_ADDITION):
            self._assign(added[2], "", "+", self.expression())
            return Held()
        start = self.at
        value = self.expression() if self.sees(_EXPRESSION) else self._command()
        if self.sees(r"[ \t]*[^\s;|)}#]") and self.at > start:  # syntax that is not followed
            self.take(r"[ \t]*&")
            self.words()
            value = UNTOLD
        while self.take(rf"[ \t]*\|(?!\|){SPACE}"):
            self._command()
            value = UNTOLD
        self.at += self.at == start and not self.sees(r"[\n;)}]|\Z")
        return value

    def _assign(self, name: str, key: str, sign: str, value: Held) -> None:
        if name.lower() == "psnativecommandargumentpassing" and self.runs:
            self._is_legacy = [word.lower() for word in value.words] == ["legacy"]
        held = self.variable(name) if key or sign else Held()
        if sign:
            value = operated(held.table.get(key, UNTOLD) if key else held, sign, value)
        self.store(name, replace(held, table={**held.table, key: value}) if key else value)

    def _command(self) -> Held:
        found = self.begin()
        self.take(r"&[ \t]*|\.[ \t]+")
        found.words = without_start_process(self.words())
        name = found.words[0].lower() if found.words else ""
        if name in self._functions and self.follows:
            self._output = UNTOLD
            self.answers.skipped = True
            self.call(self._functions[name], found.words[1:], self._function)
            return self._output
        if name == "read-host":
            return Held([f"{UNKNOWN}(Read-Host)"], source=OpenValue("", self.at, "prompted"))
        if self._is_legacy:
            found.words = [re.sub(r'(?<!\\)(\\*)\1\\"', r'\1"', word) for word in found.words]
        self.run(found)
        return (
            Held() if name.startswith(("write-host", "write-warning")) else output_of(found.words)
        )

    def _function(self) -> None:
        if self.take(r"\s*\("):
            self._parameters()
        self._output = self._body(True)

    def _body(self, taken: bool) -> Held:
        if not self.take(rf"{SPACE}\{{"):
            return Held()
        with self.branch(taken):
            return self.block()

    def _head(self) -> Held:
        return self.block() if self.take(r"\s*(?:-\w+\s*)?\(") else UNTOLD

    def _compound(self, keyword: str) -> Held:
        match keyword:
            case "if":
                return self._if()
            case "switch":
                return self._switch()
            case "param":
                self.take(r"\s*\(")
                self._parameters()
            case "function":
                if name := self.take(r"\s+([\w:-]+)"):
                    self._functions[name[1].lower()] = self.at
                    with self.branch(False):
                        self._function()
            case "foreach" | "for" | "while" | "do":
                self._loop(keyword)
            case "try" | "catch" | "finally":
                self.take(rf"(?:\s*{TYPE},?)*")
                return self._body(keyword != "catch")
            case _:
                self.take(r"[ \t]*")
                value = Held() if self.sees(r"[\n;)}#]|\Z") else self.value()
                self.stop("exit" if keyword == "throw" else keyword)
                return value
        return Held()

    def _if(self) -> Held:
        keyword, done, output = "if", False, Held()
        while keyword:
            with self.branch(not done):
                holds = keyword == "else" or self.holds(self._head())
                value = self._body(holds)
            output, done = value if holds and not done else output, done or holds
            following = keyword != "else" and self.take(rf"(?i){SPACE}(elseif|else)\b")
            keyword = following[1].lower() if following else ""
        return output

    def _switch(self) -> Held:
        subject, done, output, ran = self._head(), False, Held(), self.runs
        if not self.take(rf"{SPACE}\{{"):
            return UNTOLD
        while self.take(rf"(?:;|{SPACE})*+") and not self.take(r"\}|\Z"):
            if self.take(r"(?i)default\b"):
                holds = not done
            elif self.sees(r"\{"):
                holds = self.holds(self._body(True)) and not done
            else:
                bare = self.take(r"[\w.*-]+")
                label = Operand(bare[0]) if bare else self.expression().operand
                holds = self.condition.equals(subject.operand, label, fold=True, glob=True)
            if not self.sees(rf"{SPACE}\{{"):
                self.take_bracketed("{", "}")
                return UNTOLD
            value = self._body(holds)
            output, done = value if holds else output, done or holds
            self.resume(*["break"] * ran)
        return output

    def _loop(self, keyword: str) -> None:
        ran = self.runs
        if each := keyword == "foreach" and self.take(rf"(?i)\s*\(\s*\${NAME}\s+in\s"):
            self.store(each[2], Held())
            self.loop(each[2], self.block().words, lambda: self._body(True))
            return
        if keyword != "do":
            self._head()
        self._body(True)
        self.resume(*("break", "continue") * ran)
        if keyword == "do" and self.take(r"(?i)\s*(?:while|until)"):
            with self.branch(False):
                self._head()

    def _parameters(self) -> None:
        """Bind a function's arguments. Those of the script itself keep their defaults."""
        declared: dict[str, tuple[str, Held | None]] = {}
        kind = ""
        while self.take(rf"(?:,|{SPACE})*+") and not self.take(r"\)|\Z"):
            if typed := self.take(TYPE):
                kind = typed[1].lower()
            elif name := self.take(rf"\${NAME}"):
                has_default = self.take(rf"\s*={SPACE}")
                default = self.expression(commas=False) if has_default else None
                declared[name[2].lower()], kind = (kind, default), ""
                self._bind(name[2], *declared[name[2].lower()])  # the next default may use it
            elif self.take(r"\["):
                self.take_bracketed("[", "]")
            else:
                self.at += 1
        words, unnamed = iter(self.arguments or ()), []
        for word in words:
            if word[:1] == "-" and (found := declared.pop(word[1:].lower(), None)):
                given = truth(True) if found[0] == "switch" else Held([next(words, "")])
                self.store(word[1:], cast(given, found[0]))
            else:
                unnamed.append(word)
        for key, (kind, _) in declared.items():
            if unnamed and kind != "switch":
                count = len(unnamed) if "[" in kind else 1
                self.store(key, cast(Held(unnamed[:count]), kind))
                del unnamed[:count]
        self.arguments = self.arguments and unnamed

    def _bind(self, name: str, kind: str, default: Held | None) -> None:
        if not self.runs:
            return
        is_open = self.arguments is None
        self.make_local(name)
        if default is None and is_open and kind not in ("switch", "bool") and "[" not in kind:
            self.variables.forget(name)
        else:
            blank = truth(False) if kind in ("switch", "bool") else Held()
            self.store(name, cast(default or blank, kind), "default" if is_open else None)

"""A plan as a launch script for plain llama-server."""

import json
import re
import shlex
from collections.abc import Callable, Sequence

from tightfit.engine.flags import Flag, flatten
from tightfit.errors import BadInput
from tightfit.parsers import flag_in

_PLAIN = re.compile(r"[\w.:/\\-]+", re.A)


def write_script(form: str, program: str, name: str, flags: Sequence[Flag]) -> str:
    for word in (program, name, *flatten(flags)):
        _refuse(form, word, r"[\x00-\x1f\x7f\x85\u2028\u2029]")
    return WRITERS[form](program, name, flags)


def _refuse(form: str, word: str, pattern: str) -> str:
    if found := re.search(pattern, word):
        raise BadInput(
            f"The {form} format cannot hold the {found[0]!r} in {word!r}. "
            "Change it, or use another format."
        )
    return word


def _lines(flags: Sequence[Flag], quote: Callable[[str], str]) -> list[str]:
    return [" ".join(map(quote, flatten([flag]))) for flag in flags]


def _sh(program: str, name: str, flags: Sequence[Flag]) -> str:
    lines = [f"exec {shlex.quote(program)}", *_lines(flags, shlex.quote), '"$@"']
    return "#!/bin/sh\n" + " \\\n  ".join(lines) + "\n"


def _with_escaped_quotes(word: str) -> str:
    """Write its quotes as a Windows program reads them."""
    return re.sub(r'(\\*)"', r'\1\1\\"', word)


def _bat(program: str, name: str, flags: Sequence[Flag]) -> str:
    def quote(word: str) -> str:
        if _PLAIN.fullmatch(word):
            return word
        inner = _with_escaped_quotes(word.replace("%", "%%"))
        quoted = '"' + re.sub(r"(\\+)$", r"\1\1", inner) + '"'  # else it would escape the quote
        # To cmd every quote counts, so an escaped one lays the text behind it open.
        if '"' in word and (word.count('"') % 2 or re.search("[&|<>^()]", word)):
            return re.sub('["&|<>^()]', r"^\g<0>", quoted)
        return quoted

    command = " ^\n  ".join([quote(program), *_lines(flags, quote), "%*"])
    head = "@echo off\nsetlocal DisableDelayedExpansion\nchcp 65001 >nul\n"  # the file is UTF-8
    return f"{head}{command}\n".replace("\n", "\r\n")


def _ps1_quoted(word: str) -> str:
    # PowerShell ends a string at typographic quotes too.
    return "'" + re.sub("['\u2018-\u201b]", lambda mark: mark[0] * 2, word) + "'"


def _ps1(program: str, name: str, flags: Sequence[Flag]) -> str:
    quote = _ps1_quoted
    lines = (", ".join(quote(_with_escaped_quotes(x)) for x in flatten([flag])) for flag in flags)
    rows = "".join(f"  {line}\n" for line in lines)
    # Before version 7.3 it drops quotes that are not escaped. This makes later ones do the same.
    head = "$PSNativeCommandArgumentPassing = 'Legacy'\n" if '"' in rows else ""
    script = f"{head}$flags = @(\n{rows})\n& {quote(program)} @flags @args\n"
    return script if script.isascii() else f"\ufeff{script}"  # version 5 needs the mark


def _ini(program: str, name: str, flags: Sequence[Flag]) -> str:
    """For `llama-server --models-preset`, which has no quoting."""
    lines = [f"[{re.sub(r'[][;#]', '_', name)}]"]
    values: dict[str, str] = {}
    for flag in flags:
        value = "true" if flag.value is None else _refuse("ini", flag.value, r"[;#]|^\s|\s$")
        if flag.name == "--override-kv" and flag.name in values:
            value = f"{values[flag.name]},{value}"
        elif flag.name in values or not flag_in(flag.name):
            name = flag.name if flag.name in values else [*values][-1]
            raise BadInput(f"The ini format holds only one value of {name}. Use another format.")
        values[flag.name] = value
    lines += (f"{name.lstrip('-')} = {value}" for name, value in values.items())
    return "\n".join(lines) + "\n"


def _llama_swap(program: str, name: str, flags: Sequence[Flag]) -> str:
    def quote(word: str) -> str:
        # It splits the command by POSIX's rules or by Windows's. Double quotes suit both.
        _refuse("llama-swap", word, r'\$\{|\\[\\$`"]|\\$')
        is_plain = _PLAIN.fullmatch(word) and "\\" not in word
        return word if is_plain else f'"{_with_escaped_quotes(word)}"'

    flags = [flag for flag in flags if flag.name != "--port"]  # it assigns the ports
    lines = [quote(program), "--port ${PORT}", *_lines(flags, quote)]
    command = "".join(f"      {line}\n" for line in lines)
    return f"models:\n  {json.dumps(name, ensure_ascii=False)}:\n    cmd: |\n{command}"


def typed_line(words: Sequence[str], shell: str) -> str:
    """A command as it is typed at the prompt of `sh`, `cmd` or `powershell`."""

    def quote(word: str) -> str:
        if shell == "sh":
            return shlex.quote(word)
        if _PLAIN.fullmatch(word):
            return word
        if shell == "powershell":
            return _ps1_quoted(word)
        # At the prompt, only a ^ outside the quotes keeps %NAME% from being expanded.
        parts = (re.sub(r'(\\*)("|$)', _escaped_for_windows, part) for part in word.split("%"))
        return '"' + '"^%"'.join(parts) + '"'

    return " ".join(map(quote, words))


def _escaped_for_windows(match: re.Match[str]) -> str:
    return 2 * match[1] + 2 * match[2]


WRITERS = {"sh": _sh, "bat": _bat, "ps1": _ps1, "ini": _ini, "llama-swap": _llama_swap}

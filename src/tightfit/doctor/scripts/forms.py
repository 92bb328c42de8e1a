"""Tell what kind of script a text is, and read it as that."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from tightfit.doctor.scripts.batch import Batch
from tightfit.doctor.scripts.commands import BARE_ENDINGS, PROGRAMS
from tightfit.doctor.scripts.conditions import Answers
from tightfit.doctor.scripts.invocation import Invocation
from tightfit.doctor.scripts.llama_bench import BENCH, tests_of
from tightfit.doctor.scripts.powershell import PowerShell
from tightfit.doctor.scripts.preset import read_preset
from tightfit.doctor.scripts.scanner import Scanner
from tightfit.doctor.scripts.sh import Sh
from tightfit.doctor.scripts.unit import unit_as_sh, unit_memory_cap
from tightfit.doctor.scripts.ways import every_command
from tightfit.doctor.scripts.yaml_files import read_yaml
from tightfit.errors import BadInput

MOST_COMMANDS = 200
_SHELLS: dict[str, Callable[[str, str, Answers], Scanner]] = {
    "sh": Sh,
    "bat": Batch,
    "ps1": PowerShell,
}
_FORMS = {  # by a file's ending, or a code block's language
    **dict.fromkeys(("sh", "bash", "zsh", "command", "service"), "sh"),
    **dict.fromkeys(("bat", "cmd", "batch"), "bat"),
    **dict.fromkeys(("ps1", "powershell", "pwsh"), "ps1"),
    **{"ini": "ini", "yaml": "yaml", "yml": "yaml"},
}
_SIGNS = (  # the first that is found decides
    ("sh", r"\A#!(?!.*pwsh)|^ExecStart="),
    ("yaml", r"^(models|services):[ \t]*(#.*)?$"),
    ("ini", r"^\[[^\]\n]+\][ \t]*([;#].*)?\n(?:[ \t]*([;#].*)?\n)*+[ \t]*[\w.-]+[ \t]*="),
    ("ps1", r"^PS [^\n>]*>|^[ \t]*(\$[\w:]+ *\+?=|& *[\"'$.]|Start-Process)| `[ \t]*$"),
    ("bat", r'(?i:^@?(echo off|set "?\w+=|rem ))| \^[ \t]*$|^\w:\\[^\n>]*>|%\w\w+%'),
    ("sh", r" \\[ \t]*$"),
    ("bat", r"\.exe\b|\b[A-Za-z]:\\|\.\\\w"),
)
_PROMPT = re.compile(
    r"^[ \t]*(?:\([\w.-]+\) )?(?:PS(?: [^\n>]*)?> ?|\w:\\[^\n>\"]*>(?![>&])"
    r"|\[?[\w.-]+@[\w.-]+[: ][^\n$#%]{0,200}[$#%] |[$%\u276f] |\u279c +\S+ +)",
    re.M,
)
_FENCE = re.compile(r"[ \t>]*(`{3,}|~{3,})[ \t]*(\w*)[^`]*")
_BARE = "|".join(map(re.escape, BARE_ENDINGS))
_IN_A_LINE = re.compile(
    rf"(?:{PROGRAMS})(?:\.exe)?[\"']? +(?=-{{1,2}}[a-zA-Z]|[^\s<]+(?:{_BARE})|[\\^`]$)"
)
_REST_OF_SENTENCE = re.compile(r"""( -\S+ [^-\s"']\S*?)[,.]? (?:and|but|which|with|on|so|I)\b.*""")


def read_script(text: str, ending: str = "", folder: str = ".") -> list[Invocation]:
    """`ending` is that of the file's name, and `folder` where the file lies."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # from a web page
    form = _FORMS.get(ending.lower().lstrip("."))
    if not form and any(map(_FENCE.fullmatch, text.split("\n"))):
        return _bounded(_markdown(text, folder))
    return (
        _bounded(_read(text, form, folder))
        or ([] if form else read_mentions(text, folder))
        or _variables_alone(text, form or _form_of(text), folder)
    )


def _variables_alone(text: str, form: str, folder: str) -> list[Invocation]:
    """Such as Docker's --env-file, or a unit's EnvironmentFile."""
    if form not in _SHELLS or (first := text.find("LLAMA_ARG_")) < 0:
        return []
    script = "set -a; " * (form == "sh") + f"{text}\n\nllama-server"
    line = text.count("\n", 0, first) + 1
    return [replace(each, line=line) for each in _read(script, form, folder) if each.environment]


def read_mentions(text: str, folder: str = ".") -> list[Invocation]:
    """Return the commands among other lines, such as those of a log or of prose."""
    return _bounded(_mentions(text, folder))


def _mentions(text: str, folder: str) -> Iterator[Invocation]:
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if not (match := _IN_A_LINE.search(line)) or line.lstrip().startswith("#"):
            continue
        before, taken = line[: match.start()], [line[match.start() :]]
        taken[0] = re.sub(r"^(\S+?)[\"'] ", r"\1 ", taken[0])
        if before.count("`") % 2:
            taken[0] = taken[0].partition("`")[0]
        elif before.count('"') % 2 and '" ' not in match[0]:
            taken[0] = taken[0].partition('"')[0]
        elif re.search(r"[a-z]:? $", before):
            taken[0] = _REST_OF_SENTENCE.sub(r"\1", taken[0])
        for following in lines[index + 1 : index + 200]:
            if not taken[-1].rstrip().endswith((" \\", " ^", " `")):
                break
            taken.append(following)
        yield from _read("\n".join(taken), None, folder, index)


def _bounded(found: Iterator[Invocation]) -> list[Invocation]:
    tests = (x for each in found for x in (tests_of(each) if each.program == BENCH else [each]))
    commands = list(islice(tests, MOST_COMMANDS + 1))
    if len(commands) > MOST_COMMANDS:
        raise BadInput(f"The file holds more than {MOST_COMMANDS} commands. Give a part of it.")
    return sorted(commands, key=lambda command: command.line)


def _read(text: str, form: str | None, folder: str, skipped: int = 0) -> Iterator[Invocation]:
    form, text = form or _form_of(text), "\n" * skipped + text
    if form in _SHELLS:
        commands = every_command(partial(_SHELLS[form], _as_typed(text), folder), len(text))
        cap = unit_memory_cap(text)
        return (replace(each, memory_cap=each.memory_cap or cap) for each in commands)
    return read_preset(text) if form == "ini" else read_yaml(text)


def _form_of(text: str) -> str:
    return next((form for form, sign in _SIGNS if re.search(sign, text, re.M)), "sh")


def _as_typed(text: str) -> str:
    """Without the prompts of a pasted terminal, or a systemd unit's own syntax."""
    text, prompts = _PROMPT.subn("", text)
    # Elsewhere a > at the start of a line may be a redirection.
    text = re.sub(r"(?m)^(?:>>?|More\?)(?: |$)" + ("" if prompts else r"(?= *-|$)"), "", text)
    return unit_as_sh(text) if re.search(r"(?m)^ExecStart=", text) else text


def _markdown(text: str, folder: str) -> Iterator[Invocation]:
    """The blocks of one shell are read as one script, since the later use the earlier."""
    lines = text.split("\n")
    prose, scripts = list(lines), {form: [""] * len(lines) for form in _SHELLS}
    fences = [(at, fence) for at, line in enumerate(lines) if (fence := _FENCE.fullmatch(line))]
    ends = [at for at, _ in fences[1::2]] + [len(lines)]
    for (start, fence), end in zip(fences[::2], ends, strict=False):
        margin = re.compile(rf"^[ \t>]{{0,{fence.start(1)}}}")
        block = [margin.sub("", line) for line in lines[start + 1 : end]]
        prose[start + 1 : end] = [""] * len(block)
        form = _FORMS.get(fence[2].lower())
        if form in (None, "sh"):  # people label every command `bash`
            form = _form_of("\n".join(block))
        if form in _SHELLS:
            scripts[form][start + 1 : end] = block
        else:
            yield from _read("\n".join(block), form, folder, start + 1)
    for form, script in scripts.items():
        yield from _read("\n".join(script), form, folder)
    yield from _mentions("\n".join(prose), folder)

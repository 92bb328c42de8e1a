"""A systemd unit as a shell script, line for line."""

import re

from tightfit.doctor.scripts.commands import memory_cap

_COMMENTS_WITHIN = re.compile(r"(?<=\\\n)(?:[ \t]*[#;].*\n)+")
_SETTING = re.compile(r"^(Environment|WorkingDirectory)=((?:.*\\\n)*.*)", re.M)
_IN_SH = {"Environment": "export", "WorkingDirectory": "cd"}
_START = re.compile(r"^ExecStart=[-+!]*", re.M)


def unit_memory_cap(text: str) -> int | None:
    return memory_cap(re.findall(r"(?m)^Memory\w+=\S+", text)) if _START.search(text) else None


def unit_as_sh(text: str) -> str:
    """Its settings hold wherever they stand, and a comment does not end a continued line."""
    text = _COMMENTS_WITHIN.sub(lambda found: "\\\n" * found[0].count("\n"), text)
    text = text.replace("%h/", "~/")
    settings = "".join(f"{_IN_SH[key]} {value}; " for key, value in _SETTING.findall(text))
    text = _SETTING.sub(lambda found: "\n" * found[0].count("\n"), text)
    text = _START.sub(lambda _: settings.replace("\\\n", " "), text, count=1)
    return _START.sub("", text)

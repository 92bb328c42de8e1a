"""A command's words as they were meant, where quotes and pasting have run them together."""

import re
from collections.abc import Container, Iterator, Sequence

from tightfit.doctor.finding import Finding

_OPENING, _CLOSING = ("\u201c", "\u2018"), ("\u201d", "\u2019")
_INNER_FLAG = re.compile(r"\s(--[\w-]+(?=[\s=]|$)|-\w+(?= +\d))")
_FREE_TEXT = re.compile(r"-p|-sys|--.*(prompt|template|grammar|schema|message|kwargs)")


def as_meant(words: Sequence[str], flags: Container[str], findings: list[Finding]) -> list[str]:
    meant: list[str] = []
    for word in _unquoted(words, findings):
        inner = next((each for each in _INNER_FLAG.finditer(word) if each[1] in flags), None)
        if word in ("\\", "^") or (word[:1] == " " and word.strip() in flags):
            message = "A continuation mark stands inside a line, and the engine refuses it."
            findings.append(Finding("broken-continuation", "error", message, "Remove the mark."))
            meant += [word.strip()] * (len(word) > 1)
        elif inner and not (meant and _FREE_TEXT.fullmatch(meant[-1])):
            message = f"{inner[1]} stands inside quotes, so it is part of the word before it."
            findings.append(Finding("flag-syntax", "error", message, "Close the quote earlier."))
            # A quote that is never closed takes in the rest of the file.
            line = re.sub(r"[\\^`]\n", " ", word[inner.start(1) :]).partition("\n")[0]
            meant += [*filter(None, [word[: inner.start()].strip()]), *line.split()]
        else:
            meant.append(word)
    return meant


def _unquoted(words: Sequence[str], findings: list[Finding]) -> Iterator[str]:
    at = 0
    while at < len(words):
        near = range(at, min(at + 16, len(words))) if words[at].startswith(_OPENING) else ()
        end = next((each for each in near if words[each].endswith(_CLOSING)), None)
        if end is None:
            yield words[at]
        else:
            message = "A value has typographic quotes, which reach the engine as part of it."
            findings.append(Finding("flag-syntax", "error", message, "Type the quotes anew."))
            yield " ".join(words[at : end + 1])[1:-1]
        at = (end or at) + 1

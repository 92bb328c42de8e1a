"""A prompt given as token ids, as NInfer's benchmark takes it."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.text import read_text


@dataclass(frozen=True)
class Ids:
    tokens: list[int]

    @cached_property
    def name(self) -> str:
        return "ids-" + hashlib.sha256(repr(self.tokens).encode()).hexdigest()[:12]


def read_ids(path: Path) -> Ids:
    """White space or commas part them, so a pasted JSON list does too."""
    tokens = []
    for number, line in enumerate(read_text(path).strip().strip("[]").split("\n"), 1):
        for word in line.replace(",", " ").split():
            if not re.fullmatch(r"\d{1,9}", word, re.A):
                raise BadInput(
                    f"{path}, line {number}: {word[:40]!r} is not a token id. "
                    "The file takes whole numbers with spaces between them."
                )
            tokens.append(int(word))
    if not tokens:
        raise BadInput(f"{path} holds no token ids. Write them with spaces between them.")
    return Ids(tokens)

"""A line for llama-bench, as the commands that it loads a model with."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation

BENCH = "llama-bench"
_MOST_TESTS = 12
_LENGTHS = {
    **{"-p": "-p", "--n-prompt": "-p", "-n": "-n", "--n-gen": "-n"},
    **{"-d": "-d", "--n-depth": "-d", "-pg": "-pg"},
}
_OF_THE_RUN = ("-r", "--repetitions", "--delay", "-o", "--output", "-oe", "--output-err")
_BARE = ("-v", "--verbose", "--progress", "--no-warmup")
# These take 0 or 1. Each has llama-server's words for the two.
_SWITCHES: dict[str, tuple[list[str], list[str]]] = {
    **dict.fromkeys(("-mmp", "--mmap"), (["--load-mode", "none"], [])),
    **dict.fromkeys(("-dio", "--direct-io"), ([], ["--load-mode", "dio"])),
    **dict.fromkeys(("-nkvo", "--no-kv-offload"), ([], ["-nkvo"])),
    **dict.fromkeys(("-nopo", "--no-op-offload"), ([], ["--no-op-offload"])),
    **dict.fromkeys(("-embd", "--embeddings"), ([], ["--embeddings"])),
    **dict.fromkeys(("-fa", "--flash-attn"), (["-fa", "off"], ["-fa", "on"])),
    **{"--no-host": ([], ["--no-host"]), "--repack": (["--no-repack"], [])},
}
# Commas part its tests, so a list within one value has another mark.
_LIST_MARKS = {
    **dict.fromkeys(("-ts", "--tensor-split", "-dev", "--device", "-fitt", "--fit-target"), "/"),
    **dict.fromkeys(("-ot", "--override-tensor"), ";"),
}
_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})(?:([+*])(\d{1,9}))?")


def tests_of(invocation: Invocation) -> Iterator[Invocation]:
    """Yield a command for each combination of values, with the context of its longest test."""
    lists: dict[str, list[str | None]] = {}
    words = list(invocation.words)
    for at, word in enumerate(words):
        if not word.startswith("-") or word[1:2].isdecimal():
            if not (at and words[at - 1].startswith("-")):
                lists.setdefault(word, [None])  # which the checks of flags name
        elif word not in (*_OF_THE_RUN, *_BARE):
            value = words[at + 1] if words[at + 1 :] else ""
            is_flag = re.match(r"--?[A-Za-z]|$", value)
            values = [None] if is_flag else _values(value) if word != "-pg" else [value]
            lists.setdefault(_LENGTHS.get(word, word), []).extend(values)
    context = _context({flag: lists.pop(flag, []) for flag in ("-p", "-n", "-d", "-pg")})
    untried = invocation.untried or math.prod(map(len, lists.values())) > _MOST_TESTS
    for test in islice(product(*lists.values()), _MOST_TESTS):
        pairs = list(zip(lists, test, strict=True))
        spelled = [word for pair in pairs for word in _for_a_server(*pair)]
        varied = [f"{flag} {value}" for flag, value in pairs if len(lists[flag]) > 1]
        choice = " ".join(filter(None, [invocation.choice, *varied])) or None
        words = [*spelled, "-c", context]
        yield replace(invocation, words=tuple(words), choice=choice, untried=untried, variants=())


def _values(text: str) -> list[str]:
    values = []
    for part in text.split(","):
        if not (span := _RANGE.fullmatch(part)):
            values.append(part)
            continue
        number, step = int(span[1]), int(span[4] or 1)
        while number <= int(span[2]) and len(values) < 1000:
            values.append(str(number))
            number = max(number * step if span[3] == "*" else number + step, number + 1)
    return values or [text]  # an empty range, which the checks of flags name


def _context(lengths: dict[str, list[str | None]]) -> str:
    def longest(flag: str, default: int) -> int:
        tests = (re.findall(r"\d{1,9}", value or "") for value in lengths[flag])
        return max((sum(map(int, numbers)) for numbers in tests), default=default)

    if any(UNKNOWN in (value or "") for values in lengths.values() for value in values):
        return f"{UNKNOWN}(the longest test)"
    return str(longest("-d", 0) + max(longest("-p", 512), longest("-n", 128), longest("-pg", 1)))


def _for_a_server(flag: str, value: str | None) -> list[str]:
    if value is None:
        return [flag]
    if flag in _SWITCHES and (value in ("0", "1") or UNKNOWN in value):
        return [value] if UNKNOWN in value else _SWITCHES[flag][int(value)]
    return [flag, value.replace(_LIST_MARKS.get(flag, ","), ",")]

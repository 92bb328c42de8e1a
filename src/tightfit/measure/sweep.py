"""llama-bench's lists and ranges: `1,2,4`, `10-20+5` and `128-1024*2`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from tightfit.errors import BadInput
from tightfit.units import parse_tokens

_MOST = 1000
_RANGE = re.compile(r"(\d{1,10}[kK]?)-(\d{1,10}[kK]?)(?:([+*])(\d{1,10}[kK]?))?", re.A)


def sweep_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_all(text: str) -> list[Any]:
        items = [item.strip() for item in text.split(",")]
        if any(re.fullmatch(r"0\d\d", item) for item in items[1:]):
            raise BadInput(f"{text!r} would be a list here. Write numbers without commas in them.")
        return [parse(word) for item in items for word in _expand(item)]

    return parse_all


def parse_pairs(text: str) -> list[tuple[int, int]]:
    """`512,128`, or several with semicolons between them."""
    pairs = [part.split(",") for part in text.split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise BadInput(f"{text!r} is not a prompt's and an answer's length. Write it like 512,128.")
    return [(parse_tokens(prompt), parse_tokens(answer)) for prompt, answer in pairs]


def combinations(lists: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    unique = {name: list(dict.fromkeys(values)) for name, values in lists.items()}
    if (count := prod(map(len, unique.values()))) > _MOST:
        raise BadInput(f"These lists make {count:,} runs. Keep to {_MOST:,} at a time.")
    return [dict(zip(unique, values, strict=True)) for values in product(*unique.values())]


def _expand(item: str) -> Iterator[str]:
    if not (match := _RANGE.fullmatch(item)):
        yield item
        return
    value, last, step = (parse_tokens(match[group] or "1") for group in (1, 2, 4))
    for _ in range(_MOST):
        following = value * step if match[3] == "*" else value + step
        if following <= value or value > last:
            raise BadInput(f"{item!r} does not count upwards. Write it like 10-20+5 or 128-512*2.")
        yield str(value)
        if (value := following) > last:
            return
    raise BadInput(f"{item!r} has more than {_MOST:,} values. Give it a step, as in {item}+512.")

"""Token sequences, compact enough to compare 200,000 in well under a millisecond."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Tokens = array[int]
else:
    Tokens = array  # which takes no subscript before Python 3.12


def as_tokens(values: Iterable[int] | bytes = ()) -> Tokens:
    return array("i", values)


def common_prefix(first: Tokens, second: Tokens) -> int:
    same, most = 0, min(len(first), len(second))
    while same < most:
        middle = (same + most + 1) // 2
        if first[same:middle] == second[same:middle]:
            same = middle
        else:
            most = middle - 1
    return same

"""Bisection."""

from collections.abc import Callable


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """The highest number in the range for which `holds`, given that it then does for all lower."""
    if low <= high and holds(high):  # the usual case
        return high
    found, high = None, high - 1
    while low <= high:
        middle = (low + high) // 2
        if holds(middle):
            found, low = middle, middle + 1
        else:
            high = middle - 1
    return found

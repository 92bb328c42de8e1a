"""Eviction policies for a trace replay. Each ranks an expert when it is used; the lowest goes."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

Expert = tuple[int, int]  # its layer and its number there
Ranks = Iterator[dict[Expert, float]]  # for each step, the new ranks of the experts that it uses


class Step(NamedTuple):
    """One layer of one batch."""

    uses: dict[Expert, int]
    tokens: int


class Outcome(NamedTuple):
    missed: set[Expert]
    guessed: set[Expert]  # of the guesses, those that would have been read


def least_recently_used(steps: list[Step], layers: int) -> Ranks:
    return (dict.fromkeys(step.uses, index) for index, step in enumerate(steps))


def fading_uses(steps: list[Step], layers: int, half_life: float) -> Ranks:
    """As native/cache.h and experts.cpp rank, with logarithms that grow with the clock."""
    ranks: dict[Expert, float] = {}
    now = 0.0
    for step in steps:
        tokens = min(step.tokens, 16)
        now += tokens / layers / half_life
        for expert, rows in step.uses.items():
            low, high = sorted(
                (ranks.get(expert, -math.inf), now + math.log2(tokens * rows / step.tokens))
            )
            ranks[expert] = high + math.log2(1 + 2 ** (low - high))
        yield {expert: ranks[expert] for expert in step.uses}


def optimum(steps: list[Step], layers: int) -> Ranks:
    """Belady's: evict the expert that decoding needs last. It has to know the future."""
    next_use: dict[Expert, int] = {}
    backwards = []
    for index, step in reversed(list(enumerate(steps))):
        backwards.append({expert: -next_use.get(expert, math.inf) for expert in step.uses})
        if step.tokens == 1:
            next_use |= dict.fromkeys(step.uses, index)
    return reversed(backwards)


POLICIES: dict[str, Callable[[list[Step], int], Ranks]] = {
    "LRU": least_recently_used,
    "Half-life 4": partial(fading_uses, half_life=4),
    "Half-life 16": partial(fading_uses, half_life=16),
    "Half-life 32": partial(fading_uses, half_life=32),
    "The pager's": partial(fading_uses, half_life=64),
    "Half-life 256": partial(fading_uses, half_life=256),
    "No fading": partial(fading_uses, half_life=math.inf),
    "The optimum": optimum,
}


def misses_of(
    ranks: Ranks, steps: list[Step], capacity: int, guesses: Mapping[int, set[Expert]] = {}
) -> Iterator[Outcome]:
    """An outcome for each step of decoding. A step's experts are all cached while it computes."""
    cached: dict[Expert, float] = {}
    victims: list[tuple[float, Expert]] = []  # with stale entries, which are skipped
    for index, (step, ranked) in enumerate(zip(steps, ranks, strict=True)):
        if step.tokens == 1:
            missed = {expert for expert in step.uses if expert not in cached}
            yield Outcome(missed, {each for each in guesses.get(index, ()) if each not in cached})
            for expert in step.uses:
                cached.pop(expert, None)
            _evict(cached, victims, capacity - len(step.uses))
        cached |= ranked
        for expert, rank in ranked.items():
            heapq.heappush(victims, (rank, expert))
        _evict(cached, victims, capacity)


def _evict(cached: dict[Expert, float], victims: list[tuple[float, Expert]], room: int) -> None:
    while len(cached) > room:
        rank, expert = heapq.heappop(victims)
        if cached.get(expert) == rank:
            del cached[expert]

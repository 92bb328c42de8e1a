"""Which charts a run's results make, and where their marks go, in a box of 100 by 100."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tightfit.measure.result import Result
from tightfit.measure.workload import PROMPTS
from tightfit.report.results import FIGURES, with_spread


@dataclass(frozen=True)
class Mark:
    label: str
    text: str
    size: float
    low: float
    high: float
    place: float = 0  # along a line chart
    stretched: bool = False


@dataclass(frozen=True)
class BarChart:
    title: str
    marks: list[Mark]


@dataclass(frozen=True)
class LineChart:
    title: str
    series: dict[str, list[Mark]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @property
    def has_stretched(self) -> bool:
        return any(mark.stretched for marks in self.series.values() for mark in marks)


def by_depth(results: Sequence[Result]) -> Iterator[LineChart]:
    for figure, name in FIGURES.items():
        timed = [result for result in results if getattr(result, figure)]
        lines = _groups(timed, lambda each: (each.variant, replace(each.workload, n_depth=0)))
        if not (drawn := [result for line in lines for result in line]):
            continue
        deepest, ticks = max(1, *(result.n_depth for result in drawn)), _ticks(_top(drawn, figure))
        series = {
            f"{line[0].variant} {replace(line[0].workload, n_depth=0).label}".strip(): [
                replace(_mark(each, figure, ticks[-1], ""), place=100 * each.n_depth / deepest)
                for each in sorted(line, key=lambda each: each.n_depth)
            ]
            for line in lines
        }
        depths = _ticks(deepest)
        yield LineChart(
            f"{name.capitalize()} speed, tokens/s",
            series,
            [(100 * tick / deepest, f"{tick:,.0f}") for tick in depths if tick <= deepest],
            [(100 * tick / ticks[-1], f"{tick:,g}") for tick in ticks],
        )


def by_setting(results: Sequence[Result]) -> Iterator[BarChart]:
    for group in _groups(results, lambda result: (result.workload, result.stretched)):
        yield from _bars(group, f" in {group[0].label}", lambda result: result.variant)


def by_prompt(results: Sequence[Result]) -> Iterator[BarChart]:
    prompted = [result for result in results if result.source in PROMPTS]
    for group in _groups(prompted, lambda result: result.variant):
        yield from _bars(group, f" {group[0].variant}".rstrip(), lambda result: result.source)


def by_test(results: Sequence[Result]) -> Iterator[BarChart]:
    """For a run that makes no other chart."""
    return _bars(results, "", lambda result: f"{result.variant} {result.label}", True)


def _groups(results: Sequence[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return [group for group in groups.values() if len(group) > 1]


def _bars(
    results: Sequence[Result], subject: str, label: Callable[[Result], str], timed: bool = False
) -> Iterator[BarChart]:
    for figure, name in FIGURES.items():
        if top := _top(results, figure):
            shown = [each for each in results if getattr(each, figure) or not timed]
            marks = [_mark(result, figure, top, label(result)) for result in shown]
            yield BarChart(f"{name.capitalize()} speed{subject}, tokens/s", marks)


def _figures(result: Result, figure: str) -> tuple[float, float]:
    return abs(getattr(result, figure) or 0), abs(getattr(result, f"{figure}_spread") or 0)


def _top(results: Sequence[Result], figure: str) -> float:
    return max((sum(_figures(result, figure)) for result in results), default=0)


def _mark(result: Result, figure: str, top: float, label: str) -> Mark:
    mean, spread = (100 * value / top for value in _figures(result, figure))
    text = "failed" if result.error else with_spread(result, figure)
    return Mark(label, text, mean, max(mean - spread, 0), mean + spread, stretched=result.stretched)


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 to the first at or above `top`."""
    unit = 10.0 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= top)
    return [step * index for index in range(math.ceil(top / step) + 1)]

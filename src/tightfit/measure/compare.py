"""Set two runs side by side. Only equal workloads get a ratio."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean

from tightfit.measure.result import Result
from tightfit.settings import Settings

FIGURES = ("prefill_tps", "decode_tps")
_WORKLOAD = {"n_prompt": "prompt", "n_gen": "answer", "n_depth": "depth", "source": "text"}
_CONDITIONS = ("model", "engine", "machine", "settings")
_SAME_LENGTH = 0.15
_DEFAULTS = asdict(Settings())  # which also hold for a run that is older than a setting


@dataclass(frozen=True)
class Ratio:
    figure: str
    now: float
    before: float
    ratio: float
    beyond_noise: bool | None  # None without repetitions


@dataclass(frozen=True)
class Comparison:
    test: str
    variant: str
    ratios: list[Ratio] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # why there is no ratio
    differences: list[str] = field(default_factory=list)  # what else a ratio may be due to
    stretched: bool = False  # this run's context


def compare(now: Sequence[Result], before: Sequence[Result]) -> list[Comparison]:
    return [_against_nearest(result, before) for result in now]


def _against_nearest(result: Result, others: Sequence[Result]) -> Comparison:
    blank = Comparison(result.workload.label, result.variant, stretched=result.stretched)
    if not others:
        return replace(blank, obstacles=["the other run has no results"])
    other = min(others, key=lambda each: _distance(result, each))
    if obstacles := list(_workload_differences(result, other)) or list(_obstacles(result, other)):
        return replace(blank, obstacles=obstacles)
    ratios = [ratio for figure in FIGURES if (ratio := _ratio(figure, result, other))]
    obstacles = [] if ratios else ["it has no speed to compare"]
    differences = list(_condition_differences(result, other))
    return replace(blank, ratios=ratios, obstacles=obstacles, differences=differences)


def _distance(result: Result, other: Result) -> tuple[int, bool, bool, int]:
    workload, conditions = _workload_differences, _condition_differences
    return (
        len([*workload(result, other)]),
        result.varied != other.varied,
        result.stretched != other.stretched,
        len([*conditions(result, other)]),
    )


def _workload_differences(now: Result, before: Result) -> Iterator[str]:
    for name, words in _WORKLOAD.items():
        if getattr(now, name) != getattr(before, name):
            yield f"the {words} is {getattr(now, name)}, and was {getattr(before, name)}"


def _obstacles(now: Result, before: Result) -> Iterator[str]:
    if not (now.samples and before.samples):
        yield f"{'the other' if now.samples else 'this'} run failed"
        return
    if now.stretched != before.stretched:
        ours, theirs = (
            "stretched" if each.stretched else "really filled" for each in (now, before)
        )
        yield f"this context was {ours}, and the other {theirs}; --fill always fills"
    if now.samples[0].clock != before.samples[0].clock:
        yield f"the {now.samples[0].clock} timed this, and the {before.samples[0].clock} the other"
    if now.warmed_up != before.warmed_up:
        yield "only one was warmed up"
    lengths = [fmean(sample.generated_tokens for sample in each.samples) for each in (now, before)]
    if now.n_gen and not math.isclose(*lengths, rel_tol=_SAME_LENGTH):
        yield f"answers ended after {lengths[0]:,.0f} tokens, and had after {lengths[1]:,.0f}"


def _condition_differences(now: Result, before: Result) -> Iterator[str]:
    if bool(now.machine) != bool(before.machine):
        yield "one run is of a server, whose settings and machine are not known"
        return
    for group in _CONDITIONS:
        ours, theirs = getattr(now, group), getattr(before, group)
        if group == "settings" and ours and theirs:
            ours, theirs = _DEFAULTS | ours, _DEFAULTS | theirs
        for name in (name for name in ours if name in theirs):
            values = json.loads(json.dumps([ours[name], theirs[name]]))  # both as they are stored
            if values[0] != values[1]:
                label = name if group == "settings" else f"{group} {name}"
                yield f"{label} is {values[0]}, and was {values[1]}"


def _ratio(figure: str, now: Result, before: Result) -> Ratio | None:
    ours, theirs = getattr(now, figure), getattr(before, figure)
    if not (ours and theirs):
        return None
    spreads = [getattr(each, f"{figure}_spread") for each in (now, before)]
    # Whole spreads, not those of the means: a machine drifts between runs more than within one.
    beyond = None if None in spreads else abs(ours - theirs) > math.hypot(*spreads)
    return Ratio(figure, ours, theirs, ours / theirs, beyond)

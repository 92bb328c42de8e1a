"""The figures of one workload under one set of conditions. The fields are `bench --json`'s."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any

from tightfit.measure.recall import Recalled
from tightfit.measure.sample import Sample
from tightfit.measure.workload import PROMPTS, RECALL, Workload
from tightfit.runtime.facts import Facts


@dataclass(frozen=True)
class Result:
    """None marks what was not measured. A spread is the standard deviation of the repetitions."""

    n_prompt: int
    n_gen: int
    n_depth: int
    source: str
    prefill_tps: float | None = None
    prefill_tps_spread: float | None = None
    decode_tps: float | None = None
    decode_tps_spread: float | None = None
    first_token_seconds: float | None = None
    first_token_seconds_spread: float | None = None
    draft_acceptance: float | None = None
    reasoning_tokens: float | None = None
    peak_ram: int | None = None
    peak_vram: int | None = None
    bytes_read: int | None = None
    error: str | None = None
    warmed_up: bool = False
    stretched: bool = False  # the depth was a short state, repeated, and not really filled
    varied: dict[str, str] = field(default_factory=dict)  # the sweep's flags, with their values
    model: Facts = field(default_factory=dict)
    engine: Facts = field(default_factory=dict)
    machine: Facts = field(default_factory=dict)
    settings: Facts = field(default_factory=dict)
    recall: tuple[Recalled, ...] = ()
    samples: tuple[Sample, ...] = ()

    @property
    def workload(self) -> Workload:
        return Workload(self.n_prompt, self.n_gen, self.n_depth, self.source)

    @property
    def label(self) -> str:
        return self.workload.label + " (stretched)" * self.stretched

    @property
    def variant(self) -> str:
        return " ".join(f"{flag} {value}" for flag, value in self.varied.items())

    @property
    def passed(self) -> bool:
        return not self.error and all(fact.found for fact in self.recall)

    def with_samples(self, samples: Sequence[Sample]) -> "Result":
        figures: dict[str, Any] = {"samples": tuple(samples)}
        if self.source == RECALL:  # its later questions find the text cached
            return replace(self, **figures)
        timed = {"first_token_seconds": True, "decode_tps": self.n_gen > 0}
        timed["prefill_tps"] = self.n_prompt > 0 or self.source in PROMPTS
        for name in filter(timed.get, timed):
            values = (getattr(sample, name) for sample in samples)
            figures[name], figures[f"{name}_spread"] = mean_and_spread(values)
        if drafted := sum(sample.drafted_tokens for sample in samples):
            figures["draft_acceptance"] = sum(each.accepted_tokens for each in samples) / drafted
        if samples and self.source in PROMPTS:
            figures["reasoning_tokens"] = fmean(sample.reasoning_tokens for sample in samples)
        return replace(self, **figures)


def mean_and_spread(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None, stdev(known) if len(known) > 1 else None

"""What a plan for NInfer can give up, in which order, and what would win it back."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tightfit.ninfer.budget import Room
from tightfit.plan.concessions import larger_need
from tightfit.plan.plan import Concession
from tightfit.settings import Settings, as_flags


@dataclass(frozen=True)
class ConcessionStep:
    code: str  # the steps of one code set the same settings
    values: Mapping[str, Any]
    phrase: str  # which follows "Running"

    def is_taken(self, settings: Settings) -> bool:
        return all(getattr(settings, name) == value for name, value in self.values.items())


def _kv_type(kind: str) -> ConcessionStep:
    return ConcessionStep("kv-type", {"kv_k": kind, "kv_v": kind}, f"with a {kind} KV cache")


def _chunk(tokens: int) -> ConcessionStep:
    return ConcessionStep("ubatch", {"ubatch": tokens}, f"with a prefill chunk of {tokens}")


def _vision(tokens: int) -> ConcessionStep:
    phrase = f"with at most {tokens:,} tokens of pictures" if tokens else "without vision"
    return ConcessionStep("vision", {"vision": tokens > 0, "vision_tokens": tokens}, phrase)


# The cheapest first: any number of these is better than one later one. The context comes last.
LADDER = (
    _kv_type("q8_0"),
    ConcessionStep(
        "host-embeddings", {"host_embeddings": True}, "with the token embeddings in RAM"
    ),
    _chunk(896),
    ConcessionStep("cuda-graphs", {"cuda_graphs": False}, "without CUDA graphs"),
    _chunk(512),
    _vision(1024),
    _chunk(256),
    ConcessionStep("drafts", {"spec_type": "none", "draft_tokens": 0}, "without MTP drafts"),
    _kv_type("q4_0"),
    _vision(0),
)
_MESSAGES = {
    "kv-type": "The KV cache is {got.kv_k} instead of {better.kv_k}.",
    "host-embeddings": "The token embeddings stay in RAM, and the card reads them from there.",
    "ubatch": "Prompts are read {got.ubatch} tokens at a time, not {better.ubatch}.",
    "cuda-graphs": "CUDA graphs are off, which costs about 2% of the decoding speed.",
    "vision": "A prompt holds {got.vision_tokens:,} tokens of pictures, not "
    "{better.vision_tokens:,}.",
    "drafts": "MTP drafts are off.",
}


def candidates(requested: Settings, pinned: Collection[str]) -> list[Settings]:
    """Every way to take the steps that the pins allow, the cheapest first."""
    options: dict[str, list[tuple[int, Mapping[str, Any]]]] = {}
    for rank, step in enumerate(LADDER):
        if not any(name in pinned for name in step.values):
            options.setdefault(step.code, [(0, {})]).append((2**rank, step.values))
    ways = sorted(product(*options.values()), key=lambda way: sum(cost for cost, _ in way))
    return [
        replace(requested, **{name: value for _, values in way for name, value in values.items()})
        for way in ways
    ]


def steps_between(better: Settings, worse: Settings) -> list[ConcessionStep]:
    """Those that `worse` takes and that go further than `better` does."""
    return [
        step
        for rank, step in enumerate(LADDER)
        if step.is_taken(worse)
        and not any(each.code == step.code and each.is_taken(better) for each in LADDER[rank:])
    ]


def list_concessions(room: Room, chosen: Settings, requested: Settings) -> Iterator[Concession]:
    def need(better: Settings) -> tuple[str, int]:
        budget = room.budget(better)
        return larger_need(budget.vram_shortfall, budget.ram_shortfall)

    for step in steps_between(requested, chosen):
        change = {name: getattr(requested, name) for name in step.values}
        if step == _kv_type("q4_0"):
            change = dict(_kv_type("q8_0").values)
        better = replace(chosen, **change)
        message = _MESSAGES[step.code].format(got=chosen, better=better)
        if step == _vision(0):
            message = "The model cannot see images."
        yield Concession(step.code, message, *need(better), as_flags(change))
    if chosen.context < requested.context:
        message = f"The context is {chosen.context:,} tokens instead of {requested.context:,}."
        yield Concession("context", message, *need(replace(chosen, context=requested.context)))

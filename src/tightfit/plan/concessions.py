"""What a plan can give up in order to fit, and what would win it back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tightfit.model.shape import Shape
from tightfit.plan.budget import budget_for
from tightfit.plan.defaults import cache_type_obstacle
from tightfit.plan.placement import Placer
from tightfit.plan.plan import Concession
from tightfit.plan.vram import with_all_dense_layers
from tightfit.settings import Settings, as_flags
from tightfit.units import format_size


@dataclass(frozen=True)
class ConcessionRule:
    code: str
    steps: tuple[Mapping[str, Any], ...]  # ever more frugal values for the same settings
    describe: Callable[[Settings, Settings], str]  # the better settings, and those planned
    applies: Callable[[Shape], object] = lambda shape: True

    @property
    def names(self) -> set[str]:
        return set(self.steps[0])

    def options(self, shape: Shape, settings: Settings, requested: Settings) -> list[Settings]:
        """Return `settings` with the requested values, and then with each step that is allowed."""
        steps = [{name: getattr(requested, name) for name in self.names}, *self.steps]
        steps = steps if self.applies(shape) else steps[:1]
        changed = (replace(settings, **step) for step in steps)
        return [option for option in changed if not cache_type_obstacle(shape, option)]


DRAFTS = ConcessionRule(
    "drafts", ({"spec_type": "none", "draft_tokens": 0},), lambda *_: "MTP drafts are off."
)
KV_TYPE = ConcessionRule(
    "kv-type",
    tuple({"kv_k": kind, "kv_v": kind} for kind in ("q8_0", "q4_0")),
    lambda better, got: f"The KV cache is {got.kv_k} instead of {better.kv_k}.",
)
UBATCH = ConcessionRule(
    "ubatch",
    ({"ubatch": 256}, {"ubatch": 128}),
    lambda better, got: (
        f"Prompts are read {got.ubatch} tokens at a time, not {better.ubatch}."
        + " Some models, such as Gemma, then see a picture in less detail." * got.vision
    ),
)
VISION_ON_CPU = ConcessionRule(
    "vision-on-cpu", ({"vision_on_gpu": False},), lambda *_: "Images are read on the CPU."
)
# The cheapest first. Dense layers on the GPU come after all of these, and the context last.
CONCESSION_RULES = (
    ConcessionRule(
        "pipeline", ({"pipeline": False},), lambda *_: "The GPUs take turns on a prompt."
    ),
    UBATCH,
    ConcessionRule(
        "checkpoints",
        ({"checkpoints": 1},),
        lambda *_: "Only one checkpoint is kept, so an edited conversation is read again.",
    ),
    VISION_ON_CPU,
    ConcessionRule(
        "draft-on-cpu",
        ({"draft_gpu_layers": 0},),
        lambda *_: "The draft model runs on the CPU.",
        lambda shape: shape.draft_model,
    ),
    DRAFTS,
    KV_TYPE,
    ConcessionRule("vision", ({"vision": False},), lambda *_: "The model cannot see images."),
)


def list_concessions(placer: Placer, chosen: Settings, requested: Settings) -> Iterator[Concession]:
    requested = replace(requested, ubatch=max(requested.ubatch, chosen.ubatch))
    for rule in CONCESSION_RULES:
        options = rule.options(placer.rig.shape, chosen, requested)
        if position := options.index(chosen):
            better = options[position - 1 if rule is KV_TYPE else 0]
            change = {name: getattr(better, name) for name in rule.steps[0]}
            message = rule.describe(better, chosen)
            tier, needs = _room_for(placer, chosen, change)
            if needs or rule is not DRAFTS:  # drafts that fit were left out for being slower
                yield Concession(rule.code, message, tier, needs, as_flags(change))
    if spilled := placer.dense_spilled(chosen):
        message = f"{format_size(spilled)} of dense weights are computed on the CPU."
        whole = with_all_dense_layers(placer.rig, chosen, placer.pinned)
        yield Concession(
            "dense-on-cpu", message, "vram", budget_for(placer.rig, whole).vram_shortfall
        )
    if chosen.context < requested.context:
        message = f"The context is {chosen.context:,} tokens instead of {requested.context:,}."
        longer = placer.budget(replace(chosen, context=requested.context))
        yield Concession(
            "context", message, *larger_need(longer.vram_shortfall, longer.ram_shortfall)
        )


def _room_for(placer: Placer, chosen: Settings, change: Mapping[str, Any]) -> tuple[str, int]:
    """What the change needs if every weight is to stay where it is."""
    before = placer.budget(chosen)
    after = budget_for(placer.rig, replace(placer.place(chosen), **change))
    to_disk = after.experts_on_disk - before.experts_on_disk
    return larger_need(after.vram_shortfall, after.ram_shortfall + to_disk)


def larger_need(vram: int, ram: int) -> tuple[str, int]:
    return ("vram", vram) if vram > ram else ("ram", ram)

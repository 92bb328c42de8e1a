"""What a plan can give up in order to fit, the cheapest first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tightfit.model.shape import Shape
from tightfit.plan.wishes import cache_type_obstacle
from tightfit.settings import Settings


@dataclass(frozen=True)
class Sacrifice:
    code: str
    steps: tuple[Mapping[str, Any], ...]  # ever more frugal values for the same settings
    describe: Callable[[Settings, Settings], str]  # of what was wished and what is planned

    @property
    def names(self) -> set[str]:
        return set(self.steps[0])

    def undo(self, settings: Settings, wished: Settings) -> Settings:
        return replace(settings, **{name: getattr(wished, name) for name in self.names})

    def options(self, shape: Shape, settings: Settings) -> list[Settings]:
        changed = (replace(settings, **step) for step in self.steps)
        return [option for option in changed if not cache_type_obstacle(shape, option)]


KV_TYPE = Sacrifice(
    "kv-type",
    tuple({"kv_k": kind, "kv_v": kind} for kind in ("q8_0", "q4_0")),
    lambda wished, got: f"The KV cache is {got.kv_k} instead of {wished.kv_k}.",
)
SACRIFICES = (
    Sacrifice(
        "ubatch",
        ({"ubatch": 256}, {"ubatch": 128}),
        lambda wished, got: f"Prompts are read {got.ubatch} tokens at a time, not {wished.ubatch}.",
    ),
    Sacrifice(
        "checkpoints",
        ({"checkpoints": 1},),
        lambda *_: "Only one checkpoint is kept, so an edited conversation is read again.",
    ),
    Sacrifice("vision", ({"vision": False},), lambda *_: "The model cannot see images."),
    KV_TYPE,
)

"""Rotary position embeddings: their base, and the ways to stretch them over a longer context."""

from dataclasses import dataclass

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from tightfit.model.convert.fields import Fields
from tightfit.model.convert.files import damaged, unconvertible

# The engine takes no other values of these from a Llama or Granite file.
_YARN_DEFAULTS = {
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale_all_dim": None,
    "truncate": True,
}


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: str = "default"
    factor: float = 1
    original_context: int = 0
    # llama3 slows the dimensions that turn fewer times than this within the original context.
    slow_turns: float = 1
    fast_turns: float = 4

    def add_to(self, writer: GGUFWriter) -> None:
        writer.add_rope_freq_base(self.base)
        if self.scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.scaling))
            writer.add_rope_scaling_factor(self.factor)
        if self.scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.original_context)

    def frequency_divisors(self, head_size: int) -> NDArray[np.float32] | None:
        """llama3 scaling, which the engine reads from a tensor and not from the metadata."""
        if self.scaling != "llama3":
            return None
        frequencies = self.base ** -(np.arange(0, head_size, 2) / head_size)
        turns = self.original_context * frequencies / (2 * np.pi)
        speeds = np.interp(turns, (self.slow_turns, self.fast_turns), (1 / self.factor, 1))
        return np.asarray(1 / speeds, np.float32)


def read_rope(config: Fields, context: int, source: str) -> Rope:
    # transformers 5 renamed rope_scaling, and moved rope_theta into it.
    values = config.values.get("rope_parameters") or config.values.get("rope_scaling") or {}
    if not isinstance(values, dict):
        raise damaged(config.origin, f"its rope scaling is {values!r}, not an object")
    fields = Fields(values, config.origin)
    base = fields.number("rope_theta", config.number("rope_theta", 10_000))
    scaling = values.get("rope_type") or values.get("type") or "default"
    if scaling in ("default", "dynamic"):  # dynamic scaling begins only beyond the context
        return Rope(base)
    if scaling not in ("linear", "llama3", "yarn"):
        raise unconvertible(source, f"its rope scaling is {scaling}, not linear, llama3 or yarn")
    if scaling == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            if values.get(key) not in (None, default):
                raise unconvertible(source, f"its yarn scaling sets {key}")
    return Rope(
        base,
        scaling,
        factor=fields.number("factor"),
        original_context=fields.count("original_max_position_embeddings", context),
        slow_turns=fields.number("low_freq_factor", 1),
        fast_turns=fields.number("high_freq_factor", 4),
    )

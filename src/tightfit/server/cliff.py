"""Notice prompt speed collapsing, which is the only sign of VRAM spilling into RAM."""

from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Any

_FEWEST_TOKENS = 128
_FULL_BATCH = 512
_CLIFF = 3
_HICCUP_SECONDS = 1  # any busy machine delays a short prompt by less than this


@dataclass(frozen=True)
class _Sample:
    tokens: int
    depth: float
    speed: float

    def least_speed_for(self, other: "_Sample") -> float:
        """At worst, a token's time is all attention, and a batch's time is all overhead."""
        deeper = min((self.depth + _FULL_BATCH) / (other.depth + _FULL_BATCH), 1)
        shorter = min(min(other.tokens, _FULL_BATCH) / min(self.tokens, _FULL_BATCH), 1)
        return self.speed * deeper * shorter


class CliffWatch:
    def __init__(self) -> None:
        self.fallen = False
        self._usual: deque[_Sample] = deque(maxlen=20)

    def note(self, timings: dict[str, Any], alone: bool) -> str | None:
        """A warning, once for each fall. Requests that ran side by side slow each other."""
        tokens, speed = timings["prompt_n"], timings["prompt_per_second"]
        if tokens < _FEWEST_TOKENS or not speed or not alone:
            return None
        sample = _Sample(tokens, timings["cache_n"] + tokens / 2, speed)
        least = median([each.least_speed_for(sample) for each in self._usual] or [0])
        is_slow = len(self._usual) > 1 and speed < least / _CLIFF
        if is_slow and tokens / speed - tokens / least < _HICCUP_SECONDS:
            return None
        had_fallen, self.fallen = self.fallen, is_slow
        if not self.fallen:
            self._usual.append(sample)
        if had_fallen or not self.fallen:
            return None
        return (
            f"Prompt speed fell to {speed:,.0f} tokens/s, where earlier prompts promised at least "
            f"{least:,.0f}. Another program may have taken VRAM, RAM or the CPU. Close it, or "
            "start tightfit again to plan with what is left."
        )

"""What one request took."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sample:
    prompt_tokens: int  # that were computed
    cached_tokens: int | None  # None where the server does not say
    prefill_seconds: float
    generated_tokens: int
    decode_seconds: float  # from the first token to the last
    first_token_seconds: float  # as the client saw it
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_tokens: int = 0
    clock: str = "engine"  # or "client"

    @classmethod
    def of_timings(
        cls, timings: Mapping[str, Any], first_token_seconds: float, reasoning_tokens: int = 0
    ) -> "Sample":
        if not math.isfinite(timings["prompt_ms"] + timings["predicted_ms"]):
            raise ValueError("a time that is no number")
        return cls(
            prompt_tokens=int(timings["prompt_n"]),
            cached_tokens=int(timings["cache_n"]) if "cache_n" in timings else None,
            prefill_seconds=timings["prompt_ms"] / 1000,
            generated_tokens=int(timings["predicted_n"]),
            decode_seconds=timings["predicted_ms"] / 1000,
            first_token_seconds=first_token_seconds,
            drafted_tokens=int(timings.get("draft_n") or 0),
            accepted_tokens=int(timings.get("draft_n_accepted") or 0),
            reasoning_tokens=int(timings.get("reasoning_n") or reasoning_tokens),
        )

    @property
    def prefill_tps(self) -> float | None:
        timed = self.prompt_tokens > 0 and self.prefill_seconds > 0
        return self.prompt_tokens / self.prefill_seconds if timed else None

    @property
    def decode_tps(self) -> float | None:
        """The first token comes out of the prompt's batch, and so is not counted."""
        timed = self.generated_tokens > 1 and self.decode_seconds > 0
        return (self.generated_tokens - 1) / self.decode_seconds if timed else None

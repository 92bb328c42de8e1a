"""What saving, restoring and recomputing cost, as measured so far."""

from dataclasses import dataclass

from tightfit.model.shape import Shape
from tightfit.plan.caches import cells, checkpoint_bytes, kv_bytes, streams
from tightfit.settings import Settings
from tightfit.units import MiB

_UNNOTICED_SECONDS = 0.25
_MEASURABLE_TOKENS, _MEASURABLE_BYTES = 256, 64 * MiB


@dataclass
class TransferSpeeds:
    """Until they are measured: a small machine's."""

    prompt_tokens: float = 100.0
    restored_bytes: float = 500e6

    def note_prompt(self, tokens: int, seconds: float) -> None:
        if tokens >= _MEASURABLE_TOKENS and seconds > 0:
            self.prompt_tokens = tokens / seconds

    def note_restore(self, size: int, seconds: float) -> None:
        if size >= _MEASURABLE_BYTES and seconds > 0:
            self.restored_bytes = size / seconds

    def seconds_spared(self, tokens: int, size: int) -> float:
        """By restoring `size` bytes instead of computing `tokens`. A close call restores."""
        restoring = max(size / self.restored_bytes - _UNNOTICED_SECONDS, 0)
        return tokens / self.prompt_tokens - restoring


def state_size(shape: Shape, settings: Settings, length: int) -> int:
    """About that of a slot's file, with all of its checkpoints."""
    cache = sum(
        kv_bytes(layer, settings) * min(length / cells(layer, settings), 1)
        for layer in shape.layers
    )
    recurrent = sum(layer.state_bytes for layer in shape.layers)
    return int(cache / streams(settings)) + recurrent + checkpoint_room(shape, settings)


def checkpoint_room(shape: Shape, settings: Settings) -> int:
    return settings.checkpoints * checkpoint_bytes(shape, settings)

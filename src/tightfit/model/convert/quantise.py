"""Q8_0, with the bytes of `gguf.quantize` in a fraction of its time."""

import numpy as np
from numpy.typing import NDArray

_BLOCK_VALUES = 32
_BLOCK = np.dtype([("scale", "<f2"), ("steps", "i1", _BLOCK_VALUES)])
# Adding this and truncating rounds halves away from zero, as ggml does. 0.5 itself would also
# round up the float just below a half.
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def quantise(values: NDArray[np.float32]) -> bytes:
    """Encode a flat array of whole blocks. It is overwritten: allocating is most of the cost."""
    scratch = np.abs(values)
    # Non-negative floats sort like their bits, and numpy finds an integer maximum faster.
    starts = np.arange(0, len(values), _BLOCK_VALUES)
    scales = np.maximum.reduceat(scratch.view(np.int32), starts).view(np.float32) / 127
    with np.errstate(divide="ignore", over="ignore"):
        inverses = 1 / scales
    inverses[np.isinf(inverses)] = 0
    steps = values.reshape(-1, _BLOCK_VALUES)
    steps *= inverses[:, None]
    values += np.copysign(_ALMOST_HALF, values, out=scratch)
    blocks = np.empty(len(scales), _BLOCK)
    blocks["scale"], blocks["steps"] = scales, steps.astype(np.int8)
    return blocks.tobytes()

"""Read from an engine's log what it allocated, or projected that it would."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tightfit.machine.machine import Gpu
from tightfit.plan.plan import RAM
from tightfit.units import MiB

Sizes = dict[str, Counter[str]]  # bytes by device, and then by part

_BUFFER = re.compile(r"(\w+): +(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_PARTS = {"model": "weights", "KV": "kv", "RS": "state", "compute": "compute"}
_NEW_CONTEXT = "constructing llama_context"
_BREAKDOWN = re.compile(r"\| +- (\S+).*?(\d+) = +(\d+) \+ +(\d+) \+ +(\d+)(?:\)| +\|)")


def allocated(log: Iterable[str], gpus: Sequence[Gpu]) -> Sizes:
    """The weights and the main context's buffers; not a draft context's, nor the projector's."""
    sizes: Sizes = defaultdict(Counter)
    computes: dict[str, int] = {}
    contexts = 0
    for line in log:
        contexts += _NEW_CONTEXT in line
        if contexts > 1 or "clip_model_loader" in line:
            break
        if match := _BUFFER.search(line):
            _, buffer, kind, mebibytes = match.groups()
            size = round(float(mebibytes) * MiB)
            if kind == "compute":  # it may be reserved more than once
                size, computes[buffer] = size - computes.get(buffer, 0), size
            sizes[_device(buffer, gpus)][_PARTS[kind]] += size
    return sizes


def projected(log: Iterable[str], gpus: Sequence[Gpu]) -> Sizes:
    """The first complete breakdown, all rows summed: the engine's own total omits repacking."""
    sizes: Sizes = defaultdict(Counter)
    blas = False
    for line in log:
        blas |= " - BLAS " in line
        if match := _BREAKDOWN.search(line):
            parts = zip(("weights", "caches", "compute"), match.groups()[2:], strict=True)
            sizes[_device(match[1], gpus)].update({part: int(n) * MiB for part, n in parts})
        elif sizes:
            if blas and not gpus:  # it shares the CPU's buffer, which is then listed for both
                sizes[RAM]["compute"] //= 2
            return sizes
    return {}


def _device(buffer: str, gpus: Sequence[Gpu]) -> str:
    names = {gpu.device: gpu.device for gpu in gpus}
    for worker in {gpu.name for gpu in gpus if gpu.remote}:
        # A worker's buffers are named after its address, and numbered within that worker.
        own = (gpu.device for gpu in gpus if gpu.name == worker)
        names |= {f"RPC{number}[{worker}]": device for number, device in enumerate(own)}
    return names.get(buffer, RAM)

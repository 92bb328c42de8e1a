"""What a card gets done for each byte per second of its memory's rated bandwidth.

Within one generation, makers scale the cores with the memory, so that two ratios describe all of
its cards. docs/internals.md has the measurements that they come from.
"""

import re
from typing import NamedTuple

from tightfit.machine.machine import Gpu


class Generation(NamedTuple):
    reads: float  # the share of the bandwidth that decoding reaches
    products: float  # multiplications in a prompt, for each byte of the bandwidth
    pcie: int
    replays_graphs: bool = True  # or else the CPU launches each kernel of each token


_PASCAL = Generation(0.55, 15, 3, replays_graphs=False)
_OTHER_MAKER = Generation(0.65, 26, 4)
_RDNA4 = Generation(0.65, 45, 5)
# The newest first, each with its lowest compute capability and its cards' names.
_NVIDIA = (
    ((10, 0), r"Blackwell|RTX 50[5-9]0", Generation(0.8, 60, 5)),
    ((8, 9), r"\bAda\b|RTX 40[5-9]0", Generation(0.8, 80, 4)),
    ((8, 0), r"RTX (30[5-9]0|A\d)", Generation(0.8, 43, 4)),
    ((7, 0), r"RTX", Generation(0.7, 30, 3)),
    ((0, 0), r"GTX|Quadro [MP]\d|Tesla [MP]\d", _PASCAL),
)
_USUAL_NVIDIA = _NVIDIA[2][2]


def generation_of(gpu: Gpu) -> Generation:
    if re.search(r"GTX 16\d0", gpu.name, re.I):  # Turing without its tensor cores
        return _PASCAL._replace(replays_graphs=True)
    if re.search(r"RX 90\d0|PRO R9\d00", gpu.name, re.I):
        return _RDNA4
    for capability, names, generation in _NVIDIA:
        stated = gpu.compute_capability
        if stated >= capability if stated else re.search(names, gpu.name, re.I):
            return generation
    return _USUAL_NVIDIA if gpu.backend == "CUDA" else _OTHER_MAKER

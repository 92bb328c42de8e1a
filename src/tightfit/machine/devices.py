"""Decide which of an engine's devices to plan with, and what is really free on them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tightfit.machine.machine import Gpu

# Not every engine says which devices are integrated.
_INTEGRATED = re.compile(
    r"\b(UHD|HD|Iris)\b.*Graphics|Intel\S* (Arc\S* )?(\d+[VT] )?(Graphics|GPU)(?! \((BMG|DG))"
    r"|Radeon\S* (RX )?(Vega \d+ )?Graphics(?! \(RADV)|Radeon\S* \d{3}M|Radeon\S* 80\d0S"
    r"|RADV (RENOIR|REMBRANDT|RAPHAEL|PHOENIX|RAVEN|VANGOGH|GFX1103|GFX115)|Adreno|Mali",
    re.I,
)


def is_integrated(gpu: Gpu) -> bool:
    if gpu.name.startswith("Apple"):  # which the engine lists as a card
        return True
    if gpu.integrated is None:
        return not gpu.remote and _INTEGRATED.search(gpu.name) is not None
    return gpu.integrated


def usable_gpus(devices: Sequence[Gpu], cards: Sequence[Gpu] = ()) -> tuple[Gpu, ...]:
    """The devices with memory of their own, each card once, completed from NVML's `cards`.

    RPC workers come first, as in the engine.
    """
    own = [gpu for gpu in devices if gpu.vram and not is_integrated(gpu)]
    native = {_model(gpu) for gpu in own if gpu.backend != "Vulkan"}
    unmatched, usable = list(cards), []
    for gpu in own:
        if gpu.backend == "Vulkan" and _model(gpu) in native:
            continue
        if card := next((card for card in unmatched if _model(card) == _model(gpu)), None):
            unmatched.remove(card)
            # Vulkan can overlook other programs' memory, and CUDA counts its own context as used,
            # which the budget counts again. The driver's figure is right for both.
            free = min(card.vram - card.vram_used, gpu.vram)
            if sum(_model(other) == _model(gpu) for other in cards) > 1:  # which is which is unsure
                free = min(free, gpu.vram - gpu.vram_used)
            gpu = replace(card, device=gpu.device, vram=gpu.vram, vram_used=gpu.vram - free)
        usable.append(gpu)
    return tuple(sorted(usable, key=lambda gpu: not gpu.remote))


def _model(gpu: Gpu) -> str:
    return gpu.name.lower().removeprefix("nvidia ")

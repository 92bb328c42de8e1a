"""Where NInfer runs, and the steps for whoever is elsewhere."""

import re
from collections.abc import Sequence

from tightfit.machine.machine import Gpu

USE_A_GGUF = "Name a GGUF file of this model instead, which llama.cpp runs on any machine."
NATIVE_WINDOWS = (
    "NInfer is made for Linux, and on Windows exists only as third-party ports. Run `wsl "
    "--install`, and inside WSL2 build NInfer and install tightfit; keep the model out of /mnt."
)
_CAPABILITY = (12, 0)
_NAMES = re.compile(r"RTX 50[5-9]0|RTX PRO \d+ Blackwell", re.I)


def is_supported(card: Gpu) -> bool:
    if card.compute_capability:
        return card.compute_capability == _CAPABILITY
    return _NAMES.search(card.name) is not None


def best_card(cards: Sequence[Gpu]) -> Gpu | None:
    return max(cards, key=lambda gpu: (is_supported(gpu), gpu.vram - gpu.vram_used), default=None)


def card_obstacle(card: Gpu | None) -> str | None:
    if card and is_supported(card):
        return None
    found = "there is no GPU to use"
    if card and card.compute_capability:
        found = "the {} has {}.{}".format(card.name, *card.compute_capability)
    elif card:
        found = f"the {card.name} is not known to be one"
    return f"NInfer needs an RTX 50 card, of compute capability 12.0, and {found}.\n{USE_A_GGUF}"

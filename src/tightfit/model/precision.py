"""How precisely a file holds a model's weights, and the same model at another precision."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

from tightfit.model.drafts import main_blocks
from tightfit.model.header import Tensor
from tightfit.model.model import Model, block_of
from tightfit.model.spec import HubSpec

_EMBEDDINGS = "token_embd.weight"
_COARSEST_EMBEDDINGS = 2.625  # bits; llama.cpp's recipes give them Q2_K or better
_OLD_FORMAT = re.compile(r"Q[45]_[01](_\d_\d)?")


@dataclass(frozen=True)
class Quantisation:
    """One of the models that a repository offers."""

    spec: HubSpec  # which fetches it
    label: str  # the quantisation that its name states, if any
    size: int  # of its shards
    is_default: bool = False
    stored_by: str | None = None  # the tool that has downloaded it
    model: Model | None = None
    error: str | None = None  # why it cannot be read or planned

    @cached_property
    def bits(self) -> float:
        return bits_per_weight(self.model) if self.model else 0

    @property
    def grade(self) -> int:
        """The N of an "N-bit file". Its name counts unless the header shows fewer bits."""
        named = re.search(r"\d+", self.label)
        return min(int(named[0]), round(self.bits)) if named else int(self.bits)

    @property
    def quality(self) -> tuple[float, ...]:
        """A key that sorts the best last. Bits beyond Q8_0's buy nothing."""
        is_current = not _OLD_FORMAT.fullmatch(self.label)
        bits = self.bits if self.grade < 8 else -self.bits
        return min(self.grade, 8), is_current, round(bits, 1), "_K" in self.label, bits


def bits_per_weight(model: Model) -> float:
    """Return the mean over the layers, since embeddings would outweigh those of a small model."""
    tensors = [each for each in model.tensors.values() if block_of(each) is not None]
    return 8 * sum(each.size for each in tensors) / (sum(map(_values, tensors)) or 1)


def shrunk(model: Model, share: float) -> Model:
    """Return the model with that share of each matrix's bytes.

    Embeddings stay in RAM, so the smallest ones leave the most of a file's size for a card.
    """
    is_tied, is_f32 = "output.weight" not in model.tensors, bits_per_weight(model) > 24

    def smaller(tensor: Tensor) -> Tensor:
        # What a file of fewer bits holds in F32, such as a router, is never quantised.
        if len(tensor.shape) < 2 or (tensor.size >= 4 * _values(tensor) and not is_f32):
            return tensor
        size = tensor.size * share
        if tensor.name == _EMBEDDINGS and not is_tied:
            size = min(size, _values(tensor) * _COARSEST_EMBEDDINGS / 8)
        return replace(tensor, size=math.ceil(size))

    shards = (
        replace(file, header=replace(file.header, tensors=tuple(map(smaller, file.header.tensors))))
        for file in model.shards
    )
    return replace(model, shards=tuple(shards))


def size_without_drafts(model: Model) -> int:
    """Return the bytes of its weights, less the MTP blocks that other files of it may lack."""
    blocks = main_blocks(model)
    return sum(each.size for each in model.tensors.values() if (block_of(each) or 0) < blocks)


def _values(tensor: Tensor) -> int:
    return math.prod(tensor.shape)

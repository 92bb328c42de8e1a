"""Open a LoRA, and check from its header that it was made for a model."""

import hashlib
from collections import Counter, defaultdict
from io import BufferedReader
from pathlib import Path
from typing import cast

from tightfit.errors import BadInput
from tightfit.model.header import MAGIC, Header, Tensor, describe_foreign, opened, read_header
from tightfit.model.model import Adapter, Model

_HALVES = ("lora_a", "lora_b")
_CONVERT = "llama.cpp's convert_lora_to_gguf.py makes one from a PEFT adapter."


def open_adapter(path: Path, model: Model) -> Adapter:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Give --lora a .gguf file. {_CONVERT}")
    with opened(path) as file:
        if not (start := file.read(64)).startswith(MAGIC):
            raise BadInput(f"{path} is not a GGUF LoRA: {describe_foreign(start)}. {_CONVERT}")
        header = read_header(path)
        kind = header.metadata.get("general.type"), header.metadata.get("adapter.type")
        if kind != ("adapter", "lora"):
            raise BadInput(f"{path} is a GGUF file, but no LoRA. {_CONVERT}")
        if mismatch := _mismatch(header, model):
            raise BadInput(
                f"The LoRA {path} does not suit {model.name}: {mismatch}. "
                "Use the model that it was trained on."
            )
        file.seek(0)
        digest = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
    return Adapter(path.absolute(), header, digest)


def adapted_tensors(model: Model) -> tuple[tuple[Tensor, int], ...]:
    """Return each of the model's tensors that has LoRAs, with their bytes."""
    sizes: Counter[str] = Counter()
    for adapter in model.adapters:
        for name, halves in _pairs(adapter.header).items():
            sizes[name] += sum(half.size for half in halves.values())
    return tuple((model.tensors[name], size) for name, size in sizes.items())


def _pairs(header: Header) -> dict[str, dict[str, Tensor]]:
    """Group the tensors by the one that they adapt. The engine passes over norms."""
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in header.tensors:
        if not tensor.name.endswith("_norm.weight"):
            name, _, half = tensor.name.rpartition(".")
            pairs[name][half] = tensor
    return pairs


def _mismatch(header: Header, model: Model) -> str | None:
    if (architecture := header.metadata.get("general.architecture")) != model.architecture:
        return f"it is for the architecture {architecture}, and the model is {model.architecture}"
    if not (pairs := _pairs(header)):
        return "it adapts no tensor"
    for name, halves in pairs.items():
        if sorted(halves) != list(_HALVES):
            return f"its {name} is not a pair of lora_a and lora_b"
        if not (base := model.tensors.get(name)):
            return f"it adapts {name}, which the model lacks"
        a, b, ours = (_padded(each) for each in (*map(halves.__getitem__, _HALVES), base))
        if name.endswith("token_embd.weight"):  # whose halves are stored the other way round
            theirs, is_pair = (b[1], a[1], 1), a[0] == b[0]
        else:
            theirs, is_pair = (a[0], b[1], a[2]), a[1:] == (b[0], b[2])
        if not is_pair:
            return f"the two halves of its {name} have different ranks"
        if theirs != ours:
            return f"its {name} is {_spelled(theirs)}, and the model's is {_spelled(ours)}"
    return None


def _padded(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 1, 1)[:3]


def _spelled(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape if shape[2] > 1 else shape[:2]))

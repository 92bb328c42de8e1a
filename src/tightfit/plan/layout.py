"""Which device the engine gives each layer and tensor, for given Settings."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from tightfit.machine.machine import Gpu
from tightfit.model.header import Tensor
from tightfit.model.model import holds_experts
from tightfit.model.shape import Layer, Shape
from tightfit.settings import Settings

HOST = -1
# What --n-cpu-moe and --n-cpu-ffn move.
MOE_PATTERN = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
FFN_PATTERN = r"\.ffn_(up|down|gate)\."


class TensorGroup(NamedTuple):
    """A layer's tensors that always go to the same device."""

    role: str  # "moe", "ffn" or "other"
    experts: bool
    forced: str | None  # by -ot
    size: int
    largest: int
    values: int  # its weights, each of which multiplies once for a token
    names: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    devices: list[int]  # of each block, and then of the output
    inputs: Counter[int]  # bytes by device; the embeddings leave RAM only by -ot
    dense: Counter[int]
    experts: Counter[int]
    largest_on_host: int  # of the blocks' tensors


def loaded_layers(shape: Shape, settings: Settings) -> tuple[Layer, ...]:
    """Those of the model's own file. A draft file is neither divided nor paged."""
    with_drafts = (settings.mtp_tokens or shape.drafts_always_loaded) and not shape.draft_file
    return shape.layers + (shape.draft_layers if with_drafts else ())


def layer_count(shape: Shape) -> int:
    """What -ngl counts: every block, an unused MTP block too, and the output."""
    return shape.blocks + 1


def layer_devices(shape: Shape, settings: Settings, gpu_count: int) -> list[int]:
    count = layer_count(shape)
    offloaded = min(settings.gpu_layers, count) if gpu_count else 0
    shares = settings.tensor_split or (1,)
    ends = [end / sum(shares) for end in accumulate(shares)]
    spread = [bisect_right(ends, index / offloaded) for index in range(offloaded)]
    return [HOST] * (count - offloaded) + spread


def cache_devices(settings: Settings, devices: list[int]) -> list[int]:
    """Return where each layer's KV cache and recurrent state lie."""
    return devices if settings.kv_offload else [HOST] * len(devices)


def draft_device(shape: Shape, settings: Settings, gpus: Sequence[Gpu], devices: list[int]) -> int:
    """A draft in a file of its own goes where the model's output is, unless a flag places it."""
    if not (shape.draft_file or settings.spec_type == "draft-simple"):
        return devices[len(shape.layers)]
    if settings.draft_gpu_layers == 0 or not gpus:
        return HOST
    if settings.draft_devices:
        return _index_of(settings.draft_devices[0], gpus)
    if devices[-1] == HOST and settings.draft_gpu_layers and model_gpu_count(settings, gpus):
        return 0
    return devices[-1]


def model_gpu_count(settings: Settings, gpus: Sequence[Gpu]) -> int:
    """Count the GPUs that the model may use. One that is only for its draft comes after them."""
    if settings.devices == ("none",):
        return 0
    named = 1 if settings.split_mode == "none" else len(settings.devices)
    return min(named or len(gpus), len(gpus))


def adapter_bytes(
    shape: Shape, settings: Settings, gpus: Sequence[Gpu], share_of_experts: float = 1
) -> Counter[int]:
    """Count the LoRAs by device. Each lies with the tensor that it adapts, but is never paged."""
    sizes: Counter[int] = Counter()
    if shape.adapters and settings.adapters:
        devices = tensor_devices(shape, settings, gpus)
        devices |= {tensor.name: HOST for tensor in inputs_in_ram(shape, settings, gpus)}
        for tensor, size in shape.adapters:
            share = share_of_experts if holds_experts(tensor) else 1
            sizes[devices.get(tensor.name, HOST)] += int(size * share)
    return sizes


def draft_file_bytes(shape: Shape, home: int) -> Counter[int]:
    """By device, the weights of a draft file that runs on `home`."""
    sizes: Counter[int] = Counter()
    if file := shape.draft_file:
        sizes[HOST] += file.embedding_bytes
        sizes[home] += file.other_bytes + (0 if home == HOST else file.tied_bytes)
    return sizes


def layout_of(shape: Shape, settings: Settings, gpus: Sequence[Gpu]) -> Layout:
    devices = layer_devices(shape, settings, len(gpus))
    dense: Counter[int] = Counter()
    experts: Counter[int] = Counter()
    largest = 0
    for index, group, device in placed_groups(shape, settings, gpus, devices):
        (experts if group.experts else dense)[device] += group.size
        if device == HOST and index < len(devices) - 1:
            largest = max(largest, group.largest)
    if devices[-1] != HOST:
        dense[devices[-1]] += shape.tied_bytes
    if settings.split_mode in ("row", "tensor"):
        dense, experts = (by_shares(sizes, settings) for sizes in (dense, experts))
    inputs: Counter[int] = Counter()
    for tensor in shape.inputs:
        inputs[_index_of(_forced(tensor, settings.tensor_overrides), gpus)] += tensor.size
    if devices[-1] == HOST and shape.ties_twice and not settings.mmap:
        inputs[HOST] += shape.tied_bytes
    return Layout(devices, inputs, dense, experts, largest)


def by_shares(sizes: Counter[int], settings: Settings) -> Counter[int]:
    """Give each GPU its share of all that is on GPUs, as when every tensor is cut up."""
    shares, on_gpus = settings.tensor_split or (1,), sizes.total() - sizes[HOST]
    parts = {index: int(on_gpus * share / sum(shares)) for index, share in enumerate(shares)}
    return Counter({HOST: sizes[HOST], **parts})


def placed_groups(
    shape: Shape, settings: Settings, gpus: Sequence[Gpu], devices: list[int]
) -> Iterator[tuple[int, TensorGroup, int]]:
    """Each loaded group with its layer's index and its device. -ot comes before the rest."""
    kept_back = {"moe": settings.cpu_moe_layers, "ffn": settings.cpu_ffn_layers, "other": 0}
    for index, group in _groups(shape, loaded_layers(shape, settings), settings.tensor_overrides):
        if group.forced:
            yield index, group, _index_of(group.forced, gpus)
        else:
            yield index, group, HOST if index < kept_back[group.role] else devices[index]


@lru_cache(maxsize=16)
def _groups(
    shape: Shape, layers: tuple[Layer, ...], overrides: tuple[tuple[str, str], ...]
) -> list[tuple[int, TensorGroup]]:
    parts = {index: layer.tensors for index, layer in enumerate(layers)}
    parts[layer_count(shape) - 1] = shape.output
    groups = []
    for index, tensors in parts.items():
        alike: dict[tuple[str, bool, str | None], list[Tensor]] = {}
        for tensor in tensors:
            forced = _forced(tensor, overrides)
            alike.setdefault((_role(tensor), holds_experts(tensor), forced), []).append(tensor)
        for key, members in alike.items():
            sizes = [tensor.size for tensor in members]
            values = sum(math.prod(tensor.shape) for tensor in members)
            names = tuple(tensor.name for tensor in members)
            groups.append((index, TensorGroup(*key, sum(sizes), max(sizes), values, names)))
    return groups


def _forced(tensor: Tensor, overrides: tuple[tuple[str, str], ...]) -> str | None:
    return next((to for pattern, to in overrides if re.search(pattern, tensor.name)), None)


def _index_of(buffer: str | None, gpus: Sequence[Gpu]) -> int:
    name = buffer and buffer.lower()
    return next((index for index, gpu in enumerate(gpus) if gpu.device.lower() == name), HOST)


def _role(tensor: Tensor) -> str:
    if re.search(MOE_PATTERN, tensor.name):
        return "moe"
    return "ffn" if re.search(FFN_PATTERN, tensor.name) else "other"


def inputs_in_ram(shape: Shape, settings: Settings, gpus: Sequence[Gpu]) -> list[Tensor]:
    overrides = settings.tensor_overrides
    return [each for each in shape.inputs if _index_of(_forced(each, overrides), gpus) == HOST]


def tensor_devices(shape: Shape, settings: Settings, gpus: Sequence[Gpu]) -> dict[str, int]:
    """The device of each loaded tensor that is used whole, which embeddings in RAM are not."""
    devices = layer_devices(shape, settings, len(gpus))
    groups = placed_groups(shape, settings, gpus, devices)
    placed = {name: device for _, group, device in groups for name in group.names}
    for tensor in shape.inputs:
        device = _index_of(_forced(tensor, settings.tensor_overrides), gpus)
        if device != HOST:
            placed[tensor.name] = device
        elif shape.tied_bytes and tensor.name == "token_embd.weight":
            placed[tensor.name] = devices[-1]
    return placed

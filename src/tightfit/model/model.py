"""A model as the planner and the engine see it: its files, metadata and tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from tightfit.errors import BadInput
from tightfit.model.header import Header, Tensor, Value, read_header

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.I)
_EXPERT_WEIGHTS = re.compile(r"blk\.\d+\.ffn_(gate|up|down|gate_up)_(ch)?exps\.weight")
Role = Literal["chat", "embedding", "rerank"]
POOLINGS = {"mean": 1, "cls": 2, "last": 3, "rank": 4}  # with llama.cpp's numbers
_BLOCK = re.compile(r"blk\.(\d+)\.")
_DRAFT_ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")  # DSpark's is dflash


@dataclass(frozen=True)
class File:
    path: Path
    header: Header

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.header.tensors)

    @property
    def is_draft(self) -> bool:
        """Whether it can only draft for another model."""
        metadata, tensors = self.header.metadata, self.header.tensors
        if metadata.get("general.architecture") in _DRAFT_ARCHITECTURES:
            return True
        is_whole = metadata.get("split.count", 0) in (0, 1)
        has_mtp = any(".nextn." in tensor.name for tensor in tensors)
        return is_whole and has_mtp and not any(block_of(tensor) == 0 for tensor in tensors)


@dataclass(frozen=True)
class Adapter(File):
    """A LoRA."""

    digest: str  # of its contents when it was opened, since the engine keeps a copy of those


@dataclass(frozen=True)
class Model:
    family: ClassVar[str] = "llama.cpp"
    name: str
    shards: tuple[File, ...]
    projector: File | None = None
    draft: File | None = None  # MTP blocks that were published apart
    draft_model: "Model | None" = None  # a small, whole model that drafts for this one
    adapters: tuple[Adapter, ...] = ()

    @property
    def files(self) -> tuple[File, ...]:
        return (*self.shards, *filter(None, [self.projector]), *self.draft_files, *self.adapters)

    @property
    def draft_files(self) -> tuple[File, ...]:
        """What the engine loads as a second model, if it drafts."""
        return self.draft_model.shards if self.draft_model else (*filter(None, [self.draft]),)

    @property
    def path(self) -> Path:
        """The file to give the engine, which finds the other shards beside it."""
        return self.shards[0].path

    @property
    def metadata(self) -> Mapping[str, Value]:
        return self.shards[0].header.metadata

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @property
    def is_causal(self) -> bool:
        return self.metadata.get(f"{self.architecture}.attention.causal") is not False

    @property
    def pooling(self) -> str | None:
        """How it makes one vector or score of an input. None for a model that writes text."""
        if "cls.weight" in self.tensors or "cls.output.weight" in self.tensors:
            return "rank"
        stated = self.metadata.get(f"{self.architecture}.pooling_type")
        unstated = "mean" if "bert" in self.architecture else None
        return next((name for name, number in POOLINGS.items() if number == stated), unstated)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for shard in self.shards for tensor in shard.header.tensors}

    @property
    def has_experts(self) -> bool:
        return any(map(holds_experts, self.tensors.values()))

    @property
    def identity(self) -> tuple[object, ...]:
        """All that its header says. It does not tell two sets of weights with one header apart."""
        tensors = [(each.name, each.shape, each.type) for each in self.tensors.values()]
        return sorted(self.metadata.items()), tensors

    def with_metadata(self, pairs: Collection[tuple[str, Value]]) -> "Model":
        """Return it as an engine sees it under --override-kv."""
        if not pairs:
            return self
        first, *rest = self.shards
        for key, value in pairs:
            if type(own := self.metadata.get(key, value)) is not type(value):
                raise BadInput(
                    f"--override-kv gives {key} as {type(value).__name__}, but the model has it as "
                    f"{type(own).__name__}, so the engine would ignore it. Correct the type."
                )
        header = replace(first.header, metadata={**self.metadata, **dict(pairs)})
        return replace(self, shards=(replace(first, header=header), *rest))


def role_of(pooling: str | None) -> Role:
    return "chat" if pooling is None else "rerank" if pooling == "rank" else "embedding"


def holds_experts(tensor: Tensor) -> bool:
    """Whether this is a stack of routed experts' matrices. Their biases count as dense."""
    return (
        len(tensor.shape) == 3
        and tensor.size > 0
        and _EXPERT_WEIGHTS.fullmatch(tensor.name) is not None
    )


def block_of(tensor: Tensor) -> int | None:
    match = _BLOCK.match(tensor.name)
    return int(match[1]) if match else None


def load_model(
    path: Path,
    projector: Path | None = None,
    known: Mapping[Path, Header] | None = None,
    draft: Path | None = None,
) -> Model:
    """Read the headers of a GGUF file, or of all the shards that `path` is one of.

    A file whose header is already `known` need not exist.
    """
    known = known or {}
    shards = _all_shards(_open(path, known), known)
    architecture = shards[0].header.metadata.get("general.architecture")
    if architecture == "clip":
        raise BadInput(
            f"{path} is a vision projector. Name the model itself, and give this file to --mmproj."
        )
    if shards[0].header.metadata.get("general.type") == "adapter":
        raise BadInput(f"{path} is a LoRA. Name the model itself, and give this file to --lora.")
    if shards[0].is_draft:
        raise BadInput(
            f"{path} only drafts for another model, and cannot run alone. Name the model itself."
        )
    if not isinstance(architecture, str) or not any(shard.header.tensors for shard in shards):
        raise BadInput(f"{path} is a GGUF file, but holds no model. Name a model's .gguf file.")
    split = SHARD_NAME.fullmatch(path.name)
    name = split["stem"] if split else path.stem
    vision = load_projector(projector, known) if projector else None
    return Model(name, shards, vision, _open(draft, known) if draft else None)


def _open(path: Path, known: Mapping[Path, Header]) -> File:
    return File(path.absolute(), known.get(path) or read_header(path))


def load_projector(path: Path, known: Mapping[Path, Header] | None = None) -> File:
    projector = _open(path, known or {})
    if projector.header.metadata.get("general.architecture") != "clip":
        raise BadInput(f"{path} is not a vision projector. Give --mmproj the model's mmproj file.")
    return projector


def _all_shards(named: File, known: Mapping[Path, Header]) -> tuple[File, ...]:
    count = named.header.metadata.get("split.count", 0)
    if not isinstance(count, int) or count <= 1:
        return (named,)
    split = SHARD_NAME.fullmatch(named.path.name)
    if not split or int(split["count"]) != count:
        raise BadInput(
            f"{named.path} is one of {count} shards, but was renamed or joined to the others. "
            f"Keep the shards apart in one folder, named like model-00001-of-{count:05}.gguf."
        )
    shards = []
    for index in range(count):
        path = named.path.with_name(f"{split['stem']}-{index + 1:05}-of-{count:05}.gguf")
        if path not in known and not path.exists():
            raise BadInput(
                f"Shard {index + 1} of {count} is missing: {path}. Download it into that folder."
            )
        shard = named if path == named.path else _open(path, known)
        if shard.header.metadata.get("split.no") != index:
            raise BadInput(f"{path} is not shard {index + 1} of this model. Download it again.")
        shards.append(shard)
    return tuple(shards)

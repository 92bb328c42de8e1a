"""A `.ninfer` file: which model it holds and the sizes of its parts. Its header is not trusted."""

import json
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from tightfit.errors import BadInput
from tightfit.model.header import Header, describe_foreign
from tightfit.model.model import File, Model
from tightfit.units import MiB, format_size, round_up

MODEL_ID, WEIGHTS_ID = "qwen3.8-27b", "groupwise-int-5080"
REPOSITORY = "ninfer-5080/Qwen3.8-27B-RTX5080"
PUBLISHED = f"qwen3_8_27b.ninfer from {REPOSITORY} on Hugging Face"
_FRAME = struct.Struct("<7sBQ")  # the magic, the version and the length of the JSON
_MAGIC, _VERSION, _ALIGNMENT = b"NINFER\0", 2, 4096
_LARGEST_HEADER = 16 * MiB  # the published file's has 185 kB
# An object belongs to the first part whose prefix its name has.
_PARTS = ("text/token_embedding", "text/draft_head", "text/", "mtp/", "vision/")


@dataclass(frozen=True)
class Weights:
    """In bytes. What tightfit never has the engine load is left out."""

    text: int
    embeddings: int
    mtp: int
    vision: int


@dataclass(frozen=True, kw_only=True)
class NinferModel(Model):
    family: ClassVar[str] = "ninfer"
    weights_id: str
    weights: Weights
    draft_head: int = 0  # in bytes, which a script's --lm-head-draft adds to the weights

    @property
    def identity(self) -> tuple[object, ...]:
        return self.architecture, self.weights_id, self.weights


def parse_ninfer(stream: BinaryIO, size: int, path: Path, source: str) -> NinferModel:
    """From the start of a file of `size` bytes, which need not be at `path` yet."""
    length = _header_length(source, start := stream.read(64), size)
    text = (start[_FRAME.size :] + stream.read(length))[:length]
    try:
        header = json.loads(text)
        model_id, weights_id = (_text(header["identity"], f"{k}_id") for k in ("model", "weights"))
        sizes, end = _sizes(header["objects"])
    except KeyError as error:
        raise _damaged(source, f"it lacks the field {error}") from None
    except (ValueError, TypeError, RecursionError):
        raise _damaged(source, "it is not the JSON that NInfer writes") from None
    needed = round_up(_FRAME.size + length, _ALIGNMENT) + end
    if needed > size:
        raise BadInput(
            f"{source} is truncated: it has {size:,} bytes and its objects need {needed:,}, "
            f"so {format_size(needed - size)} are missing. Download it again."
        )
    if model_id != MODEL_ID:
        raise BadInput(
            f"{source} holds {model_id[:64]!r}. A .ninfer file does not describe its layers, "
            f"and tightfit knows only those of {MODEL_ID}. Use {PUBLISHED}, or a GGUF file."
        )
    if not sizes["text/"] or sizes.total() > end:
        raise _damaged(source, "its objects overlap, or hold no text model")
    weights = Weights(sizes["text/"], sizes[_PARTS[0]], sizes["mtp/"], sizes["vision/"])
    shard = File(path.absolute(), Header({"general.architecture": model_id}, ()))
    return NinferModel(
        path.stem, (shard,), weights_id=weights_id, weights=weights, draft_head=sizes[_PARTS[1]]
    )


def _header_length(source: str, start: bytes, file_size: int) -> int:
    if not start.startswith(_MAGIC):
        found = "it is a GGUF file, so name it .gguf" if start[:4] == b"GGUF" else None
        raise BadInput(
            f"{source} is not a NInfer file: {found or describe_foreign(start)}. "
            f"NInfer runs {PUBLISHED}."
        )
    _, version, length = _FRAME.unpack_from(start.ljust(_FRAME.size, b"\0"))
    if len(start) > len(_MAGIC) and version != _VERSION:
        maker = "an early" if version < _VERSION else "a later"
        raise BadInput(
            f"{source} is a NInfer file of version {version}, for {maker} upstream NInfer. "
            f"tightfit drives the RTX 5080 fork, which reads version {_VERSION}. Use {PUBLISHED}."
        )
    if length > _LARGEST_HEADER:
        raise _damaged(source, f"it claims to be {length:,} bytes long")
    if _FRAME.size + length > file_size:
        raise BadInput(
            f"{source} is truncated: it ends inside its header, after {file_size:,} bytes. "
            "Download it again."
        )
    return int(length)


def _sizes(objects: list[Any]) -> tuple[Counter[str], int]:
    """By part, and where the last object ends."""
    sizes, end = Counter[str](), 0
    for each in objects:
        name, offset, size = _text(each, "name"), each["offset"], each["bytes"]
        if not all(type(number) is int and 0 <= number < 2**50 for number in (offset, size)):
            raise ValueError(name)
        sizes[next(filter(name.startswith, _PARTS), "")] += size
        end = max(end, offset + size)
    return sizes, end


def _text(fields: Any, name: str) -> str:
    if not isinstance(value := fields[name], str):
        raise TypeError(name)
    return value


def _damaged(source: str, detail: str) -> BadInput:
    return BadInput(f"{source} has a damaged header: {detail}. Download it again.")

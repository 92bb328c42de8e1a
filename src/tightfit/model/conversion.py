"""Put a safetensors model in the store, as GGUF."""

import ctypes
import gc
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.files.disk import sha256_of
from tightfit.files.progress import Progress
from tightfit.model.store import ModelFolder, ModelRecord, safe_name

QUANT = "Q8_0"
CONFIG = "config.json"


class Conversion:
    """Of the sources that `content` identifies; other content gets another conversion."""

    def __init__(self, model_folder: ModelFolder, name: str, content: object) -> None:
        self._model_folder, self._name = model_folder, name
        self._target = model_folder.place(QUANT, content) / safe_name(f"{name}-{QUANT}.gguf")

    def done(self) -> ModelRecord | None:
        entry = self._model_folder.find(QUANT)
        return entry if entry and self._model_folder.path(entry.shards[0]) == self._target else None

    def run(self, sources: Path, revision: str | None, progress: Progress) -> ModelRecord:
        from tightfit.model.convert import convert

        task = f"Converting {self._name} to {QUANT}"
        convert(sources, self._target, lambda done, total: progress.update(task, done, total))
        _return_freed_memory()
        stored = self._model_folder.describe(self._target, sha256_of(self._target, progress))
        entry = ModelRecord(QUANT, revision, (stored,))
        self._model_folder.put(entry, ("", QUANT))
        return entry


def check_config(text: bytes, source: str) -> None:
    from tightfit.model.convert import check_convertible

    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise BadInput(f"The {CONFIG} of {source} is no JSON object. Use a GGUF of this model.")
    check_convertible(config, source)


def output_size(source_sizes: Mapping[str, int]) -> int:
    from tightfit.model.convert import converted_size

    return converted_size(sum(size for name, size in source_sizes.items() if is_weights(name)))


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def not_converted(source: str) -> BadInput:
    return BadInput(
        f"{source} holds safetensors weights, which are not converted to GGUF yet. "
        f'Run `tightfit pull "{source}"` first.'
    )


def _return_freed_memory() -> None:
    """This process may go on to serve, under a RAM ceiling, and glibc keeps what was freed."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

"""A hollow `.ninfer` file, and a fake ninfer-serve to run it."""

import json
import os
import shlex
import struct
import sys
from pathlib import Path

# The published file's parts.
SIZES = {
    "text/token_embedding": 834_355_200,
    "text/draft_head": 357_040_128,
    "text/layers": 12_455_583_744,
    "mtp/layer": 278_744_064,
    "vision/blocks": 300_000_000,  # a guess: only its sum with the next is published
    "dflash2/layers": 2_235_355_904,
}
REPORTED = 2_757_591_040  # what the RTX 5080's owner had left after the weights
AMPLE = 3_680_000_000  # the publisher's idle card


def without_cards(**more):
    """An environment in which tightfit assumes an RTX 5080, whatever this machine has."""
    return os.environ | {"CUDA_VISIBLE_DEVICES": "-1", **more}


def header(sizes=SIZES, model_id="qwen3.8-27b", weights_id="groupwise-int-5080"):
    objects, offset = [], 0
    for name, size in sizes.items():
        objects.append({"name": name, "kind": "tensor", "offset": offset, "bytes": size})
        offset += size
    return {"identity": {"model_id": model_id, "weights_id": weights_id}, "objects": objects}


def framed(text: bytes, version=2) -> bytes:
    return b"NINFER\0" + struct.pack("<BQ", version, len(text)) + text


def write_model(path: Path, sizes=SIZES, **identity) -> Path:
    start = framed(json.dumps(header(sizes, **identity)).encode())
    with path.open("wb") as file:
        file.write(start)
        file.truncate(-(-len(start) // 4096) * 4096 + sum(sizes.values()))
    return path


class FakeNinfer:
    """Give `path` to --engine.

    `available` is the VRAM left after the published weights (MTP on, embeddings in RAM), at each
    launch in turn; the last holds from then on. `errors` are what the first launches die of.
    An answer has `answer_tokens`, or with None runs to its limit.
    """

    def __init__(self, folder: Path, available=(AMPLE,), errors=(), answer_tokens=12, **more):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        config = {"available": available, "errors": errors, "answer_tokens": answer_tokens, **more}
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        program = [sys.executable, "-I", str(Path(__file__).with_name("ninfer_serve.py"))]
        program.append(str(folder))
        if sys.platform == "win32":
            self.path = folder / "ninfer-serve.bat"
            script = "@" + " ".join(f'"{word}"' for word in program) + " %*\n"
        else:
            self.path = folder / "ninfer-serve"
            script = f'#!/bin/sh\nexec {shlex.join(program)} "$@"\n'
        self.path.write_text(script, encoding="utf-8")
        self.path.chmod(0o755)

    @property
    def launches(self):
        """Each one's `arguments`, `options` by flag, and `reservation`."""
        return self._records("launches")

    @property
    def requests(self):
        """The bodies of the chat completions that it was sent."""
        return self._records("requests")

    def _records(self, name):
        path = self.folder / f"{name}.jsonl"
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

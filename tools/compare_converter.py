"""Convert a checkpoint, and compare the result with the GGUF from llama.cpp's own converter.

python convert_hf_to_gguf.py FOLDER --outtype q8_0 --outfile upstream.gguf
uv run tools/compare_converter.py FOLDER upstream.gguf
"""

import argparse
import sys
import tempfile
from pathlib import Path

import httpx2
import numpy as np
import xllamacpp
from gguf import GGUFReader

from tightfit.model.convert import convert

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    if n",
    "In 1969, 12345 people said: 你好",
)
TOKENS = 64


def compare_tensors(ours: GGUFReader, theirs: GGUFReader) -> bool:
    mine, other = ({tensor.name: tensor for tensor in file.tensors} for file in (ours, theirs))
    differing = mine.keys() ^ other.keys()
    for name in mine.keys() & other.keys():
        left, right = mine[name], other[name]
        if left.tensor_type != right.tensor_type or not np.array_equal(
            left.data.view(np.uint8), right.data.view(np.uint8)
        ):
            differing.add(name)
    print(f"tensors: {len(differing)} of {len(other)} differ", *sorted(differing))
    return not differing


def compare_metadata(ours: GGUFReader, theirs: GGUFReader) -> None:
    keys = sorted(key for key in ours.fields | theirs.fields if not key.startswith("GGUF."))
    for key in keys:
        left, right = (
            field.contents() if (field := file.get_field(key)) else None for file in (ours, theirs)
        )
        if left != right:
            print(f"{key}: ours {left!r:.50}, upstream's {right!r:.50}")


def greedy_tokens(path: Path) -> list[list[int]]:
    params = xllamacpp.CommonParams()
    params.model.path, params.n_ctx, params.port, params.verbosity = str(path), 512, 0, 1
    server = xllamacpp.Server(params)
    request = {"n_predict": TOKENS, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    with httpx2.Client(base_url=server.listening_address, timeout=600, trust_env=False) as client:
        answers = [client.post("/completion", json={"prompt": text, **request}) for text in PROMPTS]
    return [answer.raise_for_status().json()["tokens"] for answer in answers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("upstream", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        converted = Path(scratch, "converted.gguf")
        convert(arguments.folder, converted)
        files = GGUFReader(converted), GGUFReader(arguments.upstream)
        same_tensors = compare_tensors(*files)
        compare_metadata(*files)
        ours, theirs = greedy_tokens(converted), greedy_tokens(arguments.upstream)
    print(f"greedy tokens: {sum(map(len, ours))},", "identical" if ours == theirs else "DIFFERENT")
    return 0 if same_tensors and ours == theirs else 1


if __name__ == "__main__":
    sys.exit(main())

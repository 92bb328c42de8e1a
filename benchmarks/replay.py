"""Record a model's real routing through a few conversations, and replay it against cache policies.

    uv run python benchmarks/replay.py granite.gguf

Prints each policy's hit rate in decoding, the optimum, and what routing a layer early would give.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from harness import TIGHTFIT, complete, started
from policies import POLICIES, Step, misses_of
from tightfit.model.model import Model, holds_experts, load_model
from tightfit.units import MiB

PROMPTS = (
    "Write a long story about a lighthouse keeper who finds a map.\n\n",
    "Write a Python class for an LRU cache, with docstrings and tests.\n\n```python\n",
    "请详细介绍中国古代的四大发明。\n\n",
    "A train leaves at 9:15 and covers 340 km at 85 km/h. When does it arrive? Show each step.\n",
    Path(__file__).with_name("harness.py").read_text(encoding="utf-8")[:2500]
    + "\n\nIn short, this",
    "Quelles sont les causes de la Révolution française ?\n\n",
)
SHARES = (0.125, 0.25, 0.375, 0.5)


class Record(NamedTuple):
    """As native/trace.h writes it."""

    layer: int
    chosen: np.ndarray  # by token
    last_input: np.ndarray


def read_trace(path: Path) -> Iterator[Record]:
    words, at = np.fromfile(path, np.int32), 0
    while at < len(words):
        layer, tokens, choices, width = map(int, words[at : at + 4])
        ids_end = at + 4 + tokens * choices
        chosen = words[at + 4 : ids_end].reshape(tokens, choices)
        yield Record(layer, chosen, words[ids_end : ids_end + width].view(np.float32))
        at = ids_end + width


def record(model: Path, pool: int, generate: int) -> tuple[list[Record], float]:
    """The trace, and the real pager's hit rate in decoding."""
    command = [*TIGHTFIT, "serve", str(model), "--context", "2k", "--expert-cache", f"{pool}M"]
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        with started(command, model, environment={"TIGHTFIT_PAGER_TRACE": str(trace)}) as server:
            counters = [complete(server, prompt, generate).pager for prompt in PROMPTS]
        hits, misses = (sum(each[name] for each in counters) for name in ("hits", "misses"))
        return list(read_trace(trace)), hits / (hits + misses)


def steps_of(records: list[Record]) -> list[Step]:
    steps = []
    for layer, chosen, _ in records:
        experts, rows = np.unique(chosen, return_counts=True)
        uses = {
            (layer, int(expert)): int(count) for expert, count in zip(experts, rows, strict=True)
        }
        steps.append(Step(uses, len(chosen)))
    return steps


def read_tensor(model: Model, name: str) -> np.ndarray:
    file, tensor = next((f, t) for f in model.shards for t in f.header.tensors if t.name == name)
    raw = np.fromfile(file.path, np.uint8, tensor.size, offset=tensor.offset)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType(tensor.type))
    return values.reshape(tensor.shape[::-1])


def early_routing(model: Model, records: list[Record]) -> dict[int, set[tuple[int, int]]]:
    """By step: the choice of its router, given the previous layer's input instead of its own."""
    layers = range(max(each.layer for each in records) + 1)
    norm = "ffn_norm" if "blk.0.ffn_norm.weight" in model.tensors else "post_attention_norm"
    norms = [read_tensor(model, f"blk.{layer}.{norm}.weight") for layer in layers]
    routers = [read_tensor(model, f"blk.{layer}.ffn_gate_inp.weight") for layer in layers]
    guesses = {}
    for index, (layer, chosen, _) in enumerate(records):
        if layer and len(chosen) == len(records[index - 1].chosen) == 1:
            state = records[index - 1].last_input / norms[layer - 1] * norms[layer]
            best = np.argsort(routers[layer] @ state)[-chosen.size :]
            guesses[index] = {(layer, int(expert)) for expert in best}
    return guesses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--generate", type=int, default=200, help="tokens for each prompt")
    args = parser.parse_args()

    model = load_model(args.model)
    stacks = [tensor for tensor in model.tensors.values() if holds_experts(tensor)]
    pool = int(sum(stack.size for stack in stacks) * SHARES[-1]) // MiB
    records, measured = record(args.model, pool, args.generate)
    steps, layers = steps_of(records), max(each.layer for each in records) + 1
    needed = sum(len(step.uses) for step in steps if step.tokens == 1)
    capacities = [int(share * layers * stacks[0].shape[2]) for share in SHARES]

    print(f"| Experts cached | {' | '.join(f'{share:.1%}' for share in SHARES)} |")
    print(f"{'|---' * (len(SHARES) + 1)}|")
    for name, policy in POLICIES.items():
        missed = (misses_of(policy(steps, layers), steps, capacity) for capacity in capacities)
        rates = (1 - sum(len(each.missed) for each in replay) / needed for replay in missed)
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")
    print(f"\nThe pager itself hit {measured:.1%} with {SHARES[-1]:.1%} cached.")

    guesses = early_routing(model, records)
    right = sum(len(guess & steps[index].uses.keys()) for index, guess in guesses.items())
    print(f"A router run one layer early is {right / sum(map(len, guesses.values())):.0%} right.")
    for share, capacity in zip(SHARES, capacities, strict=True):
        replay = list(misses_of(POLICIES["The pager's"](steps, layers), steps, capacity, guesses))
        missed = sum(len(each.missed) for each in replay)
        foreseen = sum(len(each.missed & each.guessed) for each in replay) / missed
        wasted = sum(len(each.guessed - each.missed) for each in replay) / missed
        print(
            f"With {share:.1%} cached: {foreseen:.0%} of misses foreseen, {wasted:.0%} more read."
        )


if __name__ == "__main__":
    main()

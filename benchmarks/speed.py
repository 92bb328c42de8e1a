"""Stock llama.cpp and tightfit side by side, cold, on a model larger than the memory available.

    uv run python benchmarks/speed.py big.gguf

Run nothing else meanwhile. Exits with 1 if a target is missed or the arms' tokens differ.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from harness import STOCK, TIGHTFIT, Result, complete, random_prompt, squeezed, started
from tightfit.model.model import load_model
from tightfit.model.shape import shape_of

DECODE_TARGETS = {4096: 3.5, 102_400: 3.0}
PREFILL_TARGET = 0.8


def planned_kv(model: Path, context: int, gib: float) -> str:
    """Stock gets the same KV type, and so the same room for weights and the same tokens."""
    command = [*TIGHTFIT, "plan", str(model), "--context", str(context), "--json"]
    return json.loads(subprocess.check_output(squeezed(command, gib, model)))["settings"]["kv_k"]


def compare(args: argparse.Namespace, context: int) -> dict[str, list[Result]]:
    model = args.model
    prompt = random_prompt(args.prompt, shape_of(load_model(model)).vocabulary)
    arms = {
        "stock": [*STOCK, str(model), "--kv", planned_kv(model, context, args.gib)],
        "tightfit": [*TIGHTFIT, "serve", str(model)],
    }
    results: dict[str, list[Result]] = {arm: [] for arm in arms}
    for _ in range(args.repetitions):
        for arm, command in arms.items():
            with started([*command, "--context", str(context)], model, args.gib) as server:
                results[arm].append(result := complete(server, prompt, args.generate))
            print(
                f"{context} {arm}: prefill {result.prefill_tps:.1f}, decode "
                f"{result.decode_tps:.2f}, {result.bytes_per_token / 1e6:.0f} MB a token",
                file=sys.stderr,
            )
    return results


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--gib", type=float, default=6, help="memory available")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--repetitions", type=int, default=3)
    args = parser.parse_args()

    print("| Context | Tokens/s | Stock | tightfit | Ratio | Target |\n|---|---|---|---|---|---|")
    passed = True
    for context, decode_target in DECODE_TARGETS.items():
        results = compare(args, context)
        for measure, target in (("decode", decode_target), ("prefill", PREFILL_TARGET)):
            stock, ours = (
                [getattr(result, f"{measure}_tps") for result in runs] for runs in results.values()
            )
            ratio = statistics.median(ours) / statistics.median(stock)
            passed &= ratio >= target
            cells = (f"{context // 1024}k", measure, spread(stock), spread(ours), f"{ratio:.2f}")
            print(f"| {' | '.join(cells)} | {target} |", flush=True)
        if len({tuple(result.tokens) for runs in results.values() for result in runs}) > 1:
            print(f"The tokens differ between runs at {context}.")
            passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())

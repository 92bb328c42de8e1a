"""The servers that the speed benchmark compares, and what each is asked."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import STOCK, TIGHTFIT, random_prompt, squeezed
from tightfit.model.model import holds_experts, load_model
from tightfit.model.shape import shape_of
from tightfit.units import GiB, KiB, MiB

GENERATED = 112
# Stock takes a second for each. Ratios to it count only these tokens, in both arms.
GENERATED_BY_STOCK = 32
STORY = "Write a long story about a lighthouse keeper who finds a map.\n\n"
ESSAY = "Explain in detail how a hash table works, with an example in Python.\n\n"

Requests = dict[str, tuple[list[int] | str, int]]  # a prompt, and how many tokens to generate


@dataclass(frozen=True)
class Arm:
    model: Path
    command: list[str]
    gib: float | None  # available to it; None for all
    requests: Requests
    home: str | None = None  # arms that name the same one share their saved hot set
    has_hot_set: bool = False


def stock(model: Path, context: int, *flags: str) -> list[str]:
    return [*STOCK, str(model), "--context", str(context), *flags]


def tightfit(model: Path, context: int, *flags: str) -> list[str]:
    """A saved conversation would spare a later arm its prompt."""
    return [*TIGHTFIT, "serve", str(model), "--context", str(context), "--no-conversations", *flags]


def plan(model: Path, context: int, gib: float | None, *flags: str) -> dict:
    command = [*TIGHTFIT, "plan", str(model), "--context", str(context), "--json", *flags]
    return json.loads(subprocess.check_output(squeezed(command, gib, model)))


def large_model_arms(model: Path) -> dict[str, Arm]:
    vocabulary = shape_of(load_model(model)).vocabulary

    def prompt(length: int, seed: int) -> list[int]:
        return random_prompt(length, vocabulary, seed)

    first: Requests = {"first": (prompt(32, 1), 8)}
    usual = first | {"decode": (prompt(32, 2), GENERATED)}
    brief = first | {"decode": (prompt(32, 2), GENERATED_BY_STOCK)}
    short_prompt: Requests = {"prefill 512": (prompt(512, 3), 1)}
    long_prompt: Requests = {"prefill 2048": (prompt(2048, 4), 1)}
    # Repacking pushes the other experts out of the OS's cache. This brings them back.
    paging_in: Requests = {"first prompt": (prompt(512, 7), 1)}

    def pair(name: str, gib: float, context: int, both: Requests) -> dict[str, Arm]:
        """Stock gets the same KV type, and so the same room for weights and the same tokens."""
        kv = plan(model, context, gib)["settings"]["kv_k"]
        return {
            f"stock {name}": Arm(model, stock(model, context, "--kv", kv), gib, brief | both),
            name: Arm(model, tightfit(model, context), gib, usual | both, home=name),
        }

    small = 4 * KiB
    return {
        **pair("6 GiB", 6, small, short_prompt),
        # Next to each other in time, since the machine's speed drifts.
        "long prompt": Arm(model, tightfit(model, small), 6, first | long_prompt),
        "in RAM": Arm(model, stock(model, small), None, first | long_prompt | usual),
        "gateway": Arm(model, tightfit(model, small), None, usual),
        "repacked": Arm(
            model, stock(model, small, "--repack"), None, paging_in | usual | short_prompt
        ),
        # The hot set comes from other prompts than this arm's.
        "hot set": Arm(
            model, tightfit(model, small), 6, {"new": (prompt(32, 5), 32)}, "6 GiB", True
        ),
        "no hot set": Arm(model, tightfit(model, small), 6, {"new": (prompt(32, 5), 32)}),
        **pair("100k", 6, 100 * KiB, {}),
        **pair("4 GiB", 4, small, {}),
    }


def filled_arms(model: Path, depth: int, repetitions: int) -> dict[str, Arm]:
    """Each fills its context once. The later requests find the prompt in the engine's cache."""
    prompt = random_prompt(depth, shape_of(load_model(model)).vocabulary, 6)
    requests: Requests = {
        f"filled {turn}": ([*prompt, 300 + turn], 48) for turn in range(repetitions)
    }
    context = depth + KiB
    return {
        "filled": Arm(model, tightfit(model, context), 6, requests),
        "filled in RAM": Arm(model, stock(model, context), None, requests),
    }


def real_routing_arms(model: Path) -> dict[str, Arm]:
    """Half of the experts fit: in the pool, or for stock beside the dense weights."""
    tensors = load_model(model).tensors.values()
    half = sum(tensor.size for tensor in tensors if holds_experts(tensor)) // 2
    gib = (sum(tensor.size for tensor in tensors) - half) / GiB
    first: Requests = {"first": (ESSAY, 8)}
    usual = first | {"decode": (STORY, 2 * GENERATED)}
    brief = first | {"decode": (STORY, GENERATED_BY_STOCK)}
    return {
        "stock Granite": Arm(model, stock(model, KiB), gib, brief),
        "Granite": Arm(
            model, tightfit(model, KiB, "--expert-cache", f"{half // MiB}M"), None, usual
        ),
        "Granite in RAM": Arm(model, stock(model, KiB), None, usual),
        "Granite gateway": Arm(model, tightfit(model, KiB), None, usual),
        "Granite repacked": Arm(model, stock(model, KiB, "--repack"), None, usual),
    }

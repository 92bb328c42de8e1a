"""The servers that the speed benchmark compares, and what each is asked."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from filled import Filled
from harness import STOCK, TIGHTFIT, random_prompt, squeezed
from tightfit.model.model import holds_experts, load_model
from tightfit.model.shape import shape_of
from tightfit.native.library import LEVEL_VARIABLE
from tightfit.units import KiB, MiB

DEPTH = 100_000
SHORT_CONTEXT, LONG_CONTEXT = 4 * KiB, 100 * KiB
GENERATED = 64
STORY = "Write a long story about a lighthouse keeper who finds a map.\n\n"
ESSAY = "Explain in detail how a hash table works, with an example in Python.\n\n"

Requests = dict[str, tuple[list[int] | str, int]]  # a prompt, and how many tokens to generate


@dataclass(frozen=True)
class Models:
    large: Path
    dense: Path
    mix: Path
    granite: Path


@dataclass(frozen=True)
class Arm:
    model: Path
    command: list[str]
    requests: Requests
    gib: float | None = None  # available to it; None for all
    environment: dict[str, str] = field(default_factory=dict)
    filled: Filled | None = None  # each request then continues the one before


def engine(model: Path, context: int, *flags: str) -> list[str]:
    return [*STOCK, str(model), "--context", str(context), *flags]


def tightfit(model: Path, context: int, *flags: str) -> list[str]:
    return [*TIGHTFIT, "serve", str(model), "--context", str(context), *flags]


def planned_speed(model: Path, gib: float) -> dict:
    """Each estimate from the plan of the arm that measures it."""

    def estimate(name: str, context: int, *flags: str) -> dict:
        command = [*TIGHTFIT, "plan", str(model), "--context", str(context), *flags, "--json"]
        plan = json.loads(subprocess.check_output(squeezed(command, gib, model)))
        return {name: plan["estimated_decode_tps"][name]}

    at_start = estimate("at_start", SHORT_CONTEXT)
    return at_start | estimate("at_full_context", LONG_CONTEXT, "-ctk", "q8_0")


def all_arms(models: Models, levels: list[str], filled: Filled) -> dict[str, Arm]:
    """Those that are compared lie next to each other, since a machine's speed drifts."""
    large, dense, mix = models.large, models.dense, models.mix
    vocabulary = shape_of(load_model(large)).vocabulary

    def ask(name: str, length: int, generate: int) -> Requests:
        return {name: (random_prompt(length, vocabulary, f"{name} {length}"), generate)}

    def at_each_level(name: str, model: Path, requests: Requests, gib=None) -> dict[str, Arm]:
        command = tightfit(model, SHORT_CONTEXT)
        return {
            f"{name}, {level}": Arm(model, command, requests, gib, {LEVEL_VARIABLE: level})
            for level in levels
        }

    def against_engine(name: str, model: Path, requests: Requests, gib=None) -> dict[str, Arm]:
        alone = Arm(model, engine(model, SHORT_CONTEXT), requests)
        return {f"{name}, engine": alone, **at_each_level(name, model, requests, gib)}

    def deep(generate: int) -> Requests:
        # The last token of an answer is read with the next prompt.
        return ask("first", 1, generate // 4) | ask("decode", 1, generate) | ask("prompt 64", 63, 1)

    first = ask("first", 32, 8)
    decode = first | ask("decode", 32, GENERATED)
    both = decode | ask("prompt 512", 512, 1)
    real: Requests = {"first": (ESSAY, 8), "decode": (STORY, 2 * GENERATED)}
    experts = sum(t.size for t in load_model(models.granite).tensors.values() if holds_experts(t))
    half = "--expert-cache", f"{experts // 2 // MiB}M"
    long = tightfit(large, LONG_CONTEXT, "-ctk", "q8_0")
    return {
        # The engine takes seconds for each token there.
        "filled, engine": Arm(
            large, engine(large, LONG_CONTEXT, "--kv", "q8_0"), deep(12), filled=filled
        ),
        **{
            f"filled, {level}": Arm(large, long, deep(48), 6, {LEVEL_VARIABLE: level}, filled)
            for level in levels
        },
        "6 GiB, stock": Arm(
            large,
            engine(large, SHORT_CONTEXT, "--mmap"),
            first | ask("decode", 32, GENERATED // 4),
            gib=6,
        ),
        **against_engine("6 GiB", large, both | ask("prompt 2048", 2048, 1), 6),
        **at_each_level("in RAM", large, both),
        **against_engine("dense", dense, ask("first", 4, 2) | ask("decode", 4, GENERATED // 4)),
        **against_engine("mix", mix, both, 6),
        **against_engine(
            "Granite", models.granite, real | {"prompt 512": (random_prompt(512, 40_000), 1)}
        ),
        **{
            f"half of Granite, {level}": Arm(
                models.granite,
                tightfit(models.granite, SHORT_CONTEXT, *half),
                real,
                environment={LEVEL_VARIABLE: level},
            )
            for level in levels
        },
    }

"""Read a ninfer-serve command, and work out what NInfer would make of it."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from tightfit.doctor.arguments import stray, unknown_flag
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ListenOptions, ParsedCommand
from tightfit.doctor.outcome import Outcome
from tightfit.doctor.places import resolve, seen_from_outside
from tightfit.doctor.quoting import as_meant
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, shown
from tightfit.doctor.secrets import flag_only, quotable
from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.ninfer.arguments import FLAGS, read_arguments
from tightfit.ninfer.budget import PAGE, Room
from tightfit.ninfer.flags import BUDGET, NO_THINKING, SPELLINGS
from tightfit.ninfer.model import NinferModel
from tightfit.ninfer.platform import best_card
from tightfit.parsers import ALL_LAYERS
from tightfit.settings import Settings
from tightfit.units import GiB, round_up

_FLAGS = {
    **SPELLINGS,
    **dict.fromkeys(("kv_k", "kv_v"), "--kv-dtype"),
    **{"spec_type": "--spec", "draft_tokens": "--draft-tokens", "kv_unified": "--kv-capacity"},
    **{"vision_tokens": "--vision-max-tokens", "host_embeddings": "--embedding-host"},
    **{"cuda_graphs": "--no-cuda-graph", "reasoning": NO_THINKING, "reasoning_budget": BUDGET},
}
_DEFAULTS = read_arguments(()).pinned
_AUTO_HEADROOM = GiB


def ninfer_launch(invocation: Invocation, folder: Path) -> ParsedCommand:
    findings: list[Finding] = []
    words = as_meant(invocation.words, FLAGS, findings)
    arguments = read_arguments(words)
    pins = {
        name: value
        for name, value in arguments.pinned.items()
        if value != _DEFAULTS.get(name) or (_FLAGS.get(name) in words and name != "kv_unified")
    }
    known = list(FLAGS)
    findings += [stray(word, last, "NInfer") for last, word in arguments.strays]
    findings += [
        replace(unknown_flag(flag_only(flag), known, "refuses it", "NInfer"), severity="error")
        if not flag.endswith("=") or flag[:-1] not in known
        else Finding("flag-syntax", "error", f"NInfer refuses {flag}VALUE.", "Put a space for =.")
        for flag in arguments.unknown
    ]
    values = dict(pairwise(words))
    for problem in arguments.problems:
        flag = problem.partition(":")[0]
        if UNKNOWN in values.get(flag, ""):
            message = f"Only running the script would tell {flag}, so it counts as not given."
            findings.append(Finding("unresolved-value", "info", message, "Write the value out."))
        else:
            findings.append(Finding("bad-value", "error", quotable(problem)[:300], "Correct it."))
        pins = {name: value for name, value in pins.items() if _FLAGS.get(name) != flag}
    listen = {name: value for name, value in arguments.listen.items() if UNKNOWN not in value}
    port = int(text[:6]) if (text := listen.get("port", "")).isdecimal() else 0
    host, number = seen_from_outside(
        invocation.container, listen.get("host"), port if 0 < port < 2**16 else None
    )
    return ParsedCommand(
        invocation,
        pins,
        _FLAGS,
        {flag: shown(value or "") for flag, value in arguments.other.items()},
        ListenOptions(
            host, number, listen.get("alias"), listen.get("api_key"), "api_key" in arguments.listen
        ),
        arguments.model and resolve(arguments.model, invocation, folder),
        findings=tuple(findings),
    )


def ninfer_outcome(launch: ParsedCommand, machine: Machine, model: Model | None) -> Outcome:
    settings = replace(Settings(gpu_layers=ALL_LAYERS, checkpoints=0), **_DEFAULTS)
    settings = replace(settings, vision=bool(launch.pins.get("vision_tokens")), **launch.pins)
    card = best_card(machine.gpus)
    if not (card and isinstance(model, NinferModel)):
        return Outcome(settings)
    head = model.draft_head * ("--lm-head-draft" in launch.others)
    weights = replace(model.weights, text=model.weights.text + head)
    room = Room(weights, card.vram - card.vram_used, machine.ram_available)
    capacity = read_arguments(launch.invocation.words).kv_capacity or ""
    pooled = settings
    if settings.kv_unified and capacity.isdecimal():  # between one context and all of them
        pooled = replace(
            settings, context=max(round_up(int(capacity[:10]), PAGE), settings.context)
        )
    budget = room.budget(pooled)
    if capacity == "auto":
        gpu = replace(budget.gpus[0], other=budget.gpus[0].other + _AUTO_HEADROOM)
        budget = replace(budget, gpus=(gpu,))
    return Outcome(settings, budget=budget, gpus=(card,))

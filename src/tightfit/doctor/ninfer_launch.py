"""A ninfer-serve command as a Launch, and what NInfer would make of it."""

from dataclasses import replace
from pathlib import Path

from tightfit.doctor.arguments import unknown_flag
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import Door, Launch
from tightfit.doctor.outcome import Outcome
from tightfit.doctor.places import resolve, seen_from_outside
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, shown
from tightfit.doctor.secrets import flag_only, quotable
from tightfit.engine.ninfer.arguments import read_arguments
from tightfit.engine.ninfer.flags import DOOR, SPELLINGS
from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.model.ninfer import NinferModel
from tightfit.parsers import ALL_LAYERS
from tightfit.plan.ninfer.budget import Room
from tightfit.plan.ninfer.platform import best_card
from tightfit.settings import Settings

_FLAGS = {
    **SPELLINGS,
    **dict.fromkeys(("kv_k", "kv_v"), "--kv-dtype"),
    **{"spec_type": "--spec", "draft_tokens": "--draft-tokens", "kv_unified": "--kv-capacity"},
    **{"vision_tokens": "--vision-max-tokens", "host_embeddings": "--embedding-host"},
    "cuda_graphs": "--no-cuda-graph",
}
_DEFAULTS = read_arguments(()).pinned


def ninfer_launch(invocation: Invocation, folder: Path) -> Launch:
    words = invocation.words
    arguments = read_arguments(words)
    pins = {
        name: value
        for name, value in arguments.pinned.items()
        if value != _DEFAULTS.get(name) or (_FLAGS.get(name) in words and name != "kv_unified")
    }
    known = [*_FLAGS.values(), *DOOR.values(), "--vision"]
    findings = [
        replace(unknown_flag(flag_only(flag), known, "refuses it", "NInfer"), severity="error")
        if not flag.endswith("=") or flag[:-1] not in known
        else Finding("flag-syntax", "error", f"NInfer refuses {flag}VALUE.", "Put a space for =.")
        for flag in arguments.unknown
    ]
    for problem in arguments.problems:
        flag = problem.partition(":")[0]
        if flag in words[:-1] and UNKNOWN in words[words.index(flag) + 1]:
            message = f"Only running the script would tell {flag}, so it counts as not given."
            findings.append(Finding("unresolved-value", "info", message, "Write the value out."))
        else:
            findings.append(Finding("bad-value", "error", quotable(problem)[:300], "Correct it."))
        pins = {name: value for name, value in pins.items() if _FLAGS.get(name) != flag}
    door = {name: value for name, value in arguments.door.items() if UNKNOWN not in value}
    port = door.get("port", "")
    host, number = seen_from_outside(
        invocation.container, door.get("host"), int(port[:6]) if port.isdecimal() else None
    )
    return Launch(
        invocation,
        pins,
        _FLAGS,
        {flag: shown(value or "") for flag, value in arguments.other.items()},
        Door(host, number, door.get("alias"), door.get("api_key"), "api_key" in arguments.door),
        arguments.model and resolve(arguments.model, invocation, folder),
        findings=tuple(findings),
    )


def ninfer_outcome(launch: Launch, machine: Machine, model: Model | None) -> Outcome:
    settings = replace(Settings(gpu_layers=ALL_LAYERS, checkpoints=0), **_DEFAULTS)
    settings = replace(settings, vision=bool(launch.pins.get("vision_tokens")), **launch.pins)
    card = best_card(machine.gpus)
    if not (card and isinstance(model, NinferModel)):
        return Outcome(settings)
    room = Room(model.weights, card.vram - card.vram_used, machine.ram_available)
    return Outcome(settings, budget=room.budget(settings), gpus=(card,))

"""A script's model and settings for `tightfit serve`, less the harmful ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tightfit.doctor.environment import Environment
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ListenOptions
from tightfit.doctor.places import is_here
from tightfit.doctor.rules.case import Case
from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.engine.flags import MATCHES_NOTHING
from tightfit.engine.known_flags import SPELLINGS
from tightfit.engine.other_flags import why_not
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.knob import Cost, Group
from tightfit.plan.devices import CHOOSING, with_chosen_gpus
from tightfit.settings import KNOBS, costing, with_groups

# Two ways to say one thing.
_ALTERNATIVES = ({"context", "total_context"}, {"rope_scale", "rope_freq_scale"})
# The slots stay, since clients count on them.
_GIVEN_UP_IN_TURN = tuple(
    tuple(with_groups(costing(cost), Group.LAYERS)) for cost in Cost if cost is not Cost.SLOTS
)
_NEEDS_A_SERVER = (
    "The embedded engine cannot take that, but any llama-server can. Name one with --engine."
)
_EMBEDDING = ("--embeddings", "--reranking")  # which the model's file tells
_DONE_ANYWAY = ("--jinja", "--fit", "--load-mode", "--no-mmproj", "--api-key-file")
_ESTIMATED = ("vram-overflow", "vram-tight", "ram-overflow")  # the findings that --force overrules


@dataclass(frozen=True)
class LeftOut:
    setting: str  # as the script has it
    reason: str
    code: str | None = None  # of the finding, if that is the reason


@dataclass(frozen=True)
class Rewrite:
    model: str | None
    projector: str | None
    goal: Goal
    listen: ListenOptions
    left_out: tuple[LeftOut, ...]
    rpc: str | None = None


def rewrite_command(
    case: Case, environment: Environment, findings: Sequence[Finding], typed: Goal
) -> Rewrite:
    """What was `typed` beside the script wins."""
    launch, pins, others = case.launch, dict(case.launch.pins), dict(case.launch.others)
    listen, projector, rpc = launch.listen, launch.projector, others.pop("--rpc", "")
    left_out: dict[str, LeftOut] = {}

    def leave_out(name: str, reason: str, code: str | None = None) -> None:
        pins.pop(name, None)
        others.pop(name, None)
        setting = launch.spelled.get(name, name)
        left_out.setdefault(setting, LeftOut(setting, reason, code))

    for name in _overridden(typed):
        pins.pop(name, None)
    for finding in findings:
        if typed.force and finding.code in _ESTIMATED:
            continue
        for name in finding.harmful:
            if name in pins or name.startswith(("-", "LLAMA_")):
                leave_out(name, finding.message, finding.code)
        listen = replace(listen, host=None) if "--host" in finding.harmful else listen
    if projector and not is_here(projector) and case.model:
        projector = None
    for name in [name for name in pins if name in KNOBS and KNOBS[name].is_file]:
        if case.model and not is_here(pins[name]):
            leave_out(name, "The file is not here.")
    rig = case.outcome.rig
    has_draft, kind = "draft_model" in {*pins, *typed.pinned}, pins.get("spec_type")
    lacks_block = kind == "draft-mtp" and rig and not rig.shape.draft_layers
    if not has_draft and (lacks_block or kind == "draft-simple"):
        leave_out("spec_type", "There is nothing to draft with.")
    kind = pins.get("spec_type", "draft-simple" if has_draft else "none")
    if "draft_tokens" in pins and not kind.startswith("draft-"):
        leave_out("draft_tokens", "It is only for a draft model and for MTP.")
    try:
        with_chosen_gpus(environment.machine, pins)
    except BadInput as error:
        for name in [name for name in CHOOSING if name in pins]:
            leave_out(name, str(error))
    on_cpu = launch.cpu_only and pins.get("draft_devices", ("none",)) == ("none",)
    if on_cpu or pins.get("devices") == tuple(gpu.device for gpu in environment.machine.gpus):
        pins.pop("devices", None)
    if pins.get("tensor_overrides") == (MATCHES_NOTHING,):
        del pins["tensor_overrides"]
    if pins.get("slots", 1) == 1:
        pins.pop("kv_unified", None)
    if case.model:
        needless = family_of(case.model).examiner().needless_pins(case.model)
        pins = {
            name: value for name, value in pins.items() if (name, value) not in needless.items()
        }
    if case.model and (case.model.pooling or "pooling" in pins):
        others = {name: value for name, value in others.items() if name not in _EMBEDDING}
    passed = [name for name in others if name in launch.passable]
    lacking = [name for name in pins if name in environment.engine.lacks]
    for name in (*lacking, *(passed if "engine_args" in environment.engine.lacks else ())):
        leave_out(name, _NEEDS_A_SERVER)
    for name in list(others):
        if name in passed:
            pins["engine_args"] = (*pins.get("engine_args", ()), *launch.passable[name])
        elif name not in _DONE_ANYWAY:
            leave_out(name, why_not(SPELLINGS[name].name if name in SPELLINGS else name))

    def goal_without(names: Sequence[str]) -> Goal:
        goal = _goal({name: value for name, value in pins.items() if name not in names}, typed)
        goal = goal if others.get("--no-mmproj") is None else _pinning(goal, vision=False)
        is_open = typed.vram is None and "devices" not in typed.pinned
        return replace(goal, vram=0) if on_cpu and is_open else goal

    for name in _in_the_way(case, environment, goal_without):
        if name in pins:
            leave_out(name, "No plan for this model and machine works with it.")
    left = tuple(left_out.values())
    workers = rpc if rpc and UNKNOWN not in rpc else None
    return Rewrite(launch.model, projector, goal_without(()), listen, left, workers)


def _overridden(typed: Goal) -> Iterator[str]:
    names = {*typed.pinned, *(() if typed.total_context is None else ("total_context",))}
    yield from with_groups(names, Group.KV_TYPE, Group.DRAFTS)
    yield from (name for pair in _ALTERNATIVES if names & pair for name in pair)


def _goal(pins: Mapping[str, Any], typed: Goal) -> Goal:
    """-c becomes --context wherever the two mean the same."""
    pinned = {**pins, **typed.pinned}
    total = pinned.pop("total_context", typed.total_context)
    if total and typed.total_context is None and (pins.get("slots", 1) == 1):
        pinned, total = {"context": total, **pinned}, None
    return replace(typed, pinned=pinned, total_context=total)


def _pinning(goal: Goal, **pins: Any) -> Goal:
    return replace(goal, pinned={**pins, **goal.pinned})


def _in_the_way(
    case: Case, environment: Environment, goal_without: Callable[[Sequence[str]], Goal]
) -> Sequence[str]:
    """The fewest groups without which a plan fits. If none does, the planner is left to say so."""
    if case.model is None or "--rpc" in case.launch.others:
        return ()
    model = case.model
    if "draft_model" in goal_without(()).pinned and not model.draft_files:  # not yet downloaded
        return ()
    groups = [names for names in _GIVEN_UP_IN_TURN if case.launch.pins.keys() & set(names)]
    strategy = family_of(model).strategy()
    several = (sum(groups[:count], ()) for count in range(2, len(groups) + 1))
    for names in ((), *groups, *several):
        goal = goal_without(names).without_suggestions()
        with suppress(BadInput):
            machine = with_chosen_gpus(environment.machine, goal.pinned)
            machine = replace(machine, gpus=()) if goal.vram == 0 else machine
            if strategy.plan(model, machine, goal, environment.engine).fits:
                return names
    return ()

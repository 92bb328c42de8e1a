"""What llama.cpp would make of a command: its defaults, its own fitting, and the memory taken."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tightfit.doctor.environment import Environment
from tightfit.doctor.launch import ParsedCommand
from tightfit.doctor.scripts.llama_bench import BENCH
from tightfit.engine.flags import MATCHES_NOTHING
from tightfit.errors import BadInput
from tightfit.knob import Group
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import Model
from tightfit.model.shape import Shape, shape_of
from tightfit.parsers import ALL_LAYERS
from tightfit.plan.budget import budget_for
from tightfit.plan.caches import CELL_STEP
from tightfit.plan.devices import with_chosen_gpus
from tightfit.plan.layout import layer_count, model_gpu_count
from tightfit.plan.plan import Budget
from tightfit.plan.rig import Rig, as_loaded_by
from tightfit.plan.search import last_true
from tightfit.plan.vram import fill_gpus
from tightfit.settings import Settings, members
from tightfit.units import GiB, MiB, round_up

PLACEMENT = members(Group.LAYERS)
_AUTO_SLOTS, _DRAFT_TOKENS = 4, 3
_DEFAULTS: dict[str, Any] = {"prompt_cache": 8 * GiB, "checkpoints": 32}
_FIT_MARGIN_MIB, _FIT_CONTEXT = 1024, 4096


@dataclass(frozen=True)
class Outcome:
    """Without a model there is no rig and no budget, and a context left to the model is 0."""

    settings: Settings
    rig: Rig | None = None  # with all the memory that is free: llama.cpp keeps no margin
    budget: Budget | None = None
    allocated_context: int = 0  # for each slot, if a conversation is capped below that
    gpus: tuple[Gpu, ...] = ()  # those of the budget


def outcome_of(launch: ParsedCommand, environment: Environment, model: Model | None) -> Outcome:
    gpus = _devices(launch, environment.machine)
    settings = _with_defaults(launch, environment, bool(gpus))
    if model is None:
        return Outcome(_with_context(settings, _asked_context(launch, settings) or 0))
    shape = as_loaded_by(shape_of(model), environment.engine)
    free = tuple(gpu.vram - gpu.vram_used for gpu in gpus)
    rig = Rig(shape, gpus, environment.machine.ram_available, free, environment.engine)
    settings = replace(settings, vision=settings.vision or model.projector is not None)
    if not (shape.draft_model if settings.spec_type == "draft-simple" else shape.draft_layers):
        settings = replace(settings, draft_tokens=0)
    if gpus and "gpu_layers" not in launch.pins:
        settings = replace(settings, gpu_layers=layer_count(shape))
    asked = _asked_context(launch, settings)
    settings = _with_context(settings, asked or shape.trained_context)
    if launch.fits_itself:
        settings = _fitted(launch, rig, settings, shortens=asked is None)
    budget = budget_of(rig, settings)
    reach = _reach(shape, settings)
    capped = settings.context if settings.context > round_up(reach, CELL_STEP) else 0
    settings = replace(settings, context=min(settings.context, reach))
    return Outcome(settings, rig, budget, capped, gpus)


def budget_of(rig: Rig, settings: Settings) -> Budget:
    """With every weight counted as resident, and the engine's own split between cards."""
    shares = (settings.tensor_split or rig.vram)[: model_gpu_count(settings, rig.gpus)]
    return budget_for(
        rig,
        replace(
            settings,
            tensor_split=shares if any(shares) else (),
            prompt_cache=max(settings.prompt_cache, 0),
            vision=settings.vision and rig.shape.projector_bytes > 0,
            mmap=False,
        ),
    )


def _devices(launch: ParsedCommand, machine: Machine) -> tuple[Gpu, ...]:
    container = launch.invocation.container
    if launch.cpu_only or (container and container.lacks_gpu):
        return ()
    with suppress(BadInput):  # the script's own engine may have other names for them
        return with_chosen_gpus(machine, launch.pins).gpus
    return machine.gpus[:1] if launch.pins.get("split_mode") == "none" else machine.gpus


def _with_defaults(launch: ParsedCommand, environment: Environment, has_gpu: bool) -> Settings:
    pins = {name: value for name, value in launch.pins.items() if name != "total_context"}
    invocation = launch.invocation
    if invocation.program == BENCH:
        pins |= {"prompt_cache": 0, "checkpoints": 0}
    if "slots" not in pins and invocation.program == "llama-server" and not invocation.fork:
        pins |= {"slots": _AUTO_SLOTS, "kv_unified": True}
    if pins.get("tensor_overrides") == (MATCHES_NOTHING,):
        pins |= {"tensor_overrides": (), "pipeline": False}
    if launch.cpu_only or pins.get("devices") == tuple(
        gpu.device for gpu in environment.machine.gpus
    ):
        pins.pop("devices", None)  # as if the machine had no others
    if launch.cpu_only:
        pins.pop("vision_on_gpu", None)
    if "draft_model" in pins:
        pins.setdefault("spec_type", "draft-simple")
    is_drafted = pins.get("spec_type", "").startswith("draft-")
    drafts = pins.get("draft_tokens", _DRAFT_TOKENS) if is_drafted else 0
    defaults = Settings(
        threads=environment.machine.cores,
        gpu_layers=ALL_LAYERS if has_gpu else 0,
        mmap=launch.load_mode in ("auto", "mmap", "mmap+mlock"),
        vision=launch.projector is not None,
    )
    return replace(replace(defaults, **(_DEFAULTS | pins)), draft_tokens=drafts)


def _asked_context(launch: ParsedCommand, settings: Settings) -> int | None:
    """Of all slots together. 0 is the trained one, and None leaves it to the engine's fit."""
    per_slot = _number(launch, "--kv-unified-per-slot", 0)
    asked: int | None = launch.pins.get("total_context", per_slot * settings.slots or None)
    return asked


def _with_context(settings: Settings, total: int) -> Settings:
    share = round_up(total, CELL_STEP) // (1 if settings.kv_unified else settings.slots)
    return replace(settings, context=round_up(share, CELL_STEP))


def _fitted(launch: ParsedCommand, rig: Rig, settings: Settings, shortens: bool) -> Settings:
    """It shortens the context first, and moves weights only if the script has placed none."""
    margin = _number(launch, "--fit-target", _FIT_MARGIN_MIB) * MiB
    tight = replace(rig, ram=rig.ram - margin, vram=tuple(max(x - margin, 0) for x in rig.vram))

    def holds(steps: int) -> bool:
        budget = budget_of(tight, _with_context(settings, steps * CELL_STEP))
        ram = budget.ram
        spare = [tier.free for tier in budget.gpus] or [ram.free, ram.checkpoints, ram.prompt_cache]
        return sum(spare) >= 0

    if shortens:
        most = round_up(rig.shape.trained_context, CELL_STEP) // CELL_STEP
        least = min(max(_number(launch, "--fit-ctx", _FIT_CONTEXT) // CELL_STEP, 1), most)
        settings = _with_context(settings, (last_true(holds, least, most) or least) * CELL_STEP)
    if rig.gpus and not launch.pins.keys() & set(PLACEMENT):
        return fill_gpus(tight, settings, frozenset({"op_offload"}))
    return settings


def _reach(shape: Shape, settings: Settings) -> int:
    if settings.rope_scaling == "yarn" and settings.frequency_scale:
        original = settings.yarn_orig_ctx or shape.original_context
        return max(round(original / settings.frequency_scale), 1)
    return shape.trained_context


def _number(launch: ParsedCommand, flag: str, default: int) -> int:
    first = launch.others.get(flag, "").split(",")[0]
    return int(first) if first.isdecimal() and len(first) < 10 else default

"""The defaults, and so the settings that a goal would get with memory to spare."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.knob import Group
from tightfit.machine.machine import Machine
from tightfit.model.shape import Shape
from tightfit.parsers import flag_in
from tightfit.plan.caches import CELL_STEP, block_values, draft_settings
from tightfit.plan.devices import check_split
from tightfit.plan.expert_cache import readers_for, smallest_expert_cache
from tightfit.plan.plan import Capabilities
from tightfit.settings import KNOBS, Settings, with_groups
from tightfit.units import GiB, MiB, format_size, round_up

_DRAFT_TOKENS = {"draft-mtp": 2, "draft-simple": 3}
_USUAL_CONTEXT, _LEAST_CONTEXT = 2048, 512
# The engine keeps logits for each token of a batch, although nothing reads them.
_MOST_FOR_LOGITS = GiB
_PARTIAL_BATCH = 256


def requested_settings(
    shape: Shape, machine: Machine, goal: Goal, engine: Capabilities
) -> Settings:
    """The defaults with the user's pins on top. Raises BadInput where the pins contradict."""
    defaults = Settings(threads=machine.cores, vision=shape.projector_bytes > 0)
    defaults = replace(defaults, pager_readers=readers_for(machine.disk), kernels=True)
    if shape.draft_layers and engine.mtp:
        defaults = replace(defaults, spec_type="draft-mtp")
    settings = replace(defaults, **goal.pinned)
    refuse_lacking(settings, defaults, engine.family, "llama.cpp")
    _check_devices(settings, machine)
    if settings.chat_template and settings.template_text:
        raise BadInput("--chat-template and --chat-template-file both set it. Give only one.")
    if settings.side_slot and settings.slots > 1:
        raise BadInput("--side-slot is for a server with one slot. Leave it out, or give -np 1.")
    if engine.no_kernels:
        settings = replace(settings, kernels=False)
    if not engine.gpu_cache_cpu_share:
        settings = replace(settings, gpu_cache_cpu_share=0.0)
    if lacking := _flags_of(settings.changed(sorted(engine.lacks))):
        raise BadInput(
            f"The embedded engine cannot take {' or '.join(lacking)}, but any llama-server can. "
            "`tightfit engine install` fetches one, and --engine names one that you have."
        )
    check_split(settings, machine, engine)
    if "batch" not in goal.pinned:  # the engine would cut -ub down to it
        settings = replace(settings, batch=max(settings.batch, settings.ubatch))
    if settings.kernels and "repack" not in goal.pinned:  # they beat every repacked kernel
        settings = replace(settings, repack=False)
    for decide in (_context, _rope, _cache_types, _drafts, _gpu_expert_cache, _pager):
        settings = decide(shape, settings, goal)
    return settings


def pinned_names(goal: Goal) -> set[str]:
    asks_for_drafts = ["spec_type"] if goal.pinned.get("draft_model") else []
    names = with_groups([*goal.pinned, *asks_for_drafts], Group.KV_TYPE, Group.DRAFTS, Group.VISION)
    return names if goal.total_context is None else names | {"context"}


def refuse_lacking(settings: Settings, defaults: Settings, family: str, engine: str) -> None:
    """Raise BadInput if a knob that the family does not take was changed."""
    values = {name: getattr(settings, name) for name in KNOBS if family not in KNOBS[name].engines}
    if flags := _flags_of(
        {n: value for n, value in values.items() if value != getattr(defaults, n)}
    ):
        raise BadInput(
            f"This model runs on {engine}, which has no {' and no '.join(flags)}. "
            f"Leave {'it' if len(flags) == 1 else 'them'} out."
        )


def _flags_of(values: Mapping[str, Any]) -> list[str]:
    flags = [
        KNOBS[n].switch(value is not False) for n, value in values.items() if n != "engine_args"
    ]
    if "engine_args" in values:
        flags += [*filter(None, map(flag_in, values["engine_args"]))] or ["words after --"]
    return flags


def asked_context(settings: Settings, goal: Goal, trained: int) -> int:
    """For each conversation, before any padding."""
    if goal.total_context is None:
        return settings.context if "context" in goal.pinned else min(settings.context, trained)
    if "context" in goal.pinned:
        raise BadInput(
            "--context is for each conversation and -c for all slots together. Give only one."
        )
    total = round_up(goal.total_context or trained, CELL_STEP)
    return max(total // (1 if settings.kv_unified else settings.slots), 1)


def cache_type_obstacle(shape: Shape, settings: Settings, end: str = "") -> str | None:
    """`end` is that of the flags' names, for a draft."""
    if settings.flash_attention == "off" and block_values(settings.kv_v) > 1:
        return f"A {settings.kv_v} V cache needs flash attention. Leave out `-fa off` or -ctv{end}."
    for kv_type in (settings.kv_k, settings.kv_v):
        for width in shape.head_widths:
            if width % block_values(kv_type):
                return (
                    f"This model's attention heads are {width} wide, which {kv_type}'s blocks of "
                    f"{block_values(kv_type)} do not divide. Leave out -ctk{end} and -ctv{end}."
                )
    return None


def _check_devices(settings: Settings, machine: Machine) -> None:
    devices = [gpu.device for gpu in machine.gpus]
    for _, buffer in settings.tensor_overrides:
        if buffer not in ("CPU", *devices):
            raise BadInput(
                f"-ot names {buffer!r}, which is not here. Use {' or '.join(['CPU', *devices])}."
            )
    if devices and (len(settings.tensor_split) > len(devices)):
        raise BadInput(
            f"-ts has {len(settings.tensor_split)} shares for {', '.join(devices)}. "
            "Give one for each GPU, or leave it out."
        )
    if settings.gpu_expert_cache and not devices:
        raise BadInput("--moe-cache-mib needs a GPU that the engine can use. Leave it out.")


def _context(shape: Shape, settings: Settings, goal: Goal) -> Settings:
    context = asked_context(settings, goal, shape.trained_context)
    padded = round_up(context, CELL_STEP)
    # Padding alone must not carry it past what the model was trained for.
    limit = shape.trained_context if context <= shape.trained_context else padded
    return replace(settings, context=min(padded, limit))


def _rope(shape: Shape, settings: Settings, goal: Goal) -> Settings:
    """The engine quietly caps a conversation at the trained context, unless YaRN extends it."""
    if settings.rope_scale and settings.rope_freq_scale:
        raise BadInput("--rope-scale and --rope-freq-scale set the same thing. Give only one.")
    original = settings.yarn_orig_ctx or shape.original_context
    past_training = settings.context > shape.trained_context
    if past_training and settings.rope_scaling is None and settings.frequency_scale is None:
        settings = replace(settings, rope_scaling="yarn")
    if past_training and settings.rope_scaling == "yarn" and settings.frequency_scale is None:
        scale = settings.context / original
        if not math.log2(scale).is_integer():  # the engine rounds down, in single precision
            scale = math.floor(scale * 100 + 1.01) / 100
        return replace(settings, rope_scale=scale)

    reach = shape.trained_context
    if settings.rope_scaling == "yarn" and settings.frequency_scale:
        reach = round(original / settings.frequency_scale)
    if settings.context <= reach:
        return settings
    if "context" not in pinned_names(goal):
        return replace(settings, context=max(reach, 1))
    raise BadInput(
        f"With these rope flags the engine would cut a context of {settings.context:,} tokens to "
        f"{reach:,}. Leave them out, and tightfit sets YaRN to reach it; or ask for less."
    )


def _cache_types(shape: Shape, settings: Settings, goal: Goal) -> Settings:
    """Equal types have the fast kernels, so one that is not given follows the other."""
    if "kv_k" not in goal.pinned:
        settings = replace(settings, kv_k=settings.kv_v)
    if "kv_v" not in goal.pinned and settings.flash_attention != "off":
        settings = replace(settings, kv_v=settings.kv_k)
    if obstacle := cache_type_obstacle(shape, settings):
        raise BadInput(obstacle)
    return settings


def _drafts(shape: Shape, settings: Settings, goal: Goal) -> Settings:
    draft = shape.draft_model if settings.draft_model else None
    if "spec_type" not in goal.pinned and (settings.draft_tokens or settings.draft_model):
        settings = replace(settings, spec_type="draft-simple" if draft else "draft-mtp")
    if settings.spec_type not in _DRAFT_TOKENS:
        if settings.draft_tokens:
            raise BadInput(
                f"--spec-draft-n-max is for draft-mtp and draft-simple, not {settings.spec_type}. "
                "Leave it out."
            )
        return settings
    if settings.spec_type == "draft-simple" and not draft:
        raise BadInput("--spec-type draft-simple needs a small, whole model. Give it to -md.")
    if settings.spec_type == "draft-mtp" and draft:
        raise BadInput("-md names a whole model, and no MTP file. Leave out --spec-type draft-mtp.")
    if not (draft or shape.draft_layers):
        raise BadInput(
            f"{shape.no_drafts} Leave out --spec-type and --spec-draft-n-max, give -md a draft "
            "model, or use `--spec-type ngram-mod`, which needs no MTP block."
        )
    if not (tokens := goal.pinned.get("draft_tokens", _DRAFT_TOKENS[settings.spec_type])):
        return replace(settings, spec_type="none")
    if (fewest := settings.fewest_draft_tokens or 0) > tokens and "draft_tokens" in goal.pinned:
        raise BadInput(
            f"With --spec-draft-n-min {fewest} and --spec-draft-n-max {tokens}, no draft would "
            "ever be checked. Lower the first."
        )
    if "draft_kv_v" not in goal.pinned and settings.flash_attention != "off":
        settings = replace(settings, draft_kv_v=settings.draft_kv_k)
    if "draft_kv_k" not in goal.pinned:
        settings = replace(settings, draft_kv_k=settings.draft_kv_v)
    if obstacle := cache_type_obstacle(draft or shape, draft_settings(settings), "d"):
        raise BadInput(f"The draft's cache cannot have that type. {obstacle}")
    return replace(settings, draft_tokens=max(tokens, fewest))


def _pager(shape: Shape, settings: Settings, goal: Goal) -> Settings:
    if not settings.paged:
        return settings
    if not goal.pager:
        raise BadInput("--expert-cache turns the pager on and --no-pager off. Give only one.")
    if settings.gpu_expert_cache:
        raise BadInput("--moe-cache-mib reads experts around the pager. Give only one of the two.")
    if goal.pinned.get("repack"):
        raise BadInput("The pager reads experts as they are in the file. Leave out --repack.")
    _check_cache_size(shape, settings, settings.expert_cache, "--expert-cache", "M")
    return replace(settings, repack=False)


def _gpu_expert_cache(shape: Shape, settings: Settings, goal: Goal) -> Settings:
    if settings.gpu_expert_cache:
        _check_cache_size(shape, settings, settings.gpu_expert_cache, "--moe-cache-mib", "")
    return settings


def _check_cache_size(shape: Shape, settings: Settings, size: int, flag: str, unit: str) -> None:
    smallest = smallest_expert_cache(shape, settings)
    if not smallest:
        raise BadInput(f"This model has no experts to cache. Leave out {flag}.")
    if size < smallest:
        raise BadInput(
            f"An expert cache of {format_size(size)} cannot hold the experts that are in use at "
            f"one time. Give {flag} {-(-smallest // MiB)}{unit} or more."
        )


def embedding_goal(shape: Shape, goal: Goal) -> Goal:
    """Pin what such a model needs. A chat model's goal is returned as it is."""
    if not (pooling := goal.pinned.get("pooling", shape.pooling)):
        return goal
    # Only a decoder that is read at its last token can take an input in several batches.
    in_parts = pooling == "last" and any(layer.caches for layer in shape.layers)
    affordable = _MOST_FOR_LOGITS // (4 * shape.vocabulary or 1) // CELL_STEP * CELL_STEP
    usual = min(_USUAL_CONTEXT, _USUAL_CONTEXT if in_parts else max(affordable, _LEAST_CONTEXT))
    asked = goal.pinned.get("context", usual if goal.total_context is None else goal.total_context)
    context = min(asked or shape.trained_context, shape.trained_context)
    batch = min(goal.pinned.get("ubatch", _PARTIAL_BATCH) if in_parts else context, context)
    # Vectors are stored for years, so they keep the engine's own arithmetic.
    exact = {"kernels": False, "spec_type": "none", "kv_k": "f16", "vision": False}
    fixed = {"pooling": pooling, "context": context, "batch": batch, "ubatch": batch}
    pinned = {**exact, "prompt_cache": 0, "checkpoints": 0, **goal.pinned, **fixed}
    return replace(goal, pinned=pinned, total_context=None)

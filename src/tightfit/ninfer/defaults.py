"""The settings that a goal would get from NInfer on a card with memory to spare."""

from dataclasses import replace

from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.ninfer.budget import KV_DTYPES, PAGE, TRAINED_CONTEXT
from tightfit.ninfer.model import NinferModel, Weights
from tightfit.parsers import ALL_LAYERS
from tightfit.plan.defaults import asked_context, refuse_lacking
from tightfit.settings import KNOBS, Settings
from tightfit.units import round_up

# The publisher's profile, before its concessions to 131,072 tokens.
_DEFAULTS = Settings(gpu_layers=ALL_LAYERS, kv_k="bf16", kv_v="bf16", ubatch=1792, checkpoints=0)
_DRAFT_TOKENS, _VISION_TOKENS = 3, 2048
_CHUNK_STEP = 16
_RANGES = {
    **{"slots": (1, 8), "draft_tokens": (0, 5), "max_tokens": (1, TRAINED_CONTEXT)},
    **{"temperature": (0, 2), "top_k": (0, 2**31 - 1)},
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-2, 2)),
}


def requested_settings(model: NinferModel, goal: Goal) -> Settings:
    """The defaults with the user's pins on top. Raises BadInput for what NInfer cannot do."""
    if model.projector:
        raise BadInput("A .ninfer file has its own vision weights. Leave out --mmproj.")
    settings = replace(_DEFAULTS, **goal.pinned)
    refuse_lacking(settings, _DEFAULTS, model.family, "NInfer")
    _check_ranges(settings)
    settings = _cache_type(_context(settings, goal), goal)
    return _vision(model.weights, _drafts(model.weights, settings, goal), goal)


def _check_ranges(settings: Settings) -> None:
    for name, (least, most) in _RANGES.items():
        if (value := getattr(settings, name)) is not None and not least <= value <= most:
            raise BadInput(
                f"NInfer takes {KNOBS[name].flags[-1]} from {least:,} to {most:,}, not {value:,}."
            )
    if settings.ubatch % _CHUNK_STEP:
        raise BadInput(
            f"NInfer's prefill chunk is a multiple of {_CHUNK_STEP}. "
            f"Give -ub {round_up(settings.ubatch, _CHUNK_STEP)}, or leave it out."
        )


def _context(settings: Settings, goal: Goal) -> Settings:
    context = round_up(asked_context(settings, goal, TRAINED_CONTEXT), PAGE)
    if context > TRAINED_CONTEXT:
        raise BadInput(
            f"The model was trained for {TRAINED_CONTEXT:,} tokens, and NInfer cannot stretch "
            f"that to {context:,}. Give --context {TRAINED_CONTEXT // 1024}k or less."
        )
    return replace(settings, context=context)


def _cache_type(settings: Settings, goal: Goal) -> Settings:
    given = [goal.pinned[name] for name in ("kv_k", "kv_v") if name in goal.pinned]
    for kind in given:
        if kind not in KV_DTYPES:
            raise BadInput(
                f"NInfer has no {kind} KV cache. Give -ctk and -ctv one of {', '.join(KV_DTYPES)}."
            )
    if len({KV_DTYPES[kind] for kind in given}) > 1:
        raise BadInput("NInfer keeps keys and values in one type. Give -ctk and -ctv the same.")
    return replace(settings, kv_k=given[0], kv_v=given[0]) if given else settings


def _drafts(weights: Weights, settings: Settings, goal: Goal) -> Settings:
    kind = goal.pinned.get("spec_type")
    if kind not in (None, "none", "draft-mtp"):
        raise BadInput(f"NInfer has no --spec-type {kind}. Give draft-mtp or none.")
    if kind == "none" and settings.draft_tokens:
        raise BadInput("--spec-draft-n-max is for draft-mtp, not none. Leave it out.")
    by_default = kind == "draft-mtp" or (kind is None and weights.mtp > 0)
    tokens = goal.pinned.get("draft_tokens", _DRAFT_TOKENS if by_default else 0)
    if tokens and not weights.mtp:
        raise BadInput("This file has no MTP weights to draft with. Give --spec-type none.")
    return replace(settings, spec_type="draft-mtp" if tokens else "none", draft_tokens=tokens)


def _vision(weights: Weights, settings: Settings, goal: Goal) -> Settings:
    tokens, wanted = settings.vision_tokens, goal.pinned.get("vision", weights.vision > 0)
    if tokens and not weights.vision:
        raise BadInput("This file has no vision weights. Leave out --vision-tokens.")
    if tokens and not wanted:
        raise BadInput("--vision-tokens turns vision on and --no-mmproj off. Give only one.")
    if tokens is None:
        tokens = _VISION_TOKENS if wanted else 0
    return replace(settings, vision=tokens > 0, vision_tokens=tokens)

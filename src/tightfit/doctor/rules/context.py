"""How much a conversation really gets, and where it is kept."""

from collections.abc import Iterator

from tightfit.doctor.finding import Finding
from tightfit.doctor.outcome import PLACEMENT
from tightfit.doctor.rules.case import Case
from tightfit.knob import Group
from tightfit.plan.choice import SHORTEST_CONTEXT
from tightfit.settings import members
from tightfit.units import format_size

ROPE = members(Group.STRETCH)
_SHORT_CONTEXT, _SHORT_ANSWER = 8 * SHORTEST_CONTEXT, 2048


def kv_not_on_disk(case: Case) -> Iterator[Finding]:
    if "--slot-save-path" not in case.launch.others:
        return
    off = case.settings.prompt_cache == 0
    message = "--cache-ram 0 turns the prompt cache off, and " * off
    message += "--slot-save-path only enables a manual save call. The KV cache stays in memory"
    rig, budget = case.outcome.rig, case.outcome.budget
    if rig and budget:
        layers, size = rig.shape.layers, sum(tier.kv for tier in (budget.ram, *budget.gpus))
        cached = sum(layer.key_width > 0 for layer in layers)
        message += f": an estimated {format_size(size)} at {case.settings.kv_k}"
        message += f", as only {cached} of the {len(layers)} layers have one" * (
            cached < len(layers)
        )
    yield Finding(
        "kv-not-on-disk",
        "warning" if off else "info",
        f"{message}.",
        "`tightfit serve` saves each conversation to disk and restores it, unasked.",
        harmful=("--slot-save-path", *["prompt_cache"] * off),
    )
    causes = [
        "Older builds save no checkpoints, so a hybrid model's restored slot is read again."
        * bool(budget and any(tier.state for tier in (budget.ram, *budget.gpus))),
        "Older builds refuse to save a slot that holds a picture." * case.settings.vision,
    ]
    if any(causes):
        fix = "After a restore, check that `cache_n` in the answer's timings is above 0."
        yield Finding("slot-save-unreliable", "info", " ".join(filter(None, causes)), fix)


def context_split(case: Case) -> Iterator[Finding]:
    settings, rig, total = case.settings, case.outcome.rig, case.launch.pins.get("total_context")
    if settings.slots == 1 or settings.kv_unified or not total:
        return
    # Whoever writes -no-kvu, or asks for more than one conversation could use, knows of the split.
    meant = "kv_unified" in case.launch.pins or (rig and total > rig.shape.trained_context)
    yield Finding(
        "context-split",
        "info" if meant else "warning",
        f"{case.written('slots')} splits the {total:,} tokens among the slots: a conversation "
        f"gets {settings.context:,}.",
        "Use -np 1, or add -kvu to let the slots share them. tightfit's --context is for each.",
        harmful=() if meant else ("slots",),
    )


def needless_rope_scale(case: Case) -> Iterator[Finding]:
    settings, rig = case.settings, case.outcome.rig
    if not rig or (settings.frequency_scale or 1) >= 1 or settings.rope_scaling == "none":
        return
    if settings.context <= rig.shape.original_context and not case.outcome.allocated_context:
        yield Finding(
            "needless-rope-scale",
            "warning",
            f"The model is trained for {rig.shape.original_context:,} tokens and a conversation "
            f"gets {settings.context:,}, so {case.written('rope_scale', 'rope_freq_scale')} only "
            "distorts positions.",
            "Leave out the rope scaling.",
            harmful=ROPE,
        )


def context_capped(case: Case) -> Iterator[Finding]:
    if (allocated := case.outcome.allocated_context) and not (
        case.settings.kv_unified and case.settings.slots > 1 and "slots" in case.launch.pins
    ):
        yield Finding(
            "context-capped",
            "warning",
            f"Memory is taken for {allocated:,} tokens, but llama.cpp caps a conversation at the "
            f"{case.settings.context:,} that the model reaches.",
            "Ask for less, or for YaRN. tightfit sets YaRN by itself for a longer --context.",
            harmful=ROPE,
        )


def context_cut(case: Case) -> Iterator[Finding]:
    rig, context = case.outcome.rig, case.settings.context
    short = rig and context < min(_SHORT_CONTEXT, rig.shape.trained_context)
    if short and "total_context" not in case.launch.pins:
        placed = case.written(*PLACEMENT)
        yield Finding(
            "context-cut",
            "warning",
            f"Without -c, llama.cpp's fit shortens the context to an estimated {context:,} tokens"
            + (f", even though {placed} keeps it from moving weights." if placed else "."),
            "Give -c the context that you need.",
        )


def thinking_budget(case: Case) -> Iterator[Finding]:
    template = case.model.metadata.get("tokenizer.chat_template") if case.model else None
    most = case.settings.max_tokens
    limited = case.launch.others.keys() & {"--reasoning-budget", "--reasoning"}
    if most and most <= _SHORT_ANSWER and "<think>" in str(template) and not limited:
        yield Finding(
            "thinking-used-budget",
            "info",
            f"This model thinks first, which can use all {most:,} tokens and leave no answer.",
            "Allow more, or cap the thinking with --reasoning-budget. tightfit leaves room itself.",
        )


RULES = (
    *(kv_not_on_disk, context_split, needless_rope_scale),
    *(context_capped, context_cut, thinking_budget),
)

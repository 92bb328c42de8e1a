"""A plan in words."""

from collections.abc import Iterator

from tightfit.plan.plan import Plan, Tier
from tightfit.settings import Settings
from tightfit.units import MiB, format_size

PART_NAMES = {
    "weights": "weights",
    "expert_cache": "expert cache",
    "kv": "KV cache",
    "state": "recurrent state",
    "compute": "compute buffers",
    "draft": "draft context",
    "vision": "vision",
    "repack": "repacking",
    "checkpoints": "checkpoints",
    "prompt_cache": "prompt cache",
    "other": "other",
}


def plan_lines(name: str, plan: Plan) -> Iterator[str]:
    yield f"{name}: {describe_settings(plan.settings)}"
    yield _tier_line("RAM", plan.budget.ram)
    if on_disk := plan.budget.experts_on_disk:
        yield f"  Disk  {format_size(on_disk)} of experts, read as needed"
    yield from remarks(plan)


def describe_settings(settings: Settings) -> str:
    kv = settings.kv_k if settings.kv_k == settings.kv_v else f"{settings.kv_k}/{settings.kv_v}"
    words = [f"{settings.context:,} tokens of context", f"{kv} KV cache"]
    if settings.slots > 1:
        words[0] += (
            f" {'shared by' if settings.kv_unified else 'in each of'} {settings.slots} slots"
        )
    words.append(f"{settings.threads} thread{'s' * (settings.threads > 1)}")
    if settings.spec_type != "none":
        words.append(f"drafts by {settings.spec_type.removeprefix('draft-')}")
    words.append(f"pager {'on' if settings.paged else 'off'}")
    return ", ".join(words)


def remarks(plan: Plan) -> Iterator[str]:
    for concession in plan.concessions:
        needs = -(-concession.needs // MiB)
        yield f"{concession.message} {needs:,} MiB more {concession.tier.upper()} would undo that."
    yield from plan.notices


def _tier_line(name: str, tier: Tier) -> str:
    parts = ", ".join(
        f"{PART_NAMES[part]} {format_size(size)}" for part, size in tier.parts.items() if size
    )
    return (
        f"  {name:<5} {format_size(tier.used)} of {format_size(tier.capacity)}, estimated: {parts}"
    )

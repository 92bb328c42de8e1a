"""A plan in words: briefly at a start, and in full for `tightfit plan`."""

from collections.abc import Iterator, Sequence

import click

from tightfit.families import family_of
from tightfit.plan.plan import RAM, Plan, Tier
from tightfit.runtime.check import CheckRow
from tightfit.units import MiB, format_duration, format_size

# A mark of its own for each part keeps the bar readable without colour.
_PARTS = {
    "weights": ("weights", "█", "blue"),
    "expert_cache": ("expert cache", "▓", "green"),
    "kv": ("KV cache", "▒", "yellow"),
    "state": ("recurrent state", "=", "yellow"),
    "compute": ("compute buffers", "░", "magenta"),
    "draft": ("draft context", "+", "cyan"),
    "adapters": ("LoRAs", "^", "blue"),
    "vision": ("vision", "o", "cyan"),
    "repack": ("repacking", "%", "blue"),
    "checkpoints": ("checkpoints", "*", "green"),
    "prompt_cache": ("prompt cache limit", "~", "green"),
    "other": ("other", "#", "white"),
}
_BAR_WIDTH = 60


def plan_lines(name: str, plan: Plan) -> Iterator[str]:
    yield f"{name}: {_describe_settings(plan)}"
    for device, tier in plan.tiers.items():
        parts = (
            f"{_PARTS[part][0]} {format_size(size)}" for part, size in tier.parts.items() if size
        )
        yield f"  {device:<5} {_fill(tier)}, estimated: {', '.join(parts) or 'unused'}"
    if on_disk := _on_disk(plan):
        yield f"  Disk  {on_disk}"
    if plan.seconds_to_fill:
        yield f"  {_time_to_fill(plan.seconds_to_fill)}"
    yield from _remarks(plan)


def plan_page(name: str, plan: Plan) -> Iterator[str]:
    yield click.style(f"{name} on {plan.machine.name}", bold=True)
    yield _describe_settings(plan)
    titles = {gpu.device: f"{gpu.device} ({gpu.name})" for gpu in plan.machine.gpus}
    for device, tier in plan.tiers.items():
        over = f", {format_size(-tier.free)} too much" if tier.free < 0 else ""
        yield f"\n{click.style(titles.get(device, RAM), bold=True)}: {_fill(tier)}{over}"
        yield from _tier_table(tier)
    yield from _disk_table(plan)
    yield ""
    yield (
        "KV cache, state and compute buffers are as measured at a load; the rest is estimated."
        if plan.budget.measured
        else "Weights are summed from the file; the other sizes are estimates."
    )
    if reserved := plan.budget.reservation:
        engine = family_of(plan).title
        yield f"{engine} reserves {reserved:,} bytes ({reserved / MiB:,.0f} MiB) after the weights."
    if plan.longest_context:
        yield f"Longest context that fits, with every concession: {plan.longest_context:,} tokens."
    yield from _speeds(plan)
    if remarks := list(_remarks(plan)):
        yield from ("", *remarks)


def _speeds(plan: Plan) -> Iterator[str]:
    if not (plan.speed and plan.prefill and plan.seconds_to_fill):
        return
    assumed = sorted({*plan.speed.assumed, *plan.prefill.assumed})
    guesses = f", with assumed bandwidths for {', '.join(assumed)}" if assumed else ""
    yield f"Speed is an estimate{guesses}. The settings are chosen for {plan.mix} turns."
    for label, speed in (("Prompts", plan.prefill), ("Answers", plan.speed)):
        yield (
            f"  {label}: about {rounded(speed.at_start)} tokens/s, "
            f"and {rounded(speed.at_full_context)} with the context full."
        )
    yield f"  {_time_to_fill(plan.seconds_to_fill)}"


def _time_to_fill(seconds: float) -> str:
    return f"Reading the whole context takes an estimated {format_duration(max(seconds, 1))}."


def check_table(comparisons: Sequence[CheckRow]) -> Iterator[str]:
    yield f"\n{'MiB':<18}{'planned':>10}{'engine':>10}"
    for row in comparisons:
        label, verdict = f"{row.device} {row.part}", "  too low" if row.too_low else ""
        yield f"{label:<18}{row.planned / MiB:>10,.0f}{row.engine / MiB:>10,.0f}{verdict}"


def _describe_settings(plan: Plan) -> str:
    settings = plan.settings
    kv = settings.kv_k if settings.kv_k == settings.kv_v else f"{settings.kv_k}/{settings.kv_v}"
    words = [f"{settings.context:,} tokens of context", f"{kv} KV cache"]
    if settings.slots > 1:
        words[0] += (
            f" {'shared by' if settings.kv_unified else 'in each of'} {settings.slots} slots"
        )
    words += ["a side slot"] * settings.side_slot
    return ", ".join([*words, *family_of(plan).strategy().describe(plan)])


def _remarks(plan: Plan) -> Iterator[str]:
    for concession in plan.concessions:
        needs = -(-concession.needs // MiB)
        effect = f"make room for {concession.flags}" if concession.flags else "undo that"
        yield f"{concession.message} {needs:,} MiB more {concession.tier.upper()} would {effect}."
    yield from plan.notices


def _fill(tier: Tier) -> str:
    return f"{format_size(tier.used)} of {format_size(tier.capacity)}"


def _tier_table(tier: Tier) -> Iterator[str]:
    rows = [(*_PARTS[part], size) for part, size in tier.parts.items() if size]
    yield from _table([*rows, ("free", "·", "bright_black", max(tier.free, 0))])


def _on_disk(plan: Plan) -> str:
    sizes = {"experts": plan.budget.experts_on_disk, "embedding tables": plan.budget.tables_on_disk}
    parts = " and ".join(f"{format_size(size)} of {name}" for name, size in sizes.items() if size)
    return parts and f"{parts}, read as needed"


def _disk_table(plan: Plan) -> Iterator[str]:
    on_disk, cached = plan.budget.experts_on_disk, plan.budget.ram.expert_cache
    yield f"\n{click.style('Disk', bold=True)}: {_on_disk(plan) or 'nothing is paged'}"
    if on_disk:
        yield from _table(
            [("cold experts", "█", "red", on_disk), ("also in RAM", "▓", "green", cached)]
        )


def _table(rows: Sequence[tuple[str, str, str, int]]) -> Iterator[str]:
    """A stacked bar, and its legend with the sizes."""
    total, bar, done = sum(row[3] for row in rows) or 1, "", 0
    for _, mark, colour, size in rows:
        width = round((done + size) * _BAR_WIDTH / total) - round(done * _BAR_WIDTH / total)
        bar, done = bar + click.style(mark * width, fg=colour), done + size
    yield f"  {bar}"
    for label, mark, colour, size in rows:
        yield f"  {click.style(mark, fg=colour)} {label:<19}{size / MiB:>8,.0f} MiB"


def rounded(speed: float) -> str:
    return f"{float(f'{speed:.2g}'):,g}"

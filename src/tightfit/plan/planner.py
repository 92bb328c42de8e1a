"""Choose the settings: keep what was pinned, give up as little as possible, use what is left."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tightfit.machine.machine import Machine
from tightfit.model.shape import Shape
from tightfit.plan.caches import CELL_STEP, checkpoint_bytes
from tightfit.plan.concessions import KV_TYPE, SACRIFICES
from tightfit.plan.messages import explain_shortfall, notices
from tightfit.plan.placement import Placer
from tightfit.plan.plan import Capabilities, Concession, Plan
from tightfit.plan.wishes import pinned_names, wished_settings
from tightfit.settings import Goal, Settings
from tightfit.units import GiB, MiB

SHORTEST_CONTEXT = 1024
# Fewer displaced weights than this are not worth a coarser KV cache.
_NEGLIGIBLE = 256 * MiB
_MOST_CHECKPOINTS, _LARGEST_PROMPT_CACHE = 32, 8 * GiB  # llama.cpp's defaults


def ram_capacity(machine: Machine, goal: Goal) -> int:
    """What is available less a margin for the rest of the system, under the user's ceiling."""
    margin = min(max(machine.ram_available // 20, 256 * MiB), GiB)
    usable = max(machine.ram_available - margin, 0)
    return min(usable, goal.ram) if goal.ram else usable


def make_plan(shape: Shape, machine: Machine, goal: Goal, engine: Capabilities) -> Plan:
    wished = wished_settings(shape, machine, goal)
    if engine.no_pager:
        wished = replace(wished, expert_cache=0)
    placer = Placer(
        shape,
        ram_capacity(machine, goal),
        frozenset(pinned_names(goal)),
        can_page=goal.pager and not engine.no_pager,
    )
    frugal = _most_frugal(placer, wished)
    longest = _longest_context(placer, frugal)
    if longest is None or ("context" in placer.pinned and longest < wished.context):
        closest = placer.place(
            frugal if "context" in placer.pinned else _with_context(frugal, SHORTEST_CONTEXT)
        )
        budget = placer.budget(closest)
        return Plan(
            closest, budget, problem=explain_shortfall(closest, budget, machine, goal, longest)
        )

    chosen = _win_back(placer, _with_context(frugal, longest), wished)
    chosen = _trade_cache_for_weights(placer, chosen)
    chosen = _win_back(replace(placer, pinned=placer.pinned | KV_TYPE.names), chosen, wished)
    concessions = tuple(_concessions(placer, chosen, wished))
    settings = placer.place(chosen)
    if not concessions and not settings.paged:
        settings = _spend_spare(placer, settings)
    budget = placer.budget(settings)
    return Plan(
        settings,
        budget,
        concessions,
        tuple(notices(shape, settings, budget, machine, goal, engine)),
    )


def _with_context(settings: Settings, most: int) -> Settings:
    return replace(settings, context=min(settings.context, most))


def _most_frugal(placer: Placer, settings: Settings) -> Settings:
    for sacrifice in SACRIFICES:
        if not sacrifice.names & placer.pinned:
            settings = [settings, *sacrifice.options(placer.shape, settings)][-1]
    return settings


def _longest_context(placer: Placer, settings: Settings) -> int | None:
    """Up to the one in `settings`."""
    if placer.fits(settings):
        return settings.context
    steps = _last_true(
        lambda steps: placer.fits(_with_context(settings, steps * CELL_STEP)),
        SHORTEST_CONTEXT // CELL_STEP,
        settings.context // CELL_STEP,
    )
    return steps and steps * CELL_STEP


def _last_true(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    found = None
    while low <= high:
        middle = (low + high) // 2
        if holds(middle):
            found, low = middle, middle + 1
        else:
            high = middle - 1
    return found


def _win_back(placer: Placer, settings: Settings, wished: Settings) -> Settings:
    """From the most frugal settings, take back all that fits, the dearest first."""
    for sacrifice in reversed(SACRIFICES):
        if not sacrifice.names & placer.pinned:
            whole = sacrifice.undo(settings, wished)
            options = (whole, *sacrifice.options(placer.shape, whole))
            settings = next(filter(placer.fits, options), settings)
    return settings


def _trade_cache_for_weights(placer: Placer, settings: Settings) -> Settings:
    """An f16 KV cache where it displaces no weights, else q8_0."""
    options = KV_TYPE.options(placer.shape, settings)
    if KV_TYPE.names & placer.pinned or settings.kv_k != "f16" or not options:
        return settings
    before, after = (placer.placed_budget(each).experts_on_disk for each in (settings, options[0]))
    return options[0] if before - after > _NEGLIGIBLE or before > after == 0 else settings


def _concessions(placer: Placer, chosen: Settings, wished: Settings) -> Iterator[Concession]:
    for sacrifice in SACRIFICES:
        whole = sacrifice.undo(chosen, wished)
        if whole != chosen:
            budget = placer.placed_budget(whole)
            needs = budget.shortfall + (budget.experts_on_disk if sacrifice is KV_TYPE else 0)
            yield Concession(sacrifice.code, sacrifice.describe(wished, chosen), "ram", needs)
    if chosen.context < wished.context:
        yield Concession(
            "context",
            f"The context is {chosen.context:,} tokens instead of {wished.context:,}.",
            "ram",
            placer.placed_budget(replace(chosen, context=wished.context)).shortfall,
        )


def _spend_spare(placer: Placer, settings: Settings) -> Settings:
    """Spare RAM buys context, checkpoints and a prompt cache. Most of it stays free."""
    shape, spare = placer.shape, placer.budget(settings).ram.free
    if "context" not in placer.pinned and settings.frequency_scale is None:
        while settings.context < shape.trained_context:
            longer = replace(settings, context=min(2 * settings.context, shape.trained_context))
            budget = placer.budget(longer)
            if budget.experts_on_disk or budget.ram.free < spare * 3 // 4:
                break
            settings = longer
    each = checkpoint_bytes(shape, settings) * settings.slots
    if "checkpoints" not in placer.pinned and each:
        more = placer.budget(settings).ram.free // 4 // each
        settings = replace(
            settings, checkpoints=min(settings.checkpoints + more, _MOST_CHECKPOINTS)
        )
    if "prompt_cache" not in placer.pinned:
        half = placer.budget(settings).ram.free // 2 // MiB * MiB
        settings = replace(settings, prompt_cache=min(half, _LARGEST_PROMPT_CACHE))
    return settings

"""Keep what was pinned, give up as little as possible, and use what is left."""

from collections.abc import Sequence
from dataclasses import replace

from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.plan.budget import budget_for
from tightfit.plan.caches import CELL_STEP, checkpoint_bytes
from tightfit.plan.concessions import CONCESSION_RULES, ConcessionRule
from tightfit.plan.defaults import pinned_names, requested_settings
from tightfit.plan.placement import Placer
from tightfit.plan.rig import Rig
from tightfit.plan.search import last_true
from tightfit.settings import Settings
from tightfit.units import GiB, MiB

SHORTEST_CONTEXT = 1024
# Fewer displaced weights than this are not worth a concession.
NEGLIGIBLE = 256 * MiB
_CONVERSATIONS_CACHED = 8  # at their full length
_LARGEST_PROMPT_CACHE = 8 * GiB  # llama.cpp's default
_MOST_CHECKPOINTS = 8  # the engine writes them all at each save, and older ones are on disk
_POOL_FOR_A_SIDE_SLOT = 1 / 8


def set_out(rig: Rig, machine: Machine, goal: Goal) -> tuple[Placer, Settings]:
    """Return a goal's placer, and the settings that it would get with memory to spare."""
    requested = requested_settings(rig.shape, machine, goal, rig.engine)
    if rig.engine.no_pager:
        requested = replace(requested, expert_cache=0)
    can_page = goal.pager and not rig.engine.no_pager
    return Placer(rig, frozenset(pinned_names(goal)), can_page), requested


def most_frugal(placer: Placer, requested: Settings) -> Settings:
    settings = requested
    for rule in _open(placer):
        settings = rule.options(placer.rig.shape, settings, requested)[-1]
    return settings


def longest_context(placer: Placer, settings: Settings, most: int) -> int:
    """0 if not even the shortest fits."""
    if placer.fits(replace(settings, context=most)):
        return most
    steps = last_true(
        lambda steps: placer.fits(replace(settings, context=steps * CELL_STEP)),
        SHORTEST_CONTEXT // CELL_STEP,
        most // CELL_STEP,
    )
    return (steps or 0) * CELL_STEP


def choose(placer: Placer, requested: Settings) -> Settings | None:
    """From the most frugal settings, take back all that fits, the dearest first."""
    settings = most_frugal(placer, requested)
    if not placer.fits(settings):
        if "context" in placer.pinned:
            return None
        settings = replace(settings, context=longest_context(placer, settings, requested.context))
        if not settings.context:
            return None
    return take_back(placer, settings, requested)


def take_back(
    placer: Placer, settings: Settings, requested: Settings, settled: Sequence[ConcessionRule] = ()
) -> Settings:
    # Nothing may push dense weights off the GPU, unless some are off it anyway.
    spilled = placer.dense_spilled(settings)
    allowance = spilled + NEGLIGIBLE if spilled else 0
    # Twice, since winning one back can make room for another: vision on the GPU frees RAM.
    for rule in 2 * [each for each in _open(placer)[::-1] if each not in settled]:
        options = (
            option
            for option in rule.options(placer.rig.shape, settings, requested)
            if placer.fits(option) and placer.dense_spilled(option) <= allowance
        )
        settings = next(options, settings)
    return settings


def _open(placer: Placer) -> list[ConcessionRule]:
    return [rule for rule in CONCESSION_RULES if not rule.names & placer.pinned]


def lengthen_context(placer: Placer, settings: Settings) -> Settings:
    """Double it while that displaces no weights and takes at most a quarter of the spare RAM."""
    trained = placer.rig.shape.trained_context
    if "context" in placer.pinned or settings.frequency_scale or settings.paged:
        return settings

    def spare(each: Settings) -> int:
        ram = placer.budget(each).ram
        return ram.free + ram.repack

    least_spare = spare(settings) * 3 // 4
    while settings.context < trained:
        longer = replace(settings, context=min(2 * settings.context, trained))
        if not placer.fits(longer) or placer.displaced(longer) or spare(longer) < least_spare:
            break
        settings = longer
    return settings


def add_side_slot(placer: Placer, settings: Settings) -> Settings:
    """Add it if it changes little: no dense weight moves, and the experts lose only a little."""
    if not placer.rig.shape.can_share_context:
        return settings
    sided = replace(settings, side_slot=True)
    if "side_slot" in placer.pinned or settings.slots > 1 or not placer.fits(sided):
        return settings
    before, after = placer.place(settings), placer.place(sided)
    vram = sum(
        more.used - less.used
        for more, less in zip(
            budget_for(placer.rig, replace(before, side_slot=True)).gpus,
            placer.budget(settings).gpus,
            strict=True,
        )
    )
    displaced = placer.displaced(settings)
    is_cheap = (
        (before.paged, before.mmap, before.repack) == (after.paged, after.mmap, after.repack)
        and after.op_offload == before.op_offload
        and after.expert_cache >= before.expert_cache * (1 - _POOL_FOR_A_SIDE_SLOT)
        and placer.dense_spilled(sided) == placer.dense_spilled(settings)
        and (placer.displaced(sided) == displaced or (displaced and vram <= NEGLIGIBLE))
    )
    return sided if is_cheap else settings


def add_caches(placer: Placer, placed: Settings) -> Settings:
    """Spare RAM buys checkpoints and a prompt cache. Much of it stays free."""
    rig = placer.rig
    each = checkpoint_bytes(rig.shape, placed) * placed.engine_slots
    if "checkpoints" not in placer.pinned and each:
        more = max(budget_for(rig, placed).ram.free, 0) // 4 // each
        placed = replace(placed, checkpoints=min(placed.checkpoints + more, _MOST_CHECKPOINTS))
    if "prompt_cache" not in placer.pinned:
        budget = budget_for(rig, placed)
        full = budget.ram.checkpoints + sum(
            tier.kv + tier.state for tier in (budget.ram, *budget.gpus)
        )
        size = min(
            max(budget.ram.free, 0) // 2, _CONVERSATIONS_CACHED * full, _LARGEST_PROMPT_CACHE
        )
        placed = replace(placed, prompt_cache=size // MiB * MiB)
    return placed

"""Find how much of the model the GPU really holds."""

from collections.abc import Sequence
from statistics import fmean

from tightfit.tune.results import TrialResults
from tightfit.tune.trial import COLLAPSE, Rung, Space, TrialOutcome
from tightfit.units import MiB

_SURELY_FITS = 0.7  # of the VRAM that the plan counts on
_PLATEAU = 0.02
# How far used VRAM may lag behind the plan's line: the desktop's swings, and the estimate's error.
_LAG_BYTES, _LAG_SHARE = 192 * MiB, 0.2


def find_placement(results: TrialResults, space: Space, for_pairs: int) -> Rung | None:
    """The start has been tried. None if nothing ran.

    Only the search for a spill may take the trials `for_pairs`, which are to confirm a gain.
    """
    ladder, start = space.ladder, space.start
    tried = [start]
    while results.affords(1) and (rung := _next(results, space, tried)):
        if rung.vram > start.vram and not results.affords(1 + for_pairs):
            break
        if not results.run(rung.change):
            break
        tried = sorted([*tried, rung], key=lambda each: each.vram)
        _mark_overflows(results, tried)
    if not (safe := [rung for rung in tried if results.works(rung.change)]):
        return None
    if safe[-1].vram > start.vram:
        results.reserve += for_pairs
    at_an_edge = any(rung.vram > safe[-1].vram for rung in ladder)
    chosen = _with_headroom(results, ladder, safe[-1]) if at_an_edge else safe[-1]
    if (
        chosen.vram > start.vram
        and start in safe
        and not results.beats(chosen.change, start.change)
    ):
        return start
    return next((rung for rung in (chosen, start, *safe) if results.works(rung.change)), None)


def middle(ladder: Sequence[Rung], safe: Rung, failing: Rung | None) -> Rung | None:
    between = [
        rung
        for rung in ladder
        if safe.vram < rung.vram and (not failing or rung.vram < failing.vram)
    ]
    return between[len(between) // 2] if between else None


def fullest_within(ladder: Sequence[Rung], vram: float) -> Rung | None:
    return max((rung for rung in ladder if rung.vram <= vram), key=lambda r: r.vram, default=None)


def _next(results: TrialResults, space: Space, tried: Sequence[Rung]) -> Rung | None:
    ladder, emptiest = space.ladder, tried[0]
    safe = [rung for rung in tried if results.works(rung.change)]
    # A spill gives no error. It shows only beside a placement that is too small to spill.
    if not safe or emptiest.vram > _SURELY_FITS * space.capacity:
        most = space.capacity if safe else min(emptiest.vram, space.capacity)
        below = fullest_within(ladder, _SURELY_FITS * most)
        if below or (ladder and (below := ladder[0]).vram < emptiest.vram):
            return below
    if not safe:
        return None
    failing = next((rung for rung in tried if rung.vram > safe[-1].vram), None)
    planned = fullest_within(ladder, space.capacity)
    if not failing and planned and planned.vram > safe[-1].vram:
        return planned
    return middle(ladder, safe[-1], failing)


def _mark_overflows(results: TrialResults, tried: Sequence[Rung]) -> None:
    sound: list[tuple[Rung, TrialOutcome]] = []
    for rung in tried:
        trial = results.of(rung.change)[0]
        if sound and not trial.fault:
            trial.fault = _overflow(rung, trial.outcome, sound)
        if not trial.fault:
            sound.append((rung, trial.outcome))


def _overflow(
    rung: Rung, outcome: TrialOutcome, emptier: Sequence[tuple[Rung, TrialOutcome]]
) -> str | None:
    if outcome.prefill_tps * COLLAPSE < max(each.prefill_tps for _, each in emptier):
        return "prompt speed collapsed"
    below, its_outcome = emptier[-1]
    if outcome.vram_used and its_outcome.vram_used:
        planned = rung.vram - below.vram
        lag = planned - (outcome.vram_used - its_outcome.vram_used)
        if lag > max(_LAG_BYTES, _LAG_SHARE * planned):
            return "used VRAM stopped growing"
    return None


def _with_headroom(results: TrialResults, ladder: Sequence[Rung], fullest: Rung) -> Rung:
    """The emptiest that is as fast: by measurement where that is fine enough, else by estimate."""
    doubt = 2 * 2**0.5 * results.noise

    def is_on_the_plateau(rung: Rung) -> bool:
        return rung.token_seconds / fullest.token_seconds - 1 <= min(_PLATEAU, doubt)

    def is_as_fast(rung: Rung) -> bool:
        by_estimate = is_on_the_plateau(rung)
        if not results.works(rung.change):
            return by_estimate and not results.of(rung.change) and results.affords(1)
        fuller = [fullest, *(r for r in ladder if r.vram > rung.vram and results.works(r.change))]
        loss = fmean(results.costs(rung.change)) - min(
            fmean(results.costs(r.change)) for r in fuller
        )
        return loss + 1.5 * doubt <= _PLATEAU or (by_estimate and loss <= doubt)

    def emptiest() -> Rung:
        return next((r for r in ladder if r.vram < fullest.vram and is_as_fast(r)), fullest)

    if not is_on_the_plateau(emptiest()):
        results.verify(fullest.change)
        if not results.works(fullest.change):
            return fullest
    chosen = emptiest()
    if not results.of(chosen.change):
        results.run(chosen.change)
    return chosen if results.works(chosen.change) and is_as_fast(chosen) else fullest

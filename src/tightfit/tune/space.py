"""What is worth trying for a model on this machine."""

from collections.abc import Iterator, Sequence
from typing import Any

from tightfit.families import family_of
from tightfit.machine.cgroup import read_limits
from tightfit.machine.cores import usable_cores
from tightfit.plan.defaults import pinned_names
from tightfit.plan.plan import Plan
from tightfit.runtime.profiles.candidates import (
    GPU_CACHE,
    MARGIN,
    POOL_SHARE,
    Candidates,
    vram_left,
    vram_used,
)
from tightfit.tune.trial import Axis, Candidate, Rung, Space
from tightfit.units import MiB

_BEYOND_THE_PLAN = 0.2  # of the card, for an estimate that is too high
_FINEST_STEP = 0.01
_ROOMY = 0.8
_UBATCHES = (128, 256, 512, 1024, 2048, 4096)
_READERS = (2, 4, 8, 16, 32)
_MOST_DRAFTS = 4
_CPU_SHARES = (0.95, 0.5, 0.0)  # the engine's own tuner tries these
# The settings that a pin must not name for a candidate's key to be tried.
_SETS = {POOL_SHARE: {"expert_cache"}, GPU_CACHE: {"gpu_expert_cache", "cpu_moe_layers"}}


def space_of(candidates: Candidates, prompt_tokens: int) -> Space:
    """Trials read prompts of `prompt_tokens`."""
    start, pinned = candidates.start, pinned_names(candidates.goal)

    def allows(candidate: Candidate, best: Candidate) -> bool:
        ours, theirs = candidates.plan(candidate), candidates.plan(best)
        if not (ours and theirs) or any(_SETS.get(name, {name}) & pinned for name in candidate):
            return False
        batches = ours.settings.ubatch, theirs.settings.ubatch
        is_alike = batches[0] == batches[1] and "op_offload" not in candidate.keys() - best.keys()
        is_felt = is_alike or max(batches) <= prompt_tokens
        is_idle = ours.settings.gpu_cache_cpu_share and not ours.settings.gpu_expert_cache
        return is_felt and not is_idle and ours.settings != theirs.settings

    capacity = sum(tier.capacity for tier in start.budget.gpus)
    first = _rung({}, start)
    is_whole = not (start.settings.cpu_moe_layers or start.concessions)
    roomy = is_whole and first.vram <= _ROOMY * capacity
    ladder = _ladder(candidates, first, capacity) if candidates.places and not roomy else []
    return Space(first, ladder, capacity, list(_axes(candidates)), allows)


def _rung(change: Candidate, plan: Plan) -> Rung:
    seconds = 1 / plan.speed.at_start if plan.speed else 1
    return Rung(change, vram_used(plan), seconds)


def _ladder(candidates: Candidates, start: Rung, capacity: int) -> list[Rung]:
    """Each placement that the planner would choose with more or less VRAM than it counts on."""
    gpus = candidates.start.machine.gpus
    step = max(int(_FINEST_STEP * capacity) // len(gpus), 16 * MiB)
    rungs, margin = {}, -int(_BEYOND_THE_PLAN * min(gpu.vram for gpu in gpus))
    while (plan := candidates.plan({MARGIN: margin})) and vram_used(plan):
        rung = _rung({MARGIN: margin}, plan)
        rungs[rung.vram] = rung
        margin = max(margin + step, vram_left(plan) + 1)
    if len(rungs) < 2:  # pins leave no choice
        return []
    return sorted((rungs | {start.vram: start}).values(), key=lambda rung: rung.vram)


def _axes(candidates: Candidates) -> Iterator[Axis]:
    """Those that gain most come first, in case the time runs out."""
    plan, engine = candidates.start, candidates.survey.description.capabilities
    settings, family = plan.settings, family_of(plan)
    draft_types = family.strategy().draft_types(candidates.survey)
    has_mtp, has_ngram = "draft-mtp" in draft_types, "ngram-mod" in draft_types
    off, ngram = ({"spec_type": kind, "draft_tokens": 0} for kind in ("none", "ngram-mod"))
    counts = _around("draft_tokens", settings.draft_tokens, range(1, _MOST_DRAFTS + 1))
    mtp = [[{"spec_type": "draft-mtp", **step} for step in path] for path in counts if has_mtp]
    if settings.draft_tokens:
        yield Axis("speculation", [[off], *mtp])
    if family.uses_cpu:
        yield Axis("threads", _thread_paths(settings.threads))
    if candidates.places and engine.gpu_expert_cache and settings.cpu_moe_layers:
        yield Axis("GPU expert cache", _gpu_cache_paths(candidates))
    if family.uses_cpu and not settings.paged:
        yield Axis("repacking", [[{"repack": not settings.repack}]])
    if (
        candidates.places
        and settings.op_offload
        and (settings.cpu_moe_layers or settings.cpu_ffn_layers)
    ):
        yield Axis("offloading", [[{"op_offload": False}]])
    yield Axis("ubatch", _around("ubatch", settings.ubatch, _UBATCHES))
    if settings.paged:
        readers = _around("pager_readers", settings.pager_readers, _READERS)
        yield Axis("pager", [*readers, [{POOL_SHARE: 0.8}]])
    yield Axis("speculation", [*([] if settings.draft_tokens else mtp), [ngram] * has_ngram])


def _around(name: str, value: int, values: Sequence[int]) -> list[list[dict[str, Any]]]:
    above = [{name: each} for each in values if each > value]
    return [above, [{name: each} for each in reversed(values) if each < value]]


def _gpu_cache_paths(candidates: Candidates) -> list[list[dict[str, Any]]]:
    """Each share is a path of its own, since a cache may lose with one and win with another."""
    engine, paths = candidates.survey.description.capabilities, []
    if (
        candidates.start.settings.gpu_expert_cache
        and "gpu_expert_cache" not in candidates.goal.pinned
    ):
        paths.append([{GPU_CACHE: False}])
    cached = {} if "gpu_expert_cache" in candidates.goal.pinned else {GPU_CACHE: True}
    if not engine.gpu_cache_cpu_share or "gpu_cache_cpu_share" in candidates.goal.pinned:
        return [*paths, [cached]]
    return [*paths, *([cached | {"gpu_cache_cpu_share": share}] for share in _CPU_SHARES)]


def _thread_paths(cores: int) -> list[list[dict[str, Any]]]:
    """Decoding is bound by memory, and prompts by arithmetic, which slower threads can help."""
    fewer = sorted({cores * 3 // 4, cores // 2, cores // 4} - {0}, reverse=True)
    paths = [[{"threads": count, "batch_threads": cores} for count in fewer]]
    usable = usable_cores(read_limits().cpus)
    if usable.performance == cores < usable.logical:
        for_prompts = sorted({usable.physical, usable.logical} - {cores})
        decoding = usable.physical if usable.physical > cores else (cores + usable.logical) // 2
        paths += [[{"batch_threads": count} for count in for_prompts], [{"threads": decoding}]]
    return paths

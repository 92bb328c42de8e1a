"""What to try next when NInfer fails to start. Its errors say how much memory it lacked."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tightfit.engine.failures import EngineFailure
from tightfit.ninfer.concessions import steps_between
from tightfit.ninfer.failures import Shortfall, read_shortfall
from tightfit.plan.plan import Plan
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.shortage import MOST_REPLANS
from tightfit.units import MiB

_DRIFT = 32 * MiB  # left over for each earlier failure, since the desktop's use is moving
_FIRST_GUESS = 256 * MiB  # at what was lacking, where the error has no figures; then doubled


def recover(
    attempt: Attempt, failure: EngineFailure, log: Sequence[str], say: Callable[[str], None]
) -> Attempt:
    """Raises `failure` if no way out is left."""
    goal, plan = attempt.goal, attempt.plan
    if failure.code == "cuda-graphs" and "cuda_graphs" not in goal.pinned:
        say("NInfer's CUDA graphs took more memory than it allows them. Running without them.")
        goal = replace(goal, pinned={**goal.pinned, "cuda_graphs": False})
        return replace(attempt, goal=goal, plan=attempt.survey.plan(goal))
    if failure.code != "out-of-vram" or attempt.replans >= MOST_REPLANS:
        raise failure

    shortfall = read_shortfall(failure.evidence)
    missing = _missing(plan, shortfall) if shortfall else _FIRST_GUESS * 2**attempt.replans
    ceiling = plan.budget.gpus[0].used - missing - _DRIFT * attempt.replans
    goal = replace(goal, ceilings={**goal.ceilings, plan.machine.gpus[0].device: max(ceiling, 0)})
    smaller, mebibytes = attempt.survey.plan(goal), -(-missing // MiB)
    cause = _cause(plan, shortfall, mebibytes) if shortfall else "The GPU ran out of memory."
    if smaller.problem:
        raise EngineFailure(failure.code, f"{cause}\n{smaller.problem}", failure.evidence)
    phrases = _given_up(plan, smaller)
    kept = {1: "avoid that", 2: "keep both"}.get(len(phrases), "keep them all")
    way_back = f" Freeing {mebibytes:,} MiB would {kept}." if shortfall else ""
    listed = " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))
    say(f"{cause}\nRunning {listed} instead.{way_back}")
    return replace(attempt, goal=goal, plan=smaller, replans=attempt.replans + 1)


def _missing(plan: Plan, shortfall: Shortfall) -> int:
    """From the engine's own figures, which so also correct the estimate."""
    still_to_come = plan.budget.reservation if shortfall.for_weights else 0
    return max(shortfall.needed + (still_to_come or 0) - shortfall.available, 1)


def _cause(plan: Plan, shortfall: Shortfall, missing_mebibytes: int) -> str:
    needed, available = (
        f"{size / MiB:,.0f} MiB" for size in (shortfall.needed, shortfall.available)
    )
    if shortfall.for_weights:
        return f"The weights need {needed} of VRAM, and only {available} are free."
    return (
        f"{plan.settings.context:,} tokens need {missing_mebibytes:,} MiB more VRAM than the "
        f"{available} left after the weights."
    )


def _given_up(before: Plan, after: Plan) -> list[str]:
    phrases = [step.phrase for step in steps_between(before.settings, after.settings)]
    if after.settings.context < before.settings.context:
        phrases.append(f"with a context of {after.settings.context:,} tokens")
    return phrases or ["with other settings"]

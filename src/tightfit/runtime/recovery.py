"""What to try next when an engine fails to start."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tightfit.engine.catalogue import official_builds
from tightfit.engine.failures import EngineFailure
from tightfit.goal import Goal
from tightfit.plan.caches import block_values
from tightfit.plan.defaults import pinned_names
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.shortage import with_less_memory, with_smaller_pool
from tightfit.runtime.survey import survey

NO_ROTATION = "LLAMA_ATTN_ROT_DISABLE"
_UNEXPLAINED = ("engine-aborted", "gpu-fault", "device-lost", "unknown")
_FAILURES_OF_DRAFTS = (*_UNEXPLAINED, "no-mtp-block", "bad-model-file", "engine-too-old")
_DRAFTING_BEGUN = re.compile(r"creating MTP draft context|loading draft model")


def recover(
    attempt: Attempt, failure: EngineFailure, log: Sequence[str], say: Callable[[str], None]
) -> Attempt:
    """Each way out is taken a bounded number of times. Raises `failure` if none is left."""
    settings = attempt.plan.settings
    if shrunk := with_smaller_pool(attempt, failure, say):
        return shrunk
    if failure.code == "pager-unavailable" and settings.needs_library:
        mapped = attempt.survey.without_library(failure.evidence.split(": ", 2)[2])
        return replace(attempt, survey=mapped, plan=mapped.plan(attempt.goal))
    if failure.code == "engine-too-old" and (newer := _on_official_build(attempt)):
        names = attempt.survey.driver.name, newer.survey.driver.name
        say("The model is newer than the {} engine. Starting it on {}.".format(*names))
        return newer
    may_be_drafts = bool(settings.draft_tokens) and failure.code in _FAILURES_OF_DRAFTS
    if may_be_drafts and _blames_drafts(failure, log):
        return _without_drafts(attempt, failure, say)
    quantised = max(block_values(settings.kv_k), block_values(settings.kv_v)) > 1
    if failure.code == "engine-aborted" and quantised and not attempt.environment:
        say(
            "The engine aborted, as it does on some models when it rotates a quantised KV cache. "
            "Starting it without the rotation, which is a little less precise."
        )
        return replace(attempt, environment={NO_ROTATION: "1"})
    if may_be_drafts and failure.code in _UNEXPLAINED and not _pins_drafts(attempt.goal):
        return _without_drafts(attempt, failure, say)
    return with_less_memory(attempt, failure, log, say)


def _blames_drafts(failure: EngineFailure, log: Sequence[str]) -> bool:
    """The engine turns to the drafts once the model itself has loaded."""
    named = re.search(r"\bMTP [a-z]|\.nextn\.", failure.evidence)  # not in a file's name
    return bool(named) or any(map(_DRAFTING_BEGUN.search, log))


def _pins_drafts(goal: Goal) -> bool:
    return "spec_type" in pinned_names(goal)


def _without_drafts(
    attempt: Attempt, failure: EngineFailure, say: Callable[[str], None]
) -> Attempt:
    said = f" It said: {failure.evidence[:400]}" if failure.evidence else ""
    if draft := attempt.plan.settings.draft_model:
        message = f"The engine cannot draft with {draft}.{said}\nLeave out -md, or name another."
        raise EngineFailure("bad-model-file", message, failure.evidence) from failure
    if _pins_drafts(attempt.goal):
        raise EngineFailure(
            "no-mtp-block",
            f"The engine cannot start with this model's MTP drafts.{said}\n"
            "Leave out --spec-type and --spec-draft-n-max to run without them, or use a newer "
            "engine.",
            failure.evidence,
        ) from failure
    say(
        f"The engine did not start with MTP drafts.{said}\n"
        "Starting it without them, which may decode more slowly. Give `--spec-type none` to "
        "skip the first attempt."
    )
    goal = replace(attempt.goal, pinned={**attempt.goal.pinned, "spec_type": "none"})
    # If the cache's rotation was given up, that was in vain.
    return replace(attempt, goal=goal, plan=attempt.survey.plan(goal), environment={})


def _on_official_build(attempt: Attempt) -> Attempt | None:
    """Moves to the release that was installed last, where another engine won by its GPU."""
    before, name = attempt.survey, next(iter(official_builds()), None)
    if before.setup.engine or name in (None, before.driver.name):
        return None
    fresh = survey(before.model, attempt.goal, replace(before.setup, engine=name))
    return replace(attempt, survey=fresh, plan=fresh.plan(attempt.goal))

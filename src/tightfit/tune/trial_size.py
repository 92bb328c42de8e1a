"""Size the trials to the machine and the time, and run one on a live engine."""

import time
from dataclasses import dataclass
from statistics import fmean, harmonic_mean, stdev

from tightfit.errors import EngineError
from tightfit.measure.runner import WARM_UP_REPETITION, WorkloadRunner
from tightfit.measure.workload import PROMPTS, Workload
from tightfit.plan.turn import Mix
from tightfit.tune.trial import TrialOutcome

TRIALS_AIMED_AT = 24
_PROMPT_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
_SHORTEST_ANSWER, _LONGEST_ANSWER = 12, 128


@dataclass(frozen=True)
class TrialSize:
    """A trial reads one prompt from the corpus, and answers each of the short suite's three."""

    prompt: int = 256
    answer: int = 32


def warm_up(runner: WorkloadRunner) -> None:
    runner.run(Workload(32, 4), WARM_UP_REPETITION)


def choose_trial_size(runner: WorkloadRunner, mix: Mix, trial_seconds: float) -> TrialSize:
    """About half of a trial goes to its prompt, and half to its answers."""
    room = (runner.target.context or 0) // 2
    sizes = [size for size in _PROMPT_SIZES if size <= min(mix.prompt, room)] or [max(room, 1)]
    warm_up(runner)
    for size in sizes[::2]:  # a GPU shows its speed only on a long prompt
        started = time.monotonic()
        sample = runner.run(Workload(size, _SHORTEST_ANSWER), 0)
        if time.monotonic() - started > trial_seconds / 12:
            break
    affordable = (sample.prefill_tps or 0) * trial_seconds * 0.6
    answer = round((sample.decode_tps or 0) * trial_seconds / 2 / len(PROMPTS))
    return TrialSize(
        max([sizes[0], *(size for size in sizes if size <= affordable)]),
        min(max(answer, _SHORTEST_ANSWER), _LONGEST_ANSWER),
    )


def measure(runner: WorkloadRunner, trial_size: TrialSize) -> TrialOutcome:
    """Every trial has the same text and seeds."""
    warm_up(runner)
    prefill = runner.run(Workload(trial_size.prompt, 0), 0).prefill_tps
    answers = [runner.run(Workload(0, trial_size.answer, 0, name), 0) for name in PROMPTS]
    if not (speeds := [sample.decode_tps for sample in answers if sample.decode_tps]):
        # A model without a chat template, which may end every answer at once.
        speeds = [runner.run(Workload(0, trial_size.answer), 0).decode_tps or 0]
    if not (prefill and all(speeds)):
        raise EngineError("The engine gave no timings.")
    # With drafts the answers differ by their text, and that is no noise.
    is_noise = len(speeds) > 1 and not any(sample.drafted_tokens for sample in answers)
    return TrialOutcome(
        prefill, harmonic_mean(speeds), stdev(speeds) / fmean(speeds) if is_noise else None
    )

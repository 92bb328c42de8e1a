"""Recommend one of a model's quantisations from their plans. docs/choosing.md states the rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tightfit.model.precision import Quantisation
from tightfit.plan.plan import Plan, Speed
from tightfit.plan.turn import MIXES, USUAL_MIX

# Paces, in tokens a second of an answer. Ten tokens of a prompt count as one.
_FAST, _COMFORTABLE, _SLOW, _VERY_SLOW = 40, 20, 10, 5
_PROMPT_TOKENS_FOR_ONE = 10
# How much longer a turn may take for a better file. Beyond 4 bits, more bits gain less.
_TOLERANCE, _TOLERANCE_BEYOND_4_BITS = 1.15, 1.05
# A grade, the pace below which it is considered, and the gain and the pace that it must bring.
_STEPS_DOWN = ((3, _COMFORTABLE, 1.5, 0), (2, _SLOW, 3, _COMFORTABLE))
_LEAST_CONTEXT = 8192


@dataclass(frozen=True)
class Contender:
    file: Quantisation
    plan: Plan

    @property
    def name(self) -> str:
        return self.file.spec.quant

    @property
    def fits(self) -> bool:
        return self.plan.fits and not self.plan.is_forced

    @property
    def given_up(self) -> set[str]:
        return {concession.code for concession in self.plan.concessions}


@dataclass(frozen=True)
class Recommendation:
    file: Quantisation | None
    reason: str


def recommend(planned: Sequence[Contender]) -> Recommendation:
    """Choose among files of one model, planned for one machine and one goal."""
    fitting = [each for each in planned if each.fits]
    if not fitting:
        return Recommendation(None, _why_none(planned))
    roomy = [each for each in fitting if not _is_cramped(each)]
    race = _Race(roomy or fitting)
    chosen, passed_over = race.winner()
    reasons = (
        _placement(chosen),
        race.why_coarser(chosen, passed_over) if passed_over else _finer(race, chosen, planned),
        race.why_not_coarser(chosen),
        _warning(race, chosen),
    )
    return Recommendation(chosen.file, " ".join(filter(None, reasons)))


class _Race:
    """The files that fit, timed at one depth, since their plans' contexts may differ."""

    def __init__(self, files: Sequence[Contender]) -> None:
        self.files = files
        self._depth = min(each.plan.settings.context for each in files) / 2

    def pace(self, contender: Contender) -> float:
        plan = contender.plan
        if not (plan.speed and plan.prefill):  # a model that only embeds
            return math.inf
        mix, filled = MIXES[plan.mix or USUAL_MIX], self._depth / plan.settings.context
        seconds = mix.prompt * _seconds(plan.prefill, filled)
        seconds += mix.answer * _seconds(plan.speed, filled)
        return (mix.answer + mix.prompt / _PROMPT_TOKENS_FOR_ONE) / seconds

    def winner(self) -> tuple[Contender, Contender | None]:
        """Return it, and the better file that was too slow, if there is one."""
        least = min(4, max(each.file.grade for each in self.files))
        good = [each for each in self.files if each.file.grade >= least]
        chosen = self._best([each for each in good if each.file.grade <= 8] or good)
        passed_over = None
        for grade, wanted, gain, reached in _STEPS_DOWN:
            needed = max(gain * self.pace(chosen), reached)
            faster = [e for e in self.files if e.file.grade == grade and self.pace(e) >= needed]
            if faster and self.pace(chosen) < wanted and grade < chosen.file.grade:
                chosen, passed_over = self._best(faster), chosen
        return chosen, passed_over

    def _best(self, files: Sequence[Contender]) -> Contender:
        """Return the best file that runs about as well as the fastest."""
        fastest = max(files, key=lambda each: (self.pace(each), -each.file.size))
        good = (e for e in files if self._keeps_up(e, fastest) and not _further_loss(e, fastest))
        return max(good, key=lambda each: each.file.quality)

    def _keeps_up(self, ours: Contender, theirs: Contender) -> bool:
        tolerance = _TOLERANCE if ours.file.grade <= 4 else _TOLERANCE_BEYOND_4_BITS
        enough = _FAST if ours.file.grade >= 4 else _COMFORTABLE
        return self.pace(ours) >= min(self.pace(theirs) / tolerance, enough)

    def why_coarser(self, chosen: Contender, passed_over: Contender) -> str:
        return (
            f"{self._slower(passed_over, chosen)}, "
            f"so {chosen.file.grade} bits are worth their loss in quality."
        )

    def why_not(self, finer: Contender, chosen: Contender) -> str:
        loss = _further_loss(finer, chosen)
        if loss and self.pace(finer) * _TOLERANCE >= min(self.pace(chosen), _FAST):
            return f"{finer.name} would {loss}."
        if self.pace(finer) * 1.01 >= self.pace(chosen):
            return ""
        gain = ", for a small gain in quality" if chosen.file.grade >= 4 else ""
        return f"{self._slower(finer, chosen)}{gain}."

    def why_not_coarser(self, chosen: Contender) -> str:
        coarser = [each for each in self.files if each.file.grade < chosen.file.grade]
        if not coarser:
            return ""
        if self.pace(chosen) >= _COMFORTABLE:
            return "It is fast enough, so fewer bits are not worth their loss in quality."
        below = max(coarser, key=lambda each: each.file.quality)
        if (gain := self.pace(below) / self.pace(chosen)) < 1.05:
            return f"{below.name} has less quality, and is no faster."
        return f"{below.name} is {gain:.1f} times as fast, which is not worth its loss in quality."

    def _slower(self, slower: Contender, faster: Contender) -> str:
        ratio = self.pace(faster) / self.pace(slower)
        longer = f"{ratio:.1f} times as long" if ratio >= 2 else f"{ratio - 1:.0%} longer"
        return f"A turn with {slower.name} would take {longer}"


def _seconds(speed: Speed, filled: float) -> float:
    """Return a token's time, which grows evenly as the context fills."""
    return (1 - filled) / speed.at_start + filled / speed.at_full_context


def _is_cramped(contender: Contender) -> bool:
    return "context" in contender.given_up and contender.plan.settings.context < _LEAST_CONTEXT


def _further_loss(ours: Contender, theirs: Contender) -> str | None:
    """Say what a plan gives up that finer weights would not make up for."""
    settings, other = ours.plan.settings, theirs.plan.settings
    if "context" in ours.given_up and settings.context < other.context:
        return f"leave room for only {settings.context:,} tokens"
    if settings.kv_k == "q4_0" != other.kv_k and theirs.file.grade >= 4:
        return "leave room only for a q4_0 KV cache"
    if "vision" in ours.given_up - theirs.given_up:
        return "leave no room for vision"
    if theirs.plan.budget.fits and not ours.plan.budget.fits:
        return "take more memory than is safe"
    return None


def _placement(chosen: Contender) -> str:
    plan, bits = chosen.plan, f"{chosen.file.bits:.1f} bits a weight"
    context = f"{plan.settings.context:,} tokens of context"
    if plan.budget.experts_on_disk:
        where = "reads its rarer experts from disk"
    elif not any(tier.weights for tier in plan.budget.gpus):
        where = "fits in RAM"
    elif "dense-on-cpu" in chosen.given_up or plan.settings.cpu_ffn_layers:
        where = "leaves some dense weights to the CPU"
    elif plan.settings.cpu_moe_layers:
        where = "leaves only experts in RAM, of which a token needs few"
    else:
        where = "fits the card"
    return f"It has {bits}, and with {context} it {where}."


def _finer(race: _Race, chosen: Contender, planned: Sequence[Contender]) -> str:
    """Say why the next better grade lost, or else the next better file."""
    if chosen.file.grade == 8:
        return "More than 8 bits would bring no quality that you could notice."
    better = [each for each in planned if each.file.quality > chosen.file.quality]
    better = [each for each in better if each.file.grade > chosen.file.grade] or better
    if not (finer := min(better, key=lambda each: each.file.size, default=None)):
        return "Nothing more precise is on offer."
    if not finer.fits:
        return f"{finer.name} does not fit."
    if _is_cramped(finer):
        return f"{finer.name} leaves room for only {finer.plan.settings.context:,} tokens."
    if finer.file.grade > 8 and chosen.file.grade >= 4:
        return f"{finer.name} is not quantised, and takes far more memory for a small gain."
    return race.why_not(finer, chosen)


def _warning(race: _Race, chosen: Contender) -> str:
    if chosen.file.grade <= 2:
        return "So few bits harm a model badly: a smaller model at 4 bits may well answer better."
    if race.pace(chosen) >= _VERY_SLOW:
        return ""
    other = "" if chosen.file.model and chosen.file.model.has_experts else ", or a MoE model,"
    return f"Even so it is slow. A smaller model{other} would suit this machine better."


def _why_none(planned: Sequence[Contender]) -> str:
    longest = max(planned, key=lambda each: (each.plan.longest_context, each.file.quality))
    if not (tokens := longest.plan.longest_context):
        return "None of them fits, even with a short context. Choose a smaller model."
    return f"None of them fits with these flags. {longest.name} holds at most {tokens:,} tokens."

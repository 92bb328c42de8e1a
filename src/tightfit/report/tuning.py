"""A run of `tune`: its trials as they come, and what came of them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import click
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tightfit.report.results import number
from tightfit.runtime.profiles.profile import Profile
from tightfit.settings import KNOBS, spell
from tightfit.tune.pairs import FEWEST_PAIRS, PairedRun
from tightfit.tune.results import Trial
from tightfit.tune.search import Winner
from tightfit.tune.session import Tuning
from tightfit.tune.trial import Candidate
from tightfit.units import format_size

_BAR = 28
_HEAD = ("", "stage", "settings", "prompt t/s", "output t/s", "turn s", "")
_UNITS = ("t/s prompt", "t/s output", "s a turn")


def changes(tuning: Tuning, candidate: Candidate) -> str:
    """As flags, against the plan."""
    start, plan = tuning.candidates.start.settings, tuning.candidates.plan(candidate)
    if not plan:
        return "(does not fit)"
    pins, words = tuning.candidates.pins(candidate), []
    for name, knob in KNOBS.items():
        if name not in pins or (value := pins[name]) == getattr(start, name):
            continue
        if name == "draft_tokens" and not value:  # --spec-type says it
            continue
        if isinstance(value, bool):
            words.append(knob.switch(value))
        else:
            words.append(f"{knob.flags[0]} {spell(name, value)}")
    return " ".join(words) or "the plan"


def _row(tuning: Tuning, place: int, trial: Trial) -> list[str]:
    outcome = trial.outcome
    speeds = [number(each) if each else "" for each in (outcome.prefill_tps, outcome.decode_tps)]
    is_timed = not (trial.deep or outcome.failure)
    turn = number(tuning.results.mix.seconds(outcome)) if is_timed else ""
    note = trial.fault or (f"at {outcome.depth:,} tokens" if trial.deep else "")
    note += " (stretched)" * outcome.stretched
    return [str(place), trial.stage, changes(tuning, trial.candidate), *speeds, turn, note]


class _Board:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning, self._rows, self._now, self._printed = tuning, list[list[str]](), "", 0
        self.console = Console(stderr=True)

    def update(self, candidate: Candidate | None = None, depth: int | None = None) -> None:
        """From the search's thread, so that the drawing one reads only finished text."""
        tuning = self._tuning
        self._rows = [_row(tuning, *each) for each in enumerate(tuning.results.trials, 1)]
        if candidate is not None:
            how = "stretched" if tuning.trial_runner.is_stretching else "filled"
            filled = f", {how} to {depth:,}" if depth else ""
            self._now = f"Trying {changes(tuning, candidate)}{filled}."
        if not self.console.is_terminal:
            for row in self._rows[self._printed :]:
                figures = (
                    f"{cell} {unit}" for cell, unit in zip(row[3:6], _UNITS, strict=True) if cell
                )
                words = ", ".join(filter(None, (*figures, row[6])))
                click.echo(f"Trial {row[0]}, {row[2]}: {words} ({self._time_left()})", err=True)
            self._printed = len(self._rows)

    def notice(self, message: str) -> None:
        self.console.print(Text(message), soft_wrap=True)

    def __rich__(self) -> Table:
        caption = Text(f"{self._now} {self._time_left()}. Ctrl-C keeps the trials so far.")
        table = Table(box=None, caption=caption, caption_justify="left", header_style="dim")
        for index, title in enumerate(_HEAD):
            table.add_column(title, justify="right" if index in (0, 3, 4, 5) else "left")
        for row in self._rows[-max(self.console.height - 6, 3) :]:
            table.add_row(*map(Text, row))
        return table

    def _time_left(self) -> str:
        minutes, seconds = divmod(round(max(self._tuning.deadline - time.monotonic(), 0)), 60)
        return f"{minutes}:{seconds:02} left"


@contextmanager
def showing_trials(tuning: Tuning) -> Iterator[None]:
    """A live table on a terminal, and a line for each trial anywhere else."""
    board = _Board(tuning)
    tuning.trial_runner.on_start, tuning.trial_runner.on_notice = board.update, board.notice
    if board.console.is_terminal:
        with Live(board, console=board.console, refresh_per_second=1, transient=True):
            yield
    else:
        yield
        board.update()


def summary(tuning: Tuning, winner: Winner, profile: Profile) -> Iterator[str]:
    yield from _chart(tuning, winner)
    mix, trial_size = tuning.results.mix, tuning.trial_runner.trial_size
    yield f"\n{'':<8}{'prompt t/s':>12}{'output t/s':>12}{'turn s':>10}{'trials':>8}"
    for name, figures in (("Before", profile.before), ("After", profile.after)):
        if figures:
            prefill, decode, turn = map(number, list(asdict(figures).values())[:3])
            yield f"{name:<8}{prefill:>12}{decode:>12}{turn:>10}{figures.trials:>8}"
        else:
            yield f"{name:<8}{'failed' if name == 'Before' else 'not timed':>12}"
    yield (
        f"\nA turn of {profile.mix} is {mix.prompt:,} tokens read and {mix.answer:,} written, "
        f"reckoned from trials of {trial_size.prompt:,} and 3 x {trial_size.answer}. "
        f"The noise was {profile.noise:.0%}."
    )
    yield from _verdict(tuning, winner, profile)
    context = tuning.candidates.start.settings.context
    more = "" if tuning.is_full(profile.filled_to) else " --fill goes to the end."
    if profile.stretched_to:
        more = " That repeats a short prompt's state; --fill really fills the context."
    yield f"Confirmed: {profile.confirmed}, with a context of {context:,} tokens.{more}"


def _verdict(tuning: Tuning, winner: Winner, profile: Profile) -> Iterator[str]:
    """Says what was given up and what was chosen, with a gain only where one was confirmed."""
    for run in winner.paired_runs:
        if run.challenger != winner.candidate:
            reason = _why_given_up(tuning, run)
            yield f"Not kept: {changes(tuning, run.challenger)}. It seemed faster, but {reason}."
    chosen, own = changes(tuning, winner.candidate), winner.paired_run
    if profile.gain and own:
        yield f"Chosen: {chosen}, at {profile.gain:.2f} times the speed in {_pairs(own)}."
    elif winner.candidate:
        reason = "it leaves VRAM to spare" if profile.before else "the plan's settings failed"
        if any(trial.deep and trial.fault for trial in tuning.results.trials):
            reason = "other settings failed at depth"
        yield f"Chosen: {chosen}, because {reason}. No gain over the plan is confirmed."
    elif winner.paired_runs:
        yield "No gain was confirmed, so the plan's settings stay."
    elif tuning.results.ran_short and not any(trial.candidate for trial in tuning.results.trials):
        yield "The time was too short to try and confirm a change. Give a longer --time."
    else:
        yield "No change gained more than the noise, so the plan's settings stay."


def _why_given_up(tuning: Tuning, run: PairedRun) -> str:
    if not tuning.results.works(run.challenger):
        return "it failed when it ran again"
    if run.confirms:
        return "it failed at depth"
    if len(run.ours) < FEWEST_PAIRS:
        return "too few fresh pairs of trials were finished to tell; give a longer --time"
    return f"{_pairs(run)} showed no gain beyond the noise"


def _pairs(run: PairedRun) -> str:
    return f"{len(run.ours)} fresh pairs of trials"


def _chart(tuning: Tuning, winner: Winner) -> Iterator[str]:
    """Placements by their VRAM, with the cliff; then the other trials in their order."""
    trials = list(enumerate(tuning.results.trials, 1))
    rows = {place: _row(tuning, place, trial) for place, trial in trials}
    turns = {p: tuning.results.mix.seconds(trial.outcome) for p, trial in trials if rows[p][5]}
    width = max(len(row[2]) for row in rows.values())

    def line(place: int, trial: Trial) -> str:
        _, _, settings, _, _, turn, note = rows[place]
        bar = "█" * max(round(_BAR * min(turns.values()) / turns[place]), 1) if turn else ""
        chosen = "chosen" if trial.candidate == winner.candidate and not note else ""
        colour = "red" if trial.fault else "green" if trial.candidate == winner.candidate else None
        figure = f"{turn:>7} s" if turn else " " * 9
        bar = click.style(f"{bar:<{_BAR}}", fg=colour)
        return f"{place:>3} {settings:<{width}} {bar}{figure}  {note or chosen}".rstrip()

    yield "Each trial's speed over a whole turn:"
    vram = {repr(rung.change): rung.vram for rung in tuning.space.ladder}
    placed = [each for each in trials if repr(each[1].candidate) in vram and not each[1].deep]
    placed.sort(key=lambda each: vram[repr(each[1].candidate)])
    safe = max((vram[repr(t.candidate)] for _, t in placed if not t.fault), default=0)
    marked = False
    for place, trial in placed:
        if (size := vram[repr(trial.candidate)]) > safe and not marked:
            marked, between = True, f"{format_size(safe)} and {format_size(size)}"
            yield f"    ── the cliff, between {between} of planned VRAM ──"
        yield line(place, trial)
    yield from (line(*each) for each in trials if each not in placed)


def tuning_json(tuning: Tuning, winner: Winner, profile: Profile) -> dict[str, Any]:
    trials = [
        {"stage": trial.stage, "changes": changes(tuning, trial.candidate), "deep": trial.deep}
        | asdict(trial.outcome)
        | {"failure": trial.fault}
        for trial in tuning.results.trials
    ]
    return asdict(profile) | {
        "flags": changes(tuning, winner.candidate) if winner.candidate else "",
        "confirmed": profile.confirmed,
        "pace": asdict(tuning.trial_runner.trial_size),
        "trials": trials,
    }

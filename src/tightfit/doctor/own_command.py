"""Judge a `tightfit` command by its own parser and its own plan."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from tightfit.doctor.environment import Environment, named_model, no_model
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ListenOptions, ParsedCommand
from tightfit.doctor.outcome import Outcome
from tightfit.doctor.places import is_here, resolve
from tightfit.doctor.rules import speed, starting
from tightfit.doctor.rules.case import Case
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, shown
from tightfit.doctor.secrets import quotable
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.model.model import Model
from tightfit.runtime.survey import allowed
from tightfit.settings import Settings

# From a command's words to the model that it names and its goal. It raises `BadInput`.
Parser = Callable[[Sequence[str]], tuple[str | None, Goal]]
_RULES = (starting.broken_continuation, speed.too_many_threads, speed.model_on_windows_drive)


def examine_own(
    invocation: Invocation,
    folder: Path,
    environment: Environment,
    given: Model | None,
    parse: Parser,
) -> tuple[Case, list[Finding]]:
    words, findings = _known_words(invocation.words)
    spec, goal, model = None, Goal(), None
    try:
        spec, goal = parse(words)
    except BadInput as error:
        message = f"tightfit refuses this command. {quotable(str(error))[:300]}"
        findings.append(
            Finding("bad-value", "error", message, f"See `tightfit {words[0]} --help`.")
        )
    is_parsed = all(each.severity != "error" for each in findings)
    spec = spec and resolve(spec, invocation, folder)
    launch = ParsedCommand(
        invocation, goal.pinned, {}, {}, ListenOptions(), spec, not is_here(spec or "")
    )
    outcome = Outcome(
        Settings(**{"context": 0, "threads": environment.machine.cores, **goal.pinned})
    )
    try:
        if is_parsed and (model := given or named_model(launch)):
            machine = allowed(environment.machine, goal)
            plan = family_of(model).strategy().plan(model, machine, goal, environment.engine)
            gpus = plan.machine.gpus[: len(plan.budget.gpus)]
            outcome = Outcome(plan.settings, None, plan.budget, gpus=gpus)
            findings += [_refusal("does-not-fit", plan.problem)] if plan.problem else []
        elif is_parsed:
            findings.append(no_model(launch))
    except BadInput as error:
        findings.append(_refusal("bad-value" if model else "bad-model-file", str(error)))
    case = Case(launch, environment.machine, model, outcome)
    return case, [*findings, *(finding for rule in _RULES for finding in rule(case))]


def _refusal(code: str, problem: str) -> Finding:
    message, _, fix = problem.partition("\n")
    return Finding(code, "error", message, " ".join(fix.split()) or "Correct the command.")


def _known_words(words: Sequence[str]) -> tuple[list[str], list[Finding]]:
    """Leave out what only running would tell, with its flag. MODEL stands for such a model."""
    known, findings = [words[0]], []
    for before, word in pairwise(words):
        if UNKNOWN not in word:
            known.append(word)
            continue
        flag = known.pop() if re.fullmatch(r"--?[a-z][\w-]*", before) else ""
        known += ["MODEL"] * (before is words[0])
        told = quotable(f"{flag} {shown(word)[:60]}".strip())
        message = f"Only running the script would tell {told}, so it counts as not given."
        findings.append(Finding("unresolved-value", "info", message, "Write the value out."))
    return known, findings

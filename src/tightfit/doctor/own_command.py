"""Judge a `tightfit` command by its own parser and its own plan."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tightfit.doctor.environment import Environment, named_model, no_model, with_named_files
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ListenOptions, ParsedCommand
from tightfit.doctor.outcome import Outcome
from tightfit.doctor.places import is_here, is_private, resolve
from tightfit.doctor.rules import speed, starting
from tightfit.doctor.rules.case import Case
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, shown
from tightfit.doctor.secrets import quotable
from tightfit.engine.known_flags import SPELLINGS
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.model.model import Model, load_projector
from tightfit.parsers import flag_in, is_scale, scaled_paths, write_adapters
from tightfit.runtime.survey import allowed
from tightfit.settings import KNOBS, Settings

_RULES = (starting.broken_continuation, speed.too_many_threads, speed.model_on_windows_drive)
_OF_A_DRAFT = [name for name in KNOBS if name.startswith(("draft_", "spec_"))]
_FILES = ("--mmproj", *(knob.flags[0] for knob in KNOBS.values() if knob.is_file))


class OwnRequest(NamedTuple):
    spec: str | None = None
    projector: Path | None = None
    goal: Goal = Goal()
    listen: ListenOptions = ListenOptions()


class Parser(NamedTuple):
    """The command line's own knowledge of its commands."""

    valued_flags: Callable[[str], Collection[str]]  # of the command with that name
    parse: Callable[[Sequence[str]], OwnRequest]  # it raises `BadInput`


def examine_own(
    invocation: Invocation,
    folder: Path,
    environment: Environment,
    given: Model | None,
    parser: Parser,
) -> tuple[Case, list[Finding]]:
    request, findings = _parsed(invocation, folder, parser)
    is_parsed = all(each.severity != "error" for each in findings)
    spec, goal, model = (
        request.spec and resolve(request.spec, invocation, folder),
        request.goal,
        None,
    )
    launch = ParsedCommand(
        invocation, goal.pinned, {}, {}, request.listen, spec, not is_here(spec or "")
    )
    outcome = Outcome(
        Settings(**{"context": 0, "threads": environment.machine.cores, **goal.pinned})
    )
    try:
        if is_parsed and (model := given or named_model(launch)):
            if request.projector:
                model = replace(model, projector=load_projector(request.projector))
            model, lacking = with_named_files(launch, model)
            if "draft_model" in goal.pinned and lacking:
                pins = {name: x for name, x in goal.pinned.items() if name not in _OF_A_DRAFT}
                goal = replace(goal, pinned=pins)
            machine = allowed(environment.machine, goal)
            plan = family_of(model).strategy().plan(model, machine, goal, environment.engine)
            gpus = plan.machine.gpus[: len(plan.budget.gpus)]
            outcome = Outcome(plan.settings, None, plan.budget, gpus=gpus)
            findings += lacking + ([_refusal("does-not-fit", plan.problem)] if plan.problem else [])
        elif is_parsed:
            findings.append(no_model(launch))
    except BadInput as error:
        findings.append(_refusal("bad-value" if model else "bad-model-file", str(error)))
    case = Case(launch, environment.machine, model, outcome)
    rules = (*_RULES, _refuses_to_listen)
    return case, [*findings, *(finding for rule in rules for finding in rule(case))]


def _refusal(code: str, problem: str) -> Finding:
    message, _, fix = problem.partition("\n")
    return Finding(code, "error", message, " ".join(fix.split()) or "Correct the command.")


def _refuses_to_listen(case: Case) -> Iterator[Finding]:
    listen = case.launch.listen
    has_key = listen.locked or case.launch.invocation.environment.get("TIGHTFIT_API_KEY")
    if listen.host and not (has_key or is_private(listen.host)):
        message = f"tightfit refuses to listen on {listen.host}, unless TIGHTFIT_API_KEY is set."
        yield Finding("open-to-network", "warning", message, "Give --api-key, or leave out --host.")


def _parsed(
    invocation: Invocation, folder: Path, parser: Parser
) -> tuple[OwnRequest, list[Finding]]:
    command, words, findings = invocation.words[0], list[str](), list[Finding]()
    for flag, values in _arguments(invocation.words[1:], parser.valued_flags(command)):
        kept = _as_it_is_here(flag, values, lambda path: resolve(path, invocation, folder))
        if isinstance(kept, Finding):
            findings.append(kept)
        else:
            words += kept
    try:
        return parser.parse([command, *words]), findings
    except BadInput as error:
        if any(each.code == "unresolved-value" for each in findings):
            with suppress(BadInput):  # one of those may have been the model
                return parser.parse([command, "MODEL", *words]), findings
        message = f"tightfit refuses this command. {quotable(str(error))[:300]}"
    fix = f"See `tightfit {command} --help`."
    return OwnRequest(), [*findings, Finding("bad-value", "error", message, fix)]


def _arguments(words: Sequence[str], valued: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with its values, and each other word as the value of no flag."""
    rest = deque(words)
    while rest:
        word = rest.popleft()
        flag, is_joined, value = word.partition("=")
        if not flag_in(word) or UNKNOWN in flag:
            yield "", [word]
            continue
        name, values = flag.replace("_", "-"), [value] if is_joined else []
        count = 1 if name in valued else SPELLINGS[name].values if name in SPELLINGS else 0
        while len(values) < count and rest and not flag_in(rest[0]):
            values.append(rest.popleft())
        if name == "--lora-scaled" and values and rest and is_scale(rest[0]):
            values[0] += f":{rest.popleft()}"
        yield (word, []) if is_joined and not count else (flag, values)


def _as_it_is_here(flag: str, values: list[str], find: Callable[[str], str]) -> list[str] | Finding:
    """Return an argument's words for the parser, or the reason why it is left out."""
    known = SPELLINGS.get(flag.replace("_", "-"))
    name, setting = (known.name, known.setting) if known else (flag, None)
    if values and name == "--hf-token":  # the parser would use it, and would read a key's file
        return []
    if values and (name == "--api-key-file" or (name == "--api-key" and UNKNOWN in values[0])):
        return ["--api-key", "KEY"]
    if UNKNOWN in flag + "".join(values):
        told = quotable(shown(" ".join([flag, *values]))[:80].strip())
        message = f"Only running the script would tell {told}, so it counts as not given."
        return Finding("unresolved-value", "info", message, "Write the value out.")
    paths: list[str] = []
    if values and setting == "adapters":
        with suppress(BadInput):  # which the parser reports
            pairs = tuple((find(path), scale) for path, scale in scaled_paths(values[0]))
            paths, values = [path for path, _ in pairs], [write_adapters(pairs)]
    elif values and name in _FILES:
        paths = values = [find(values[0])]
    elif values and setting == "draft_model":
        values = [find(values[0])]
    if lacking := next((path for path in paths if not is_here(path)), None):
        message = f"{shown(lacking)} is not here, so the command was checked without {flag}."
        return Finding("file-not-found", "info", message, "Check the path where the script runs.")
    return [flag, *values] if flag else values

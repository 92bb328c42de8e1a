"""From the text of a script or a log to a report."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tightfit.doctor.conditional import with_conditions
from tightfit.doctor.environment import Environment, model_of, with_named_files
from tightfit.doctor.finding import Finding, worst_first
from tightfit.doctor.llama_launch import keys_of
from tightfit.doctor.logs import before_the_log, errors_alone, log_findings
from tightfit.doctor.own_command import Parser, examine_own
from tightfit.doctor.rewrite import Rewrite, rewrite_command
from tightfit.doctor.rules.case import Case
from tightfit.doctor.scripts.forms import read_mentions, read_script
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation
from tightfit.doctor.secrets import named_keys, printable
from tightfit.errors import BadInput
from tightfit.families import Family, family_of
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.model.model import Model
from tightfit.units import MiB

_LARGEST_SCRIPT = MiB


@dataclass(frozen=True)
class Source:
    """A file that has been read, but not yet judged."""

    folder: Path
    invocations: tuple[Invocation, ...]
    logged: tuple[Finding, ...]
    keys: frozenset[str] = field(repr=False)  # to be kept out of all that is printed


@dataclass(frozen=True)
class Verdict:
    case: Case
    findings: tuple[Finding, ...]
    rewrite: Rewrite


def read_source(text: str, path: Path | None) -> Source:
    """`path` is None for standard input."""
    text = printable(text).replace(UNKNOWN, "")
    folder, ending = (path.absolute().parent, path.suffix) if path else (Path(), "")
    from_log = log_findings(text, ending)
    logged = from_log is not None
    if logged or len(text) > _LARGEST_SCRIPT:
        found = _beside_a_log(text, before_the_log(text, from_log or ()), str(folder))
    else:
        found = read_script(text, ending, str(folder))
    if not (found or logged):
        from_log = errors_alone(text, ending)
        logged = from_log is not None
    if not (found or logged):
        raise BadInput(
            f"{path or 'Standard input'} holds no command for llama-server or ninfer-serve, and "
            "is not the log of one. Give a launch script, a preset, or an engine's output."
        )
    every = [*found, *(variant.command for each in found for variant in each.variants)]
    keys = frozenset().union(*map(keys_of, every), named_keys(text) if logged else ())
    return Source(folder, tuple(found), worst_first(from_log or ()), keys)


def _beside_a_log(text: str, opening: str, folder: str) -> list[Invocation]:
    found: list[Invocation] = []
    with suppress(BadInput):  # it need not be a script
        script = read_script(opening[:_LARGEST_SCRIPT], "", folder)
        found = [each for each in script if each.words or each.environment]
    read = opening.count("\n") + 1 if found else 0
    logged = (each for each in read_mentions(text, folder) if each.line > read)
    # A server that restarts logs its command each time.
    return found + list({each.words: each for each in logged}.values())


def judge_all(
    source: Source,
    machine_file: Path | None,
    engine: str | None,
    given: Model | None,
    own_parser: Parser,
) -> list[Verdict]:
    """Judge each command for an engine of its own family."""
    if machine_file:
        read_machine(machine_file)  # a bad one is refused beside a log too

    @cache
    def environment(family: Family, own_engine: bool) -> Environment:
        return family.examiner().environment(machine_file, engine, own_engine)

    def verdict(invocation: Invocation) -> Verdict:
        where = environment(family_of(invocation), invocation.is_own)
        if not invocation.is_own:
            return judge(invocation, source.folder, where, given)

        def examined(own: Invocation) -> tuple[Case, list[Finding]]:
            return examine_own(own, source.folder, _capped(where, own), given, own_parser)

        case, findings = examined(invocation)
        findings = list(with_conditions(invocation, findings, lambda each: examined(each)[1]))
        as_it_is = Rewrite(case.launch.model, None, Goal(), case.launch.listen, ())
        return Verdict(case, _in_order(findings, invocation), as_it_is)

    return list(map(verdict, source.invocations))


def judge(
    invocation: Invocation,
    folder: Path,
    environment: Environment,
    given: Model | None,
    typed: Goal | None = None,
) -> Verdict:
    case, findings = _examined(invocation, folder, environment, given)

    def of_variant(variant: Invocation) -> list[Finding]:
        return _examined(variant, folder, environment, given)[1]

    findings = list(with_conditions(invocation, findings, of_variant))
    typed, environment = typed or Goal(), _capped(environment, invocation)
    typed = replace(typed, ram=typed.ram or invocation.memory_cap)
    ordered = _in_order(findings, invocation)
    return Verdict(case, ordered, rewrite_command(case, environment, ordered, typed))


def _examined(
    invocation: Invocation, folder: Path, environment: Environment, given: Model | None
) -> tuple[Case, list[Finding]]:
    examiner, environment = family_of(invocation).examiner(), _capped(environment, invocation)
    fork = examiner.fork_of(invocation)
    launch = examiner.read(fork.nearest if fork else invocation, folder, environment)
    model, lacking = model_of(launch, given)
    if model:
        model, unusable = with_named_files(launch, model)
        lacking += unusable
    case = Case(launch, environment.machine, model, examiner.outcome(launch, environment, model))
    by_rules = [finding for rule in examiner.rules for finding in rule(case)]
    findings = [*launch.findings, *by_rules, *lacking, *environment.findings]
    return (fork.as_written(case), list(fork.findings(findings))) if fork else (case, findings)


def _capped(environment: Environment, invocation: Invocation) -> Environment:
    available = min(
        environment.machine.ram_available, invocation.memory_cap or environment.machine.ram
    )
    return replace(environment, machine=replace(environment.machine, ram_available=available))


def _in_order(findings: list[Finding], invocation: Invocation) -> tuple[Finding, ...]:
    return worst_first(replace(each, line=each.line or invocation.line) for each in findings)

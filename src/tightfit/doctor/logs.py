"""Findings from an engine's log."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tightfit.doctor.examiner import Examiner
from tightfit.doctor.finding import Finding, Severity
from tightfit.doctor.log_line import LogLine
from tightfit.doctor.secrets import quotable
from tightfit.doctor.symptoms import SYMPTOMS
from tightfit.engine.failures import ABOUT_A_REQUEST, Signature
from tightfit.families import all_families

_SCRIPT_ENDINGS = (".sh", ".bat", ".cmd", ".ps1", ".ini", ".yaml", ".yml", ".service")
_LOG_ENDINGS = (".log", ".out", ".err")
# What an engine goes on to say after a failure with a more telling cause.
_AFTERMATH = {
    "out-of-ram": ("out-of-vram",),
    "bad-model-file": ("out-of-vram", "out-of-ram", "engine-too-old", "wrong-cuda-build"),
    "context-full": ("context-too-small",),
}
_ENDS_IT = ("killed", "unsupported-cpu", "port-in-use")  # besides every signature
# A failure's lines lie between two of these.
_PROGRESS = re.compile(r"listening on|processing task|print_timing|^build: |: loading model '")
_COMMAND = re.compile(r"(?:^| )(?:-m|--model|-hf|-c|--ctx-size|-ngl) ")
_NOT_FATAL = re.compile(r"of pinned memory|failed to mlock|\[req (?!.*cudaError)")
_UNKNOWN: dict[str, tuple[str, Severity, str]] = {
    "crash": ("engine-aborted", "error", "The engine stopped, for a cause that"),
    "error": ("unknown-error", "error", "The log has an error that"),
    "failed": ("unknown-error", "warning", "Something failed in a way that"),
}
_LONGEST_QUOTE, _MOST_UNKNOWN = 240, 8
_NEAR = 4  # lines between those that tell of one refused request
_LONGEST_SCRIPT = 500  # lines


@dataclass(frozen=True)
class _Hit:
    finding: Finding
    lines: set[int]  # the indices of all that it explains
    ends_it: bool


def log_findings(text: str, ending: str) -> list[Finding] | None:
    """Return what a log shows, or None if it is no log. `ending` is that of the file's name."""
    if ending.lower() in _SCRIPT_ENDINGS:
        return None
    lines = list(map(LogLine.of, text.split("\n")))
    start = next((at for at, line in enumerate(lines) if line.is_never_in_a_script), None)
    if text.startswith("#!") and not any(line.is_from_an_engine for line in lines):
        return None
    hits = [*_failures(lines), *_symptoms(lines)]
    starts = [min(hit.lines) for hit in hits] + ([] if start is None else [start])
    if ending.lower() in _LOG_ENDINGS and any(line.trouble for line in lines):
        starts.append(0)
    if not starts:
        return None
    after_a_script = any(_COMMAND.search(line.text) for line in lines[: min(starts)])
    return _explained(lines, hits, min(starts) * after_a_script)


def errors_alone(text: str, ending: str) -> list[Finding] | None:
    """Return the errors of a text that has neither a command nor a line that marks it as a log."""
    if ending.lower() in _SCRIPT_ENDINGS or text.startswith("#!"):
        return None
    return _explained(list(map(LogLine.of, text.split("\n"))), [], 0) or None


def before_the_log(text: str, findings: Sequence[Finding]) -> str:
    """Return the opening, where a post or a terminal has the script that led to the log."""
    end = min((each.line - 1 for each in findings if each.line), default=_LONGEST_SCRIPT)
    lines = text.split("\n", _LONGEST_SCRIPT)[: min(end, _LONGEST_SCRIPT)]
    logged = (at for at, line in enumerate(lines) if LogLine.of(line).is_from_an_engine)
    return "\n".join(lines[: next(logged, end)])


def _explained(lines: Sequence[LogLine], hits: Sequence[_Hit], start: int) -> list[Finding]:
    """Return one finding for each cause, and one for each failure that no cause explains."""
    episodes = list(accumulate(bool(_PROGRESS.search(line.text)) for line in lines))

    def episodes_of(*codes: str) -> set[int]:
        return {episodes[at] for hit in hits if hit.finding.code in codes for at in hit.lines}

    fatal = {hit.finding.code for hit in hits if hit.ends_it}
    causes = _AFTERMATH | {"engine-aborted": tuple(fatal - {"engine-aborted"})}
    found: dict[str, Finding] = {}
    for hit in hits:
        if not {episodes[at] for at in hit.lines} <= episodes_of(*causes.get(hit.finding.code, ())):
            found.setdefault(hit.finding.code, hit.finding)
    ended = {episodes[at] for hit in hits if hit.ends_it for at in hit.lines}
    known = {at for hit in hits for at in hit.lines}
    refusals = {at for hit in hits if hit.finding.severity == "error" for at in hit.lines}
    near = {at + step for at in refusals for step in range(-_NEAR, _NEAR + 1)}
    unknown = [
        at
        for at, line in enumerate(lines)
        if at >= start and at not in known and episodes[at] not in ended and line.trouble
        if line.trouble == "crash" or at not in near or ABOUT_A_REQUEST.search(line.text)
    ]
    return [*found.values(), *_unknown(lines, unknown, episodes)]


def _unknown(lines: Sequence[LogLine], places: list[int], episodes: Sequence[int]) -> list[Finding]:
    """Report each failure's first line, which tends to name the cause, and its crash."""
    first: dict[tuple[int, str | None], int] = {}
    for at in places:
        if (episodes[at], "crash") not in first:
            first.setdefault((episodes[at], lines[at].trouble), at)
    alike: dict[str, list[int]] = {}
    for at in first.values():
        alike.setdefault(re.sub(r"\d+", "", lines[at].text), []).append(at)
    worst = sorted(
        alike.values(), key=lambda group: [*_UNKNOWN].index(lines[group[0]].trouble or "")
    )
    findings: list[Finding] = []
    for at, *again in worst[:_MOST_UNKNOWN]:
        code, severity, opening = _UNKNOWN[lines[at].trouble or ""]
        # C++ gives an exception's message on the line after its type.
        after = [each.text for each in lines[at + 1 : at + 2] if each.text.startswith("what():")]
        said = _quote(" ".join([lines[at].text, *after])) + _times(len(again) + 1)
        fix = "Read the lines around it, and search llama.cpp's issues for its words."
        if len(findings) + 1 == _MOST_UNKNOWN < len(worst):
            fix += f" The log has {len(worst) - _MOST_UNKNOWN:,} more that are not listed."
        message = f"{opening} tightfit does not know. It said: {said}"
        findings.append(Finding(code, severity, message, fix, at + 1))
    return findings


def _failures(lines: Sequence[LogLine]) -> Iterator[_Hit]:
    """As in the server, a line's first signature wins. The default family's are the widest."""
    left = {
        at: line
        for at, line in enumerate(lines)
        if not (line.says_nothing or _NOT_FATAL.search(line.whole))
        and not ABOUT_A_REQUEST.search(line.text)
    }
    for examiner in (family.examiner() for family in reversed(all_families())):
        prefixed = examiner.signatures_have_prefix
        for signature in examiner.signatures:
            search = re.compile(signature.pattern).search
            if hits := {at for at, x in left.items() if search(x.whole if prefixed else x.text)}:
                finding = _failure(examiner, signature, min(hits) + 1, left[min(hits)].text)
                yield _Hit(finding, hits, True)
            for at in hits:
                del left[at]


def _failure(examiner: Examiner, signature: Signature, number: int, line: str) -> Finding:
    cause, fix = signature.cause, signature.in_scripts or signature.fix
    if figures := examiner.figures_in(line):
        cause += f" {figures}"
    return Finding(signature.code, "error", f"{cause} It said: {_quote(line)}", fix, number)


def _symptoms(lines: Sequence[LogLine]) -> Iterator[_Hit]:
    every = "\n".join(line.text for line in lines)
    own = "\n".join("" if line.says_nothing else line.text for line in lines)
    for symptom in SYMPTOMS:
        text = own if symptom.severity == "error" else every
        matches = list(filter(symptom.holds, re.finditer(symptom.pattern, text, re.M)))
        if not matches:
            continue
        starts = [match.start() for match in matches]
        gaps = (text.count("\n", *pair) for pair in zip([0, *starts], starts, strict=False))
        places, first = set(accumulate(gaps)), matches[0]
        message = symptom.cause.format_map({k: f"{int(x):,}" for k, x in first.groupdict().items()})
        if symptom.quoted:
            line = lines[min(places)].text
            line = line[line.find(first[0]) :] if len(line) > _LONGEST_QUOTE else line
            message += f" It said: {_quote(line)}{_times(len(places))}"
        finding = Finding(symptom.code, symptom.severity, message, symptom.fix, min(places) + 1)
        yield _Hit(finding, places, symptom.code in _ENDS_IT)


def _times(count: int) -> str:
    return f" ({count:,} such lines)" * (count > 1)


def _quote(line: str) -> str:
    # A refused word that is no flag may be a part of a key.
    line = re.sub(r"((?:argument|option): )[^-\s].*", r"\1...", line)
    return quotable(line)[:_LONGEST_QUOTE]

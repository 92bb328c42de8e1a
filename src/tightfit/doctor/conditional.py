"""What a command's findings are worth where a condition decides on its flags."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tightfit.doctor.finding import Finding
from tightfit.doctor.scripts.invocation import Invocation

_UNTRIED = Finding(
    "conditional-flag",
    "info",
    "The script has more choices, conditions or tests than the doctor follows.",
    "Give the doctor the commands that are missing here, written out.",
)


def with_conditions(
    invocation: Invocation,
    findings: Sequence[Finding],
    judge: Callable[[Invocation], Sequence[Finding]],
) -> Iterator[Finding]:
    """Add notes on what the other ways would bring. A fault that may not arise is no error."""
    own = {_kind(each) for each in findings}
    doubted: dict[tuple[str, tuple[str, ...]], int] = {}
    for variant in invocation.variants:
        theirs = [each for each in judge(variant.command) if each.severity != "info"]
        if variant.guessed:
            doubted = dict.fromkeys(own - set(map(_kind, theirs)), variant.line) | doubted
        when = "may turn out the other way" if variant.guessed else "can change the command"
        for each in theirs:
            if _kind(each) not in own:
                own.add(_kind(each))
                message = f"The condition at line {variant.line} {when}. Then: {each.message}"
                yield Finding("conditional-flag", "info", message, each.fix, variant.line)
    for each in findings:
        if each.severity != "info" and (line := doubted.get(_kind(each))):
            message = f"{each.message} That depends on the condition at line {line}."
            each = replace(each, severity="warning", message=message)
        yield each
    yield from [_UNTRIED] * invocation.untried


def _kind(finding: Finding) -> tuple[str, tuple[str, ...]]:
    return finding.code, finding.harmful

"""Each rule looks at a Case, and yields what it finds."""

from collections.abc import Iterator

from tightfit.doctor.finding import Finding
from tightfit.doctor.rules import context, ram, speed, starting, vram
from tightfit.doctor.rules.case import Case

_RULES = (*starting.RULES, *context.RULES, *vram.RULES, *ram.RULES, *speed.RULES)


def apply_rules(case: Case) -> Iterator[Finding]:
    from tightfit.ninfer import rules as ninfer

    for rule in ninfer.RULES if case.launch.invocation.family == "ninfer" else _RULES:
        yield from rule(case)

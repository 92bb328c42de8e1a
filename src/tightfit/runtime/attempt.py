"""One try at starting an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightfit.goal import Goal
from tightfit.plan.plan import Plan
from tightfit.runtime.survey import Survey


@dataclass(frozen=True)
class Attempt:
    survey: Survey
    goal: Goal
    plan: Plan
    environment: Mapping[str, str] = field(default_factory=dict)
    replans: int = 0

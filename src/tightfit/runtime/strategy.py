"""How the engines of one family are chosen, planned for and started again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from tightfit.engine.catalogue import ChosenEngine
from tightfit.engine.failures import EngineFailure
from tightfit.engine.flags import Flag
from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.plan.calibration import Calibration
from tightfit.plan.plan import Capabilities, Plan
from tightfit.runtime.attempt import Attempt
from tightfit.runtime.survey import Setup, Survey


class Strategy(Protocol):
    listen_flags: Mapping[str, str]  # its server's for `host`, `port`, `api_key` and `alias`
    refused_forms: tuple[str, ...]  # of --emit

    def choose_engine(self, name: str | None) -> ChosenEngine:
        """Return the named engine, else the best one here. Another family's is refused."""

    def survey(self, model: Model, goal: Goal, setup: Setup) -> Survey: ...

    def plan(
        self,
        model: Model,
        machine: Machine,
        goal: Goal,
        engine: Capabilities,
        calibration: Calibration | None = None,
    ) -> Plan: ...

    def describe(self, plan: Plan) -> Iterator[str]:
        """Yield a few words for each of the settings that matter, after the context's."""

    def recover(
        self,
        attempt: Attempt,
        failure: EngineFailure,
        log: Sequence[str],
        say: Callable[[str], None],
    ) -> Attempt:
        """Return what to try after a failed start. Raises `failure` if no way out is left."""

    def draft_types(self, survey: Survey) -> tuple[str, ...]:
        """Return the values of --spec-type that are worth a trial."""

    def plain_command(
        self, model: Model, plan: Plan, setup: Setup, is_known: bool
    ) -> tuple[str, list[Flag]]:
        """Return the server's own command, in the spelling of its build if that `is_known`."""

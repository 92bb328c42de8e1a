"""Start an engine with the pager and without a model, to see what it says before it gives up."""

import re
import secrets
import subprocess
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tightfit.engine.driver import Description, Driver, Launch
from tightfit.errors import EngineError
from tightfit.machine.machine import Machine
from tightfit.model.header import Header
from tightfit.model.model import File, Model
from tightfit.native.job import Job
from tightfit.native.weights import Division
from tightfit.plan.plan import Budget, Plan, Tier
from tightfit.settings import Settings
from tightfit.units import MiB

_SECONDS = 60
_REFUSAL = re.compile(r"tightfit: the pager cannot attach: (.*)")


@dataclass(frozen=True)
class DryStart:
    log: str
    no_pager: str | None  # why it did not attach


def dry_start(driver: Driver, description: Description, machine: Machine) -> DryStart:
    obstacle = description.capabilities.no_pager
    if obstacle:
        return DryStart(_start(driver, machine, None), obstacle)
    with closing(Job(Division(()), MiB, 1)) as job:
        log = _start(driver, machine, job)
        if job.attached:
            return DryStart(log, None)
    refusal = _REFUSAL.search(log)
    reason = refusal[1].strip() if refusal else "the engine did not load its library"
    return DryStart(_start(driver, machine, None), reason)


def _start(driver: Driver, machine: Machine, job: Job | None) -> str:
    settings = Settings(expert_cache=MiB if job else 0, mmap=True)
    plan = Plan(replace(machine, gpus=()), settings, Budget(Tier(0)))
    with tempfile.TemporaryDirectory() as empty:
        absent = Model("none", (File(Path(empty, "none.gguf"), Header({}, ())),))
        command = driver.command(Launch(absent, plan, "none", 0, secrets.token_hex()))
        try:
            done = subprocess.run(
                command.arguments,
                env={**command.whole_environment, **(job.environment if job else {})},
                input=command.stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise EngineError(f"It did not end within {_SECONDS} seconds.") from None
    return done.stdout.decode("utf-8", "replace")

"""Find out what there is to plan with."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from tightfit.conversations.origin import Origin, origin_of
from tightfit.engine.driver import Description, Driver
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.goal import Goal
from tightfit.machine.devices import is_integrated, usable_gpus
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Gpu, Machine
from tightfit.machine.probe import probe
from tightfit.model.model import Model
from tightfit.plan.devices import CHOOSING, with_chosen_gpus
from tightfit.plan.plan import Capabilities, Plan
from tightfit.runtime.measurements import Measurements
from tightfit.settings import Settings

RPC_WARNING = (
    "RPC has no authentication or encryption: whoever can reach a worker can take it over. "
    "Keep the workers on a network that you trust, or behind an SSH tunnel."
)


@dataclass(frozen=True)
class Setup:
    """Which engine to use, and which other machines."""

    engine: str | None = None
    rpc: tuple[str, ...] = ()


def parse_workers(text: str) -> tuple[str, ...]:
    workers = tuple(worker.strip() for worker in text.split(","))
    for worker in workers:
        match = re.fullmatch(r"\w[\w.-]*:(\d{1,5})", worker, re.A)
        if not match or not 0 < int(match[1]) < 2**16:
            raise BadInput(f"{worker!r} is not a worker's address. Write it like 10.0.0.2:50052.")
    return workers


@dataclass(frozen=True)
class Survey:
    model: Model
    setup: Setup
    driver: Driver
    description: Description
    machine: Machine
    idle_cards: tuple[Gpu, ...]  # which the engine cannot use
    engine_notices: tuple[str, ...] = ()

    @property
    def measurements(self) -> Measurements:
        return Measurements(self.model, self.description.version, self.machine)

    def plan(self, goal: Goal) -> Plan:
        capabilities, calibration = self.description.capabilities, self.measurements.read()
        strategy = family_of(self.model).strategy()
        plan = strategy.plan(self.model, self.machine, goal, capabilities, calibration)
        notices = [*self.engine_notices]
        notices += [
            f"The {gpu.name} counts as an integrated GPU, and is not used."
            for gpu in self.description.devices
            if is_integrated(gpu) and not self.machine.gpus
        ]
        notices += [RPC_WARNING] if self.setup.rpc else []
        return replace(plan, notices=(*plan.notices, *notices))

    def suits(self, model: Model, goal: Goal, setup: Setup) -> bool:
        """Whether a survey for that model would find the same engine and machine."""
        if self.machine.offered or goal.pinned.keys() & {*CHOOSING}:
            return False
        has_cards = bool(usable_gpus(self.description.devices))
        same_cards = not has_cards or bool(self.machine.gpus) == (goal.vram != 0)
        same_kind = (model.family, setup) == (self.model.family, self.setup)
        return same_kind and same_cards and not self.description.capabilities.lacks & goal.changed

    def for_model(self, model: Model) -> "Survey":
        return replace(self, model=model, machine=probe(model.path, self.machine.gpus))

    def origin(self, settings: Settings, rotated: bool = True) -> Origin:
        return origin_of(self.model, self.description.version, self.driver.path, settings, rotated)

    def without_library(self, reason: str) -> "Survey":
        capabilities = replace(self.description.capabilities, no_pager=reason, no_kernels=reason)
        return replace(self, description=replace(self.description, capabilities=capabilities))


def survey(model: Model, goal: Goal, setup: Setup) -> Survey:
    return family_of(model).strategy().survey(model, goal, setup)


def plan_elsewhere(model: Model, goal: Goal, setup: Setup, machine_file: Path) -> Plan:
    """Plan for a current engine with the pager, unless one is named."""
    if setup.rpc:
        raise BadInput("--rpc adds to this machine. In a --machine file, list workers as [[gpu]].")
    machine = allowed(read_machine(machine_file), goal)
    strategy, engine = family_of(model).strategy(), Capabilities()
    if setup.engine:
        engine = strategy.choose_engine(setup.engine).description.capabilities
    return strategy.plan(model, machine, goal, engine)


def allowed(machine: Machine, goal: Goal) -> Machine:
    """Return the machine with the GPUs that the goal names, and gives any memory."""
    machine = with_chosen_gpus(machine, goal.pinned)
    if goal.vram != 0:
        return machine
    return replace(machine, gpus=tuple(gpu for gpu in machine.gpus if gpu.remote))

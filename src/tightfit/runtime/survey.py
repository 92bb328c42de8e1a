"""Find out what there is to plan with."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from tightfit.conversations.origin import Origin, origin_of
from tightfit.engine.catalogue import choose_driver, choose_engine, choose_ninfer
from tightfit.engine.driver import Description, Driver
from tightfit.errors import BadInput
from tightfit.machine.devices import is_integrated, usable_gpus
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Gpu, Machine
from tightfit.machine.nvml import nvidia_cards
from tightfit.machine.probe import probe
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.ninfer import planner as ninfer_planner
from tightfit.ninfer.model import NinferModel
from tightfit.plan.plan import Capabilities, Plan
from tightfit.plan.planner import make_plan
from tightfit.runtime.idle_card import advice_once_installed
from tightfit.runtime.measurements import Measurements
from tightfit.settings import Goal, Settings
from tightfit.units import MiB

RPC_WARNING = (
    "RPC has no authentication or encryption: whoever can reach a worker can take it over. "
    "Keep the workers on a network that you trust, or behind an SSH tunnel."
)
# For NInfer where NVML does not answer, as in some containers. A failed start corrects it.
_ASSUMED_CARD = Gpu("RTX 5080, assumed", 16_303 * MiB, 700 * MiB, compute_capability=(12, 0))
_ASSUMPTION = "No NVIDIA driver reports a card, so this plan assumes an RTX 5080 with a desktop."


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
        plan = make_plan(shape_of(self.model), self.machine, goal, capabilities, calibration)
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
        has_cards = bool(usable_gpus(self.description.devices))
        same_cards = not has_cards or bool(self.machine.gpus) == (goal.vram != 0)
        return (model.family, setup) == (self.model.family, self.setup) and same_cards

    def for_model(self, model: Model) -> "Survey":
        return replace(self, model=model, machine=probe(model.path, self.machine.gpus))

    def origin(self, settings: Settings, rotated: bool = True) -> Origin:
        return origin_of(self.model, self.description.version, self.driver.path, settings, rotated)

    def without_library(self, reason: str) -> "Survey":
        capabilities = replace(self.description.capabilities, no_pager=reason, no_kernels=reason)
        return replace(self, description=replace(self.description, capabilities=capabilities))


@dataclass(frozen=True)
class NinferSurvey(Survey):
    model: NinferModel

    def plan(self, goal: Goal) -> Plan:
        plan = ninfer_planner.make_plan(self.model, self.machine, goal)
        is_assumed = _ASSUMED_CARD in self.machine.gpus
        return replace(plan, notices=(*plan.notices, *[_ASSUMPTION] * is_assumed))


def survey(model: Model, goal: Goal, setup: Setup) -> Survey:
    if isinstance(model, NinferModel):
        return _survey_for_ninfer(model, goal, setup)
    cards = nvidia_cards()  # before the engine wakes them, and takes memory for that
    choice = choose_engine(setup.engine, setup.rpc)
    gpus = usable_gpus(choice.description.devices, cards)
    idle = cards if all(gpu.remote for gpu in gpus) and goal.vram != 0 else ()
    machine, notices = _allowed(probe(model.path, gpus), goal), choice.broken
    if idle and not notices:
        advice = None if setup.engine else advice_once_installed()
        advice = advice or "`tightfit engine install` may fix that."
        notices = (f"This engine cannot use the {idle[0].name}. {advice}",)
    return Survey(model, setup, choice.driver, choice.description, machine, idle, notices)


def _survey_for_ninfer(model: NinferModel, goal: Goal, setup: Setup) -> Survey:
    if setup.rpc:
        raise BadInput("This model runs on NInfer, which has no --rpc. Leave it out.")
    driver, description = choose_ninfer(setup.engine)
    machine = probe(model.path, description.devices or (_ASSUMED_CARD,))
    return NinferSurvey(model, setup, driver, description, _allowed(machine, goal), ())


def plan_elsewhere(model: Model, goal: Goal, setup: Setup, machine_file: Path) -> Plan:
    """For a current llama.cpp with the pager, unless an engine is named."""
    if setup.rpc:
        raise BadInput("--rpc adds to this machine. In a --machine file, list workers as [[gpu]].")
    machine = _allowed(read_machine(machine_file), goal)
    if isinstance(model, NinferModel):
        if setup.engine:
            choose_ninfer(setup.engine)  # which refuses one that the plan would not suit
        return ninfer_planner.make_plan(model, machine, goal)
    engine = choose_driver(setup.engine)[1].capabilities if setup.engine else Capabilities()
    return make_plan(shape_of(model), machine, goal, engine)


def _allowed(machine: Machine, goal: Goal) -> Machine:
    if goal.vram != 0:
        return machine
    return replace(machine, gpus=tuple(gpu for gpu in machine.gpus if gpu.remote))

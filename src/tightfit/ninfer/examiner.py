"""How NInfer's commands, logs and engines are judged."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tightfit.doctor.environment import Environment
from tightfit.doctor.examiner import Examiner
from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ParsedCommand
from tightfit.doctor.outcome import Outcome
from tightfit.doctor.scripts.invocation import Invocation
from tightfit.engine.catalogue import ChosenEngine
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Gpu, Machine
from tightfit.machine.nvml import nvidia_cards
from tightfit.machine.probe import probe
from tightfit.model.model import Model
from tightfit.ninfer.defaults import requested_settings
from tightfit.ninfer.failures import SIGNATURES, read_shortfall
from tightfit.ninfer.launch import ninfer_launch, ninfer_outcome
from tightfit.ninfer.model import NinferModel
from tightfit.ninfer.rules import RULES, unsupported_card
from tightfit.plan.plan import Capabilities
from tightfit.units import format_size


class NinferExaminer(Examiner):
    rules, signatures = RULES, SIGNATURES
    signatures_have_prefix = True
    how_to_name_a_model = "Give --model the .ninfer file."

    def environment(
        self, machine_file: Path | None, engine: str | None, own_engine: bool
    ) -> Environment:
        machine = read_machine(machine_file) if machine_file else probe(gpus=nvidia_cards())
        return Environment(machine, Capabilities())

    def read(self, invocation: Invocation, folder: Path, environment: Environment) -> ParsedCommand:
        return ninfer_launch(invocation, folder)

    def outcome(
        self, launch: ParsedCommand, environment: Environment, model: Model | None
    ) -> Outcome:
        return ninfer_outcome(launch, environment.machine, model)

    def needless_pins(self, model: Model) -> Mapping[str, Any]:
        # The planner starts from these anyway. Pinned, they could not yield to a failed start.
        assert isinstance(model, NinferModel)
        requested = requested_settings(model, Goal())
        return {"ubatch": requested.ubatch, "vision_tokens": requested.vision_tokens}

    def figures_in(self, line: str) -> str:
        short = read_shortfall(line)
        return f"It is {format_size(short.needed - short.available)} short." if short else ""

    def check_engine(
        self, choice: ChosenEngine, machine: Machine, cards: Sequence[Gpu]
    ) -> tuple[dict[str, str], list[Finding]]:
        return {}, list(unsupported_card(machine))

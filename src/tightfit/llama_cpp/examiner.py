"""How llama.cpp's commands, logs and engines are judged."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tightfit.doctor.checkup import engine_findings
from tightfit.doctor.dry_start import dry_start
from tightfit.doctor.environment import Environment, find_environment
from tightfit.doctor.examiner import Examiner
from tightfit.doctor.finding import Finding
from tightfit.doctor.fork import Fork, fork_of
from tightfit.doctor.launch import ParsedCommand
from tightfit.doctor.llama_launch import llama_launch
from tightfit.doctor.outcome import Outcome, outcome_of
from tightfit.doctor.rules import RULES
from tightfit.doctor.scripts.invocation import Invocation
from tightfit.engine.catalogue import ChosenEngine
from tightfit.engine.failures import SIGNATURES
from tightfit.machine.machine import Gpu, Machine
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.native.library import chosen_level


class LlamaExaminer(Examiner):
    rules, signatures = RULES, SIGNATURES
    how_to_name_a_model = (
        "Give --model a GGUF file, or org/repo:QUANT, of which only the header is fetched."
    )

    def environment(
        self, machine_file: Path | None, engine: str | None, own_engine: bool
    ) -> Environment:
        return find_environment(machine_file, engine, own_engine)

    def read(self, invocation: Invocation, folder: Path, environment: Environment) -> ParsedCommand:
        return llama_launch(invocation, folder, environment.dialect)

    def fork_of(self, invocation: Invocation) -> Fork | None:
        return fork_of(invocation)

    def as_loaded(self, launch: ParsedCommand, model: Model) -> Model:
        shape_of(model)  # which refuses a file that is no language model
        # llama.cpp finds an MTP file in a repository, but not beside a local file.
        return model if launch.on_hub else replace(model, draft=None)

    def outcome(
        self, launch: ParsedCommand, environment: Environment, model: Model | None
    ) -> Outcome:
        return outcome_of(launch, environment, model)

    def check_engine(
        self, choice: ChosenEngine, machine: Machine, cards: Sequence[Gpu]
    ) -> tuple[dict[str, str], list[Finding]]:
        started = dry_start(choice.driver, choice.description, machine)
        no_kernels = started.no_pager or choice.description.capabilities.no_kernels
        facts = {
            "pager": "cannot attach" if started.no_pager else "attaches",
            "kernels": f"off: {no_kernels}" if no_kernels else chosen_level(),
        }
        return facts, list(engine_findings(started, machine, () if choice.broken else cards))

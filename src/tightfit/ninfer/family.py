"""NInfer's entry in the registry."""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tightfit.errors import BadInput
from tightfit.families import Family
from tightfit.model.header import opened
from tightfit.model.model import Model
from tightfit.ninfer.model import parse_ninfer

if TYPE_CHECKING:
    from tightfit.doctor.examiner import Examiner
    from tightfit.engine.driver import Driver
    from tightfit.goal import Goal
    from tightfit.machine.machine import Machine
    from tightfit.runtime.strategy import Strategy

PROGRAM = "ninfer-serve"


class Ninfer(Family):
    name, title = "ninfer", "NInfer"
    ending = ".ninfer"
    program = PROGRAM
    places = (program, f"apps/{program}", f"build/apps/{program}")
    uses_cpu = maps_files = logs_buffers = saves_states = takes_draft_files = needs_model_flag = (
        False
    )

    def open(self, path: Path, projector: Path | None, draft: Path | None) -> Model:
        with opened(path) as file:
            return parse_ninfer(file, path.stat().st_size, path, str(path))

    def peek(self, stream: BinaryIO, size: int, path: Path, source: str) -> Model:
        return parse_ninfer(stream, size, path, source)

    def offer(self, model: Model, machine: "Machine", goal: "Goal") -> str | None:
        from tightfit.ninfer.offer import offer

        return offer(model, machine, goal)

    def driver(self, name: str, path: Path) -> "Driver":
        from tightfit.ninfer.driver import NinferDriver

        return NinferDriver(name, path)

    def missing_engine(self, name: str) -> BadInput:
        from tightfit.ninfer.driver import how_to_get_it

        return how_to_get_it(f"--engine {name} is no {PROGRAM} that exists.")

    def strategy(self) -> "Strategy":
        from tightfit.ninfer.strategy import NinferStrategy

        return NinferStrategy()

    def examiner(self) -> "Examiner":
        from tightfit.ninfer.examiner import NinferExaminer

        return NinferExaminer()

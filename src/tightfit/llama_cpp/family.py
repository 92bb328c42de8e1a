"""llama.cpp's entry in the registry."""

from pathlib import Path
from typing import TYPE_CHECKING

from tightfit.errors import BadInput
from tightfit.families import Family
from tightfit.model.model import Model, load_model

if TYPE_CHECKING:
    from tightfit.doctor.examiner import Examiner
    from tightfit.engine.driver import Driver
    from tightfit.runtime.strategy import Strategy


class LlamaCpp(Family):
    name = title = "llama.cpp"
    ending = ".gguf"
    program, other_programs = "llama-server", ("llama-cli", "llama-bench")
    places = (program, f"bin/{program}")
    uses_cpu = maps_files = logs_buffers = saves_states = takes_draft_files = needs_model_flag = (
        True
    )

    def open(self, path: Path, projector: Path | None, draft: Path | None) -> Model:
        return load_model(path, projector, draft=draft)

    def driver(self, name: str, path: Path) -> "Driver":
        from tightfit.engine.llama_server import LlamaServerDriver

        return LlamaServerDriver(name, path)

    def missing_engine(self, name: str) -> BadInput:
        return BadInput(
            f"--engine {name} is no {self.program} that exists. "
            "Give the path of one, or a name from `tightfit engine`."
        )

    def strategy(self) -> "Strategy":
        from tightfit.llama_cpp.strategy import LlamaStrategy

        return LlamaStrategy()

    def examiner(self) -> "Examiner":
        from tightfit.llama_cpp.examiner import LlamaExaminer

        return LlamaExaminer()

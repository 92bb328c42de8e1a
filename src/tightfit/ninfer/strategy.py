"""How NInfer is found, planned for and started again."""

import shutil
from collections.abc import Iterator, Mapping

from tightfit.engine.catalogue import ChosenEngine, named_driver
from tightfit.engine.embedded import EmbeddedDriver
from tightfit.engine.flags import Flag
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.machine.probe import probe
from tightfit.model.model import Model
from tightfit.ninfer.driver import NinferDriver, how_to_get_it, not_for_llama_cpp
from tightfit.ninfer.family import PROGRAM
from tightfit.ninfer.flags import LISTEN_FLAGS, request_default_flags, server_flags
from tightfit.ninfer.model import NinferModel
from tightfit.ninfer.planner import make_plan
from tightfit.ninfer.recovery import recover
from tightfit.plan.calibration import Calibration
from tightfit.plan.plan import Capabilities, Plan
from tightfit.runtime.survey import Setup, Survey, allowed
from tightfit.units import MiB

# For where NVML does not answer, as in some containers. A failed start corrects it.
_ASSUMED_CARD = Gpu("RTX 5080, assumed", 16_303 * MiB, 700 * MiB, compute_capability=(12, 0))
_ASSUMPTION = "No NVIDIA driver reports a card, so this plan assumes an RTX 5080 with a desktop."


class NinferStrategy:
    listen_flags: Mapping[str, str] = LISTEN_FLAGS
    refused_forms: tuple[str, ...] = ("ini", "llama-swap")
    recover = staticmethod(recover)

    def choose_engine(self, name: str | None) -> ChosenEngine:
        if not (name or shutil.which(PROGRAM)):
            raise how_to_get_it(f"A .ninfer file needs {PROGRAM}, and there is none on your PATH.")
        named = named_driver(name or PROGRAM)
        if isinstance(named, EmbeddedDriver) or not named.path:
            raise not_for_llama_cpp(named.name)
        driver = NinferDriver(named.name, named.path)  # a wrapper may have any name
        return ChosenEngine(driver, driver.describe(), ())

    def survey(self, model: Model, goal: Goal, setup: Setup) -> Survey:
        if setup.rpc:
            raise BadInput("This model runs on NInfer, which has no --rpc. Leave it out.")
        choice = self.choose_engine(setup.engine)
        machine = allowed(probe(model.path, choice.description.devices or (_ASSUMED_CARD,)), goal)
        notices = (_ASSUMPTION,) if _ASSUMED_CARD in machine.gpus else ()
        return Survey(model, setup, choice.driver, choice.description, machine, (), notices)

    def plan(
        self,
        model: Model,
        machine: Machine,
        goal: Goal,
        engine: Capabilities,
        calibration: Calibration | None = None,
    ) -> Plan:
        assert isinstance(model, NinferModel)
        return make_plan(model, machine, goal)

    def describe(self, plan: Plan) -> Iterator[str]:
        settings = plan.settings
        yield f"prefill chunk {settings.ubatch}"
        yield f"{settings.draft_tokens or 'no'} MTP draft{'s' * (settings.draft_tokens != 1)}"
        yield f"{settings.vision_tokens:,} vision tokens" if settings.vision else "no vision"
        yield f"CUDA graphs {'on' if settings.cuda_graphs else 'off'}"
        yield f"embeddings in {'RAM' if settings.host_embeddings else 'VRAM'}, on NInfer"

    def draft_types(self, survey: Survey) -> tuple[str, ...]:
        return ("draft-mtp",)

    def plain_command(
        self, model: Model, plan: Plan, setup: Setup, is_known: bool
    ) -> tuple[str, list[Flag]]:
        program = str(self.choose_engine(setup.engine).driver.path) if is_known else PROGRAM
        return program, server_flags(model, plan) + request_default_flags(plan.settings)

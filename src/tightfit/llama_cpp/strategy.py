"""How a llama.cpp is chosen, planned for and started again."""

from collections.abc import Iterator, Mapping

from tightfit.engine.catalogue import ChosenEngine, choose_engine
from tightfit.engine.flags import Dialect, Flag, request_default_flags, server_flags
from tightfit.engine.llama_server import LlamaServerDriver
from tightfit.goal import Goal
from tightfit.machine.devices import usable_gpus
from tightfit.machine.machine import Machine
from tightfit.machine.nvml import nvidia_cards
from tightfit.machine.probe import probe
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.plan.calibration import Calibration
from tightfit.plan.plan import Capabilities, Plan
from tightfit.plan.planner import make_plan
from tightfit.runtime.recovery import recover
from tightfit.runtime.survey import Setup, Survey, allowed
from tightfit.runtime.upgrade import advice_once_installed
from tightfit.settings import KNOBS, Settings, spell

_LISTEN_FLAGS = {"host": "--host", "port": "--port", "api_key": "--api-key", "alias": "--alias"}


class LlamaStrategy:
    listen_flags: Mapping[str, str] = _LISTEN_FLAGS
    refused_forms: tuple[str, ...] = ()
    recover = staticmethod(recover)

    def choose_engine(self, name: str | None) -> ChosenEngine:
        return choose_engine(name)

    def survey(self, model: Model, goal: Goal, setup: Setup) -> Survey:
        cards = nvidia_cards()  # before the engine wakes them, and takes memory for that
        choice = choose_engine(setup.engine, setup.rpc, needs=goal.changed)
        gpus = usable_gpus(choice.description.devices, cards)
        wants_cards = goal.vram != 0 and goal.pinned.get("devices") != ("none",)
        idle = cards if all(gpu.remote for gpu in gpus) and wants_cards else ()
        machine, notices = allowed(probe(model.path, gpus), goal), choice.broken
        if idle and not notices:
            advice = None if setup.engine else advice_once_installed()
            advice = advice or "`tightfit engine install` may fix that."
            notices = (f"This engine cannot use the {idle[0].name}. {advice}",)
        return Survey(model, setup, choice.driver, choice.description, machine, idle, notices)

    def plan(
        self,
        model: Model,
        machine: Machine,
        goal: Goal,
        engine: Capabilities,
        calibration: Calibration | None = None,
    ) -> Plan:
        model = model.with_metadata(goal.pinned.get("metadata", ()))
        return make_plan(shape_of(model), machine, goal, engine, calibration)

    def describe(self, plan: Plan) -> Iterator[str]:
        settings = plan.settings
        if plan.machine.gpus:
            names = ("gpu_layers", "cpu_moe_layers", "cpu_ffn_layers", "tensor_overrides")
            chosen = {name: getattr(settings, name) for name in names}
            yield (
                " ".join(
                    f"{KNOBS[name].flags[0]} {spell(name, value)}"
                    for name, value in chosen.items()
                    if value or name == "gpu_layers"
                )
            )
        if settings.ubatch != Settings.ubatch and not settings.pooling:
            yield f"-ub {settings.ubatch}"
        yield f"{settings.threads} thread{'s' * (settings.threads > 1)}"
        if settings.spec_type != "none":
            kind = settings.spec_type.removeprefix("draft-")
            yield f"drafts by {'a second model' if kind == 'simple' else kind}"
        yield f"kernels {'on' if settings.kernels else 'off'}"
        yield f"pager {'on' if settings.paged else 'off'}"

    def draft_types(self, survey: Survey) -> tuple[str, ...]:
        has_mtp = survey.description.capabilities.mtp and shape_of(survey.model).draft_layers
        return ("draft-mtp", "ngram-mod") if has_mtp else ("ngram-mod",)

    def plain_command(
        self, model: Model, plan: Plan, setup: Setup, is_known: bool
    ) -> tuple[str, list[Flag]]:
        needs = plan.settings.changed(KNOBS)
        driver = choose_engine(setup.engine, setup.rpc, needs).driver if is_known else None
        program, dialect, rpc = "llama-server", Dialect(), setup.rpc[:0]
        if isinstance(driver, LlamaServerDriver):
            program, dialect, rpc = str(driver.path), driver.dialect, setup.rpc
        flags = server_flags(model, plan, dialect, rpc)
        return program, flags + request_default_flags(plan.settings, dialect)

"""The machine and the engine that a script is judged for, and the model that it names."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tightfit.doctor.finding import Finding
from tightfit.doctor.launch import ParsedCommand
from tightfit.doctor.places import is_here
from tightfit.doctor.scripts.invocation import shown
from tightfit.engine.catalogue import all_drivers, choose_engine
from tightfit.engine.flags import Dialect
from tightfit.engine.llama_server import LlamaServerDriver
from tightfit.errors import BadInput
from tightfit.families import family_of
from tightfit.files.progress import SILENT
from tightfit.machine.devices import usable_gpus
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Machine
from tightfit.machine.nvml import nvidia_cards
from tightfit.machine.probe import probe
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate, open_if_here
from tightfit.model.model import Model, load_projector
from tightfit.model.spec import HubSpec, parse_spec
from tightfit.plan.plan import Capabilities


@dataclass(frozen=True)
class Environment:
    machine: Machine
    engine: Capabilities
    dialect: Dialect | None = None  # of a llama-server that was named
    findings: tuple[Finding, ...] = ()  # about engines that could not be asked


def find_environment(
    machine_file: Path | None, engine: str | None, own_engine: bool = False
) -> Environment:
    """For a current llama.cpp, unless an engine is named or tightfit is to run it on its own."""
    if machine_file and not engine:
        return Environment(read_machine(machine_file), Capabilities())
    cards = nvidia_cards()
    choice = choose_engine(engine)
    driver, description = choice.driver, choice.description
    # The script has an engine of its own, which may use a card that ours cannot.
    gpus = usable_gpus(description.devices, cards) or cards
    machine = read_machine(machine_file) if machine_file else probe(gpus=gpus)
    environment = Environment(
        machine, description.capabilities, findings=tuple(map(_passed_over, choice.broken))
    )
    if own_engine:  # the script's spelling does not matter then
        if not engine and any(isinstance(each, LlamaServerDriver) for each in all_drivers()):
            return replace(
                environment, engine=replace(environment.engine, lacks=frozenset())
            )  # it is chosen then
        return environment
    if not engine:
        return replace(environment, engine=Capabilities())
    return replace(
        environment, dialect=driver.dialect if isinstance(driver, LlamaServerDriver) else None
    )


def _passed_over(problem: str) -> Finding:
    """Make it a warning, since the script's own engine may be sound."""
    message, _, fix = problem.partition("\n")
    message += " The figures leave out any card that only this engine can see."
    return Finding("engine-broken", "warning", message, fix or "Run `tightfit engine install`.")


def model_of(launch: ParsedCommand, given: Model | None) -> tuple[Model | None, list[Finding]]:
    """With the projector that the script would load. Nothing is fetched on a script's word."""
    family = launch.invocation.family
    try:
        model = given if given and given.family == family else named_model(launch)
        if model is None:
            return None, [no_model(launch)]
        if model.family != family:
            raise BadInput(f"{model.path} is for {model.family}, which this command does not run.")
        model = family_of(model).examiner().as_loaded(launch, model)
        if launch.projector and is_here(launch.projector):
            return replace(model, projector=load_projector(Path(launch.projector))), []
    except BadInput as error:
        fix = "Or give --model another file, to have the rest checked."
        return None, [Finding("bad-model-file", "error", str(error), fix)]
    if launch.projector and not model.projector:
        return model, [
            Finding(
                "projector-not-found",
                "info",
                f"{shown(launch.projector)} is not here, so the figures leave vision out.",
                "Allow for the file's size and about 512 MiB more on the GPU.",
                harmful=("--mmproj",),
            )
        ]
    finds_its_own = launch.on_hub and "--no-mmproj" not in launch.others
    return (model if launch.projector or finds_its_own else replace(model, projector=None)), []


def with_named_files(launch: ParsedCommand, model: Model) -> tuple[Model, list[Finding]]:
    """Add the script's draft and its LoRAs, or say why one of them cannot be counted."""
    draft, findings = launch.pins.get("draft_model"), []
    files = {"draft_model": [draft] if draft else []}
    files["adapters"] = [path for path, _ in launch.pins.get("adapters", ())]
    for name, paths in files.items():
        if not paths:
            continue
        lacking = next((path for path in paths if not is_here(path)), None)
        on_hub = name == "draft_model" and lacking and _on_hub(lacking)
        if lacking and not (on_hub and open_if_here(on_hub, SILENT)):
            message = f"{shown(lacking)} is not here, so the figures leave it out."
            fix, harmful = "Allow for the file's size.", () if on_hub else (name,)
            findings.append(Finding("file-not-found", "info", message, fix, harmful=harmful))
            continue
        try:
            model = with_companions(model, {name: launch.pins[name]}, download=False)
        except BadInput as error:
            # A kind of draft that tightfit does not know may well suit the script's own engine.
            severity: Any = "info" if "--spec-type" in launch.others else "error"
            fix = "Name another file, or leave it out."
            findings.append(Finding("bad-model-file", severity, str(error), fix, harmful=(name,)))
    return model, findings


def _on_hub(name: str) -> HubSpec | None:
    with suppress(BadInput):
        return spec if isinstance(spec := parse_spec(name), HubSpec) else None
    return None


def named_model(launch: ParsedCommand) -> Model | None:
    if not launch.model:
        return None
    if not launch.on_hub:
        return locate(launch.model, download=False) if is_here(launch.model) else None
    return open_if_here(spec, SILENT) if (spec := _on_hub(launch.model)) else None


def no_model(launch: ParsedCommand) -> Finding:
    if "--models-preset" in launch.others and not launch.model:
        message = "The command's models and their settings are in a preset, which was not read."
        return Finding("model-not-found", "info", message, "Give the doctor that file too.")
    lack = f"{shown(launch.model)} is not here" if launch.model else "The command names no model"
    return Finding(
        "model-not-found",
        "info",
        f"{lack}, so memory and the trained context were not checked.",
        family_of(launch.invocation).examiner().how_to_name_a_model,
    )

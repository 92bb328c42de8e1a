"""Which GPUs a model may use, by -dev, -sm, -mg and -devd."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Gpu, Machine
from tightfit.plan.layout import model_gpu_count
from tightfit.plan.plan import Capabilities
from tightfit.settings import Settings

CHOOSING = ("devices", "split_mode", "main_gpu", "draft_devices")


def with_chosen_gpus(machine: Machine, pinned: Mapping[str, Any]) -> Machine:
    """Keep the model's GPUs, in the order asked for, and then the one that only its draft uses."""
    if not pinned.keys() & {*CHOOSING}:
        return machine
    gpus = _named(machine.gpus, pinned["devices"], "-dev") if "devices" in pinned else machine.gpus
    main, mode = pinned.get("main_gpu", 0), pinned.get("split_mode")
    if gpus and mode in ("none", "row") and main >= len(gpus):
        numbered = ", ".join(f"{index} for {gpu.device}" for index, gpu in enumerate(gpus))
        raise BadInput(f"-mg {main} names no GPU. Give {numbered}.")
    gpus = gpus[main : main + 1] if mode == "none" else gpus
    gpus += _named(machine.gpus, pinned.get("draft_devices", ()), "-devd")[:1]
    offered = tuple(gpu.device for gpu in machine.gpus)
    return replace(machine, gpus=tuple(dict.fromkeys(gpus)), offered=offered)


def with_device_pins(goal: Goal, machine: Machine) -> Goal:
    """Keep the model off a GPU that is only for its draft."""
    if not (machine.gpus and goal.pinned.get("devices") == ("none",)):
        return goal
    on_cpu = {"gpu_layers": 0, "op_offload": False, "vision_on_gpu": False}
    return replace(goal, pinned={**goal.pinned, **on_cpu})


def check_split(settings: Settings, machine: Machine, engine: Capabilities) -> None:
    """Raise BadInput if the engine cannot use these GPUs in this way."""
    names = tuple(gpu.device for gpu in machine.gpus)
    if len(names) > 1 and names != (machine.offered or names) and not engine.takes_device_list:
        raise BadInput(
            f"The embedded engine uses one GPU, or all of {','.join(machine.offered)} in that "
            f"order. Any llama-server can use {','.join(names)}: `tightfit engine install` "
            "fetches one, and --engine names one that you have."
        )
    count = model_gpu_count(settings, machine.gpus)
    if count < len(names) and any(settings.tensor_split[count:]):
        raise BadInput(f"-ts gives a share to {names[-1]}, which is only for the draft.")
    if count > 1 and settings.split_mode == "tensor" and settings.flash_attention == "off":
        raise BadInput("`-sm tensor` needs flash attention. Leave out `-fa off`.")


def _named(gpus: Sequence[Gpu], names: Sequence[str], flag: str) -> tuple[Gpu, ...]:
    by_name = {gpu.device.lower(): gpu for gpu in gpus}  # llama.cpp ignores the case too
    offered = " or ".join([*(gpu.device for gpu in gpus), "none"])
    for name in names:
        if name != "none" and name.lower() not in by_name:
            raise BadInput(
                f"{flag} names {name!r}, which is no GPU that tightfit can use with this engine. "
                f"Give {offered}; `tightfit engine` lists other engines."
            )
    return tuple(by_name[name.lower()] for name in names if name != "none")

"""Keep the buffers that a load really allocated, for the next plan."""

from contextlib import suppress
from dataclasses import asdict

from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.plan.calibration import MEASURED_PARTS, ByDevice, Calibration
from tightfit.stash import Stash

FORMAT = 1


class Measurements:
    """Of one model, on one engine, with one set of GPUs. Losing them costs only precision."""

    def __init__(self, model: Model, engine_version: str, machine: Machine) -> None:
        gpus = [(gpu.device, gpu.name) for gpu in machine.gpus]
        self._stash = Stash("measurements", (*model.identity, engine_version, gpus), FORMAT)

    def read(self) -> Calibration:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            stored = self._stash.read()
            loads = {key: _checked(load) for key, load in stored["loads"].items()}
            return Calibration(loads, _checked(stored["excess"]))
        return Calibration()

    def write(self, calibration: Calibration) -> None:
        self._stash.write(asdict(calibration))


def _checked(sizes: ByDevice) -> ByDevice:
    for parts in sizes.values():
        if not all(part in MEASURED_PARTS and 0 <= size < 2**50 for part, size in parts.items()):
            raise ValueError("not a measurement")
    return sizes

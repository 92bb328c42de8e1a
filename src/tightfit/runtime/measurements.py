"""Keep the buffers that a load really allocated, for the next plan."""

from contextlib import suppress
from dataclasses import asdict

import msgspec

from tightfit.cache_file import CacheFile
from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.plan.calibration import Calibration

FORMAT = 1


class Measurements:
    """Of one model, on one engine, with one set of GPUs. Losing them costs only precision."""

    def __init__(self, model: Model, engine_version: str, machine: Machine) -> None:
        gpus = [(gpu.device, gpu.name) for gpu in machine.gpus]
        self._file = CacheFile("measurements", (*model.identity, engine_version, gpus), FORMAT)

    def read(self) -> Calibration:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(self._file.read(), Calibration)
        return Calibration()

    def write(self, calibration: Calibration) -> None:
        self._file.write(asdict(calibration))

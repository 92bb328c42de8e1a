"""Keep the buffers that a load really allocated, for the next plan."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tightfit.home import home
from tightfit.machine.machine import Machine
from tightfit.model.model import Model
from tightfit.plan.calibration import MEASURED_PARTS, ByDevice, Calibration

FORMAT = 1


class Measurements:
    """Of one model, on one engine, with one set of GPUs. Losing them costs only precision."""

    def __init__(self, model: Model, engine_version: str, machine: Machine) -> None:
        tensors = [(each.name, each.shape, each.type) for each in model.tensors.values()]
        gpus = [(gpu.device, gpu.name) for gpu in machine.gpus]
        identity = repr((sorted(model.metadata.items()), tensors, engine_version, gpus))
        name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        # The format is in the name too, so that two releases never overwrite each other's files.
        self._path: Path = home() / "measurements" / f"{name}.v{FORMAT}.json"

    def read(self) -> Calibration:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(self._path.read_bytes())
            loads = {key: _checked(load) for key, load in stored["loads"].items()}
            return Calibration(loads, _checked(stored["excess"]))
        return Calibration()

    def write(self, calibration: Calibration) -> None:
        partial = self._path.with_suffix(f".{os.getpid()}.part")
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(json.dumps({"format": FORMAT, **asdict(calibration)}).encode())
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)


def _checked(sizes: ByDevice) -> ByDevice:
    for parts in sizes.values():
        if not all(part in MEASURED_PARTS and 0 <= size < 2**50 for part, size in parts.items()):
            raise ValueError("not a measurement")
    return sizes

"""What a figure was measured on, without anything that names the user."""

import platform
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tightfit.files.disk import sampled_digest
from tightfit.machine.machine import Machine
from tightfit.parsers import existing
from tightfit.runtime.privacy import anonymous
from tightfit.runtime.survey import Survey
from tightfit.settings import KNOBS, Settings

_TEXT_START = 100
Facts = dict[str, Any]


def model_facts(survey: Survey) -> Facts:
    files = [shard.path for shard in survey.model.shards]
    return {
        "name": anonymous(survey.model.name),
        "architecture": survey.model.architecture,
        "size": sum(path.stat().st_size for path in files),
        "digest": "".join(sampled_digest(path)[:16] for path in files),
    }


def engine_facts(survey: Survey) -> Facts:
    backends = sorted({gpu.backend for gpu in survey.machine.gpus})
    return {"version": survey.description.version, "backend": "+".join(backends) or "CPU"}


def machine_facts(machine: Machine) -> Facts:
    gpus = [
        {"name": "RPC worker" if gpu.remote else gpu.name, "vram": gpu.vram} for gpu in machine.gpus
    ]
    return {
        "os": machine.os,
        "cpu": _cpu_name(),
        "cores": machine.all_cores or machine.cores,
        "ram": machine.ram,
        "gpus": gpus,
    }


def settings_facts(settings: Settings) -> Facts:
    """Results are shared, so they hold no paths, and only enough of a text to tell it apart."""
    values = asdict(settings)
    return values | {name: _shareable(values[name]) for name in KNOBS if KNOBS[name].is_private}


def _shareable(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_shareable, value))
    if not isinstance(value, str):
        return value
    return anonymous(Path(value).name if existing(value) else value)[:_TEXT_START]


def _cpu_name() -> str:
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        listing = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
        if found := re.search(r"^model name\s*: (.+)", listing, re.M):
            return found[1]
    return platform.processor() or platform.machine()

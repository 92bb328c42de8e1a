"""A machine described in a TOML file, for planning somewhere else."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

from tightfit.errors import BadInput
from tightfit.machine.devices import usable_gpus
from tightfit.machine.link import parse_link
from tightfit.machine.machine import Disk, Gpu, Machine, System
from tightfit.toml import read_toml
from tightfit.units import GiB, MiB, parse_bandwidth, parse_size

# From a web page, or from a Chinese keyboard.
_PASTED_SPACES = str.maketrans("\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}", "  ")
_MACHINE_KEYS = (
    *("version", "name", "os", "ram", "ram_available", "ram_bandwidth", "disk_bandwidth"),
    *("cores", "performance_cores", "threads", "gpu"),
)
_GPU_KEYS = (
    *("name", "vram", "vram_used", "bandwidth", "link"),
    *("compute_capability", "backend", "integrated"),
)
_BACKENDS = {name.lower(): name for name in ("CUDA", "Vulkan", "ROCm")}
# Cautious guesses at what the system and the desktop take.
_RAM_USED = {"linux": 2 * GiB, "wsl2": GiB, "windows": 4 * GiB, "macos": 4 * GiB}
_VRAM_USED = {"linux": 400 * MiB, "wsl2": 700 * MiB, "windows": 700 * MiB, "macos": 0}
_LONGEST_VALUE, _MOST_GPUS = 120, 16  # the second is llama.cpp's limit
_LARGEST_SIZE, _BANDWIDTHS = 2**20 * GiB, (1e3, 1e15)


def read_machine(path: Path) -> Machine:
    document = read_toml(path, 'Write each line like ram = "32GiB".')
    try:
        return _machine(_Table(document, _MACHINE_KEYS), path.stem)
    except _Mistake as error:
        raise BadInput(f"{path}: {error}") from None


class _Mistake(Exception):
    pass


class _Table:
    def __init__(self, values: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        self.values = values
        for key in values.keys() - set(allowed):
            close = difflib.get_close_matches(key.lower(), allowed, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(allowed)}."
            raise _Mistake(f"{key[:_LONGEST_VALUE]!r} is not a key that belongs there. {hint}")

    def read(self, key: str, parse: Any = str, example: str | None = None) -> Any:
        """An `example` makes the key required."""
        if key not in self.values:
            if example:
                raise _Mistake(f"{key} is missing. Add a line like {key} = {example}.")
            return None
        value = self.values[key]
        if isinstance(value, dict | list) or (isinstance(value, int) and value.bit_length() > 64):
            raise _Mistake(f"{key} needs one short value, such as a word, a count or a size.")
        text = str(value).strip().translate(_PASTED_SPACES)
        if (
            len(text) > _LONGEST_VALUE
            or not text.replace("\N{ZERO WIDTH JOINER}", "").isprintable()
        ):
            raise _Mistake(f"{key} needs one line of at most {_LONGEST_VALUE} characters.")
        try:
            return parse(text)
        except BadInput as error:
            raise _Mistake(f"{key}: {error}") from None


def _machine(table: _Table, default_name: str) -> Machine:
    if (table.read("version", _count) or 1) > 1:
        raise _Mistake("it is written for a newer tightfit. Upgrade tightfit.")
    system = table.read("os", _system, '"windows"')
    ram = table.read("ram", _size, '"32GiB"')
    # WSL2 gets half of the computer's RAM unless .wslconfig says otherwise.
    given = ram // 2 if system == "wsl2" else ram
    available = table.read("ram_available", _size) or max(given - _RAM_USED[system], given // 2)
    if available > ram:
        raise _Mistake("ram_available is more than ram. Correct one of them.")
    cores = table.read("cores", _count, "8")
    if (fast_cores := table.read("performance_cores", _count) or cores) > cores:
        raise _Mistake("performance_cores is more than cores. Correct one of them.")
    cards = table.values.get("gpu", [])
    cards = [cards] if isinstance(cards, dict) else cards
    if not isinstance(cards, list) or not all(isinstance(card, dict) for card in cards):
        raise _Mistake("each GPU needs a [[gpu]] section of its own, with its name and vram.")
    if len(cards) > _MOST_GPUS:
        raise _Mistake(f"it has {len(cards):,} GPUs. The engine can use {_MOST_GPUS} at most.")
    return Machine(
        name=table.read("name") or default_name,
        os=system,
        ram=ram,
        ram_available=available,
        cores=fast_cores,
        all_cores=cores,
        gpus=usable_gpus(
            [_gpu(_Table(card, _GPU_KEYS), index, system) for index, card in enumerate(cards)]
        ),
        ram_bandwidth=table.read("ram_bandwidth", _bandwidth),
        disk=Disk(bandwidth=table.read("disk_bandwidth", _bandwidth)),
    )


def _gpu(table: _Table, index: int, system: System) -> Gpu:
    name = table.read("name") or f"GPU {index}"
    vram = table.read("vram", _size, '"8GiB"')
    used = table.read("vram_used", _size_or_zero)
    if used is not None and used > vram:
        raise _Mistake("vram_used is more than vram. Correct one of them.")
    others = re.search(r"radeon|amd|intel|arc\b", name, re.I)
    backend = table.read("backend", _backend) or ("Vulkan" if others else "CUDA")
    return Gpu(
        name=name,
        vram=vram,
        vram_used=_VRAM_USED[system] if used is None else used,
        device=f"{backend}{index}",
        bandwidth=table.read("bandwidth", _bandwidth),
        compute_capability=table.read("compute_capability", _version),
        integrated=table.read("integrated", _truth),
        link=table.read("link", parse_link),
    )


def _size(text: str) -> int:
    if not MiB <= (size := parse_size(text)) <= _LARGEST_SIZE:
        raise BadInput(f"no machine has {text}. Write it like 32GiB.")
    return size


def _bandwidth(text: str) -> float:
    if not _BANDWIDTHS[0] <= (speed := parse_bandwidth(text)) <= _BANDWIDTHS[1]:
        raise BadInput(f"no machine moves {text}. Write it like 192GB/s or 550MB/s.")
    return speed


def _size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0\s*([kmg]i?b?)?", text, re.I) else parse_size(text)


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,3}", text, re.A):
        raise BadInput(f"{text!r} is not a whole number above 0.")
    return int(text)


def _system(text: str) -> System:
    if text.lower() not in get_args(System):
        raise BadInput(f"{text!r} is not one of {', '.join(get_args(System))}.")
    return cast(System, text.lower())


def _backend(text: str) -> str:
    if text.lower() not in _BACKENDS:
        raise BadInput(f"{text!r} is not one of {', '.join(_BACKENDS)}.")
    return _BACKENDS[text.lower()]


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise BadInput(f"{text!r} is neither true nor false.")
    return text.lower() == "true"


def _version(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,2})(?:\.(\d))?", text, re.A)):
        raise BadInput(f'{text!r} is not a version. Write it like "6.1".')
    return int(match[1]), int(match[2] or 0)

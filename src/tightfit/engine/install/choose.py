"""The build that suits a machine's system, cards and driver."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tightfit.engine.install.cuda import RELEASES, WHEELS, CudaBuild, Version, dotted
from tightfit.errors import BadInput
from tightfit.machine.machine import Gpu, System

Kind = Literal["server", "wheel"]

BACKENDS: tuple[str, ...] = ("cuda12", "cuda13", "vulkan", "cpu")
_OLDEST_VULKAN_DRIVER = (11, 0)  # the engine needs Vulkan 1.2, which NVIDIA added in early 2020
_OTHER_VENDORS = "for an AMD or Intel card, pass --backend vulkan"
_OWN_BUILD = "build llama.cpp yourself and pass --engine PATH"


@dataclass(frozen=True)
class Build:
    name: str
    reason: str
    kind: Kind
    # Where a card depends on the driver compiling PTX: the newest toolkit that it understands.
    newest_toolkit: Version | None = None


def choose_build(
    system: System, cards: Sequence[Gpu], backend: str | None = None, *, processor: str = ""
) -> Build:
    """`processor` is as `platform.machine()` names it; this machine's by default."""
    _check_supported(system, processor or platform.machine(), backend)
    kind: Kind = "server" if system == "windows" else "wheel"
    cards = [card for card in cards if not card.remote and not card.integrated]
    nvidia = [card for card in cards if card.compute_capability or card.backend == "CUDA"]
    if backend == "vulkan":
        return Build("vulkan", "You asked for Vulkan, which drives any vendor's card.", kind)
    if backend == "cpu" or not (backend or cards):
        return _cpu_build(kind, forced=bool(backend))
    if nvidia:
        return _nvidia_build(system, kind, nvidia, backend)
    if backend:
        raise BadInput(
            f"--backend {backend} needs an NVIDIA card, and none was found. Install NVIDIA's "
            f"driver and check it with nvidia-smi; {_OTHER_VENDORS}."
        )
    return Build("vulkan", f"Vulkan drives the {cards[0].name}, which has no CUDA.", kind)


def _check_supported(system: System, processor: str, backend: str | None) -> None:
    if backend and backend not in BACKENDS:
        raise BadInput(f"There is no {backend!r} build. Choose one of {', '.join(BACKENDS)}.")
    if system == "macos":
        raise BadInput(
            "There is nothing to install on macOS: xllamacpp's own build for it is already "
            "embedded. For another llama-server, pass --engine PATH."
        )
    if processor.lower() not in ("x86_64", "amd64"):
        raise BadInput(
            f"tightfit installs engines for x86-64 only, and this processor is {processor}. "
            f"Take a release from https://github.com/ggml-org/llama.cpp/releases, or {_OWN_BUILD}."
        )


def _cpu_build(kind: Kind, forced: bool) -> Build:
    if kind == "wheel":
        raise BadInput(
            f"{'' if forced else 'No NVIDIA card was found. '}On Linux the embedded engine is the "
            f"CPU build, so there is nothing to install; {_OTHER_VENDORS}."
        )
    if forced:
        return Build("cpu", "You asked for the CPU build, which can take the pager.", kind)
    reason = f"No NVIDIA card was found, and the CPU build can take the pager; {_OTHER_VENDORS}."
    return Build("cpu", reason, kind)


def _nvidia_build(system: System, kind: Kind, cards: list[Gpu], backend: str | None) -> Build:
    builds = RELEASES if kind == "server" else WHEELS
    usable = [build for build in builds if not _obstacle(build, cards)]
    driver = min((card.cuda_version for card in cards if card.cuda_version), default=None)
    if wanted := [build for build in usable if backend in (None, build.name)]:
        best = max(wanted, key=lambda build: _merit(build, cards, driver))
        limit = None if all(map(best.is_native, cards)) else driver
        return Build(best.name, _reason(best, builds, cards), kind, limit)

    refused = next(build for build in builds if backend in (None, build.name))
    obstacle = _obstacle(refused, cards)
    # NVIDIA ships no Vulkan driver for WSL2.
    vulkan = system != "wsl2" and (not driver or driver >= _OLDEST_VULKAN_DRIVER)
    curable = all(map(refused.has_code_for, cards))
    if vulkan and not backend:
        advice = "; a newer NVIDIA driver would allow CUDA" if curable else ""
        return Build("vulkan", f"Vulkan, because {obstacle}{advice}.", kind)
    ways_out = [f"pass --backend {build.name}" for build in usable]
    if curable:
        ways_out.append(f"update NVIDIA's driver{' in Windows' if system == 'wsl2' else ''}")
    if vulkan:
        ways_out.append("pass --backend vulkan")
    advice = ", or ".join(ways_out) or _OWN_BUILD
    raise BadInput(f"Cannot install: {obstacle}. {advice[0].upper()}{advice[1:]}.")


def _obstacle(build: CudaBuild, cards: list[Gpu]) -> str | None:
    return next(filter(None, map(build.obstacle, cards)), None)


def _merit(build: CudaBuild, cards: list[Gpu], driver: Version | None) -> tuple[int, Version]:
    """Machine code first, then the newest toolkit that the driver knows. Ties go to CUDA 12."""
    if not driver or not all(card.compute_capability for card in cards):
        return 0, (0, 0)
    return sum(map(build.is_native, cards)), build.toolkit if build.toolkit <= driver else (0, 0)


def _reason(chosen: CudaBuild, builds: Sequence[CudaBuild], cards: list[Gpu]) -> str:
    names = " and the ".join(dict.fromkeys(card.name for card in cards))
    reason = f"The CUDA {dotted(chosen.toolkit)} build has code for the {names}"
    if not all(map(chosen.is_native, cards)):
        reason += ", which the driver compiles on the first start"
    newer = _obstacle(builds[-1], cards)
    return f"{reason}; {newer}." if newer else f"{reason}."

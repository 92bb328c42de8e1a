"""Check this machine: its engine, its memory and its disks."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tightfit.doctor.disks import disk_findings, measure_disks, slow_disk
from tightfit.doctor.dry_start import DryStart
from tightfit.doctor.finding import Checkup, Finding, worst_first
from tightfit.engine.catalogue import named_driver
from tightfit.engine.install.cuda import RELEASES
from tightfit.errors import TightfitError
from tightfit.families import family_of
from tightfit.machine.devices import usable_gpus
from tightfit.machine.machine import Gpu, Machine
from tightfit.machine.nvml import nvidia_cards
from tightfit.machine.probe import probe
from tightfit.machine.wsl import configured_memory
from tightfit.model.model import Model
from tightfit.runtime.upgrade import advice_once_installed
from tightfit.units import format_size

_INSTALL = "`tightfit engine install` fetches a build that suits this machine."


def check_this_machine(engine: str | None, model: Model | None, conversations: Path) -> Checkup:
    named = named_driver(engine) if engine else None  # a mistyped one is bad input, not a finding
    family = family_of(named, model)
    cards, machine, facts = nvidia_cards(), probe(), {}
    findings = list(wsl_cap(machine, configured_memory() if machine.os == "wsl2" else None))
    try:
        choice = family.strategy().choose_engine(engine)
        driver, description = choice.driver, choice.description
        findings += map(_broken, choice.broken)
        machine = probe(gpus=usable_gpus(description.devices, cards))
        facts["engine"] = f"{driver.name} ({description.version})"
        its_facts, its_findings = family.examiner().check_engine(choice, machine, cards)
        facts |= its_facts
        findings += its_findings
    except TightfitError as error:
        findings.append(_broken(str(error)))
    disks = measure_disks(model.path if model else None, conversations)
    findings += disk_findings(disks, machine.os)
    return Checkup(machine, facts, disks, worst_first(findings))


def _broken(problem: str) -> Finding:
    message, _, fix = problem.partition("\n")
    return Finding("engine-broken", "error", message, fix or _INSTALL)


def check_described(machine: Machine) -> Checkup:
    """The little that a machine file tells."""
    findings = list(wsl_cap(machine, None)) if machine.ram_available <= machine.ram // 2 else []
    for card in machine.gpus:
        if card.backend == "CUDA" and (obstacle := RELEASES[-1].obstacle(card)):
            message = f"Not every build can use this card: {obstacle}."
            findings.append(Finding("needs-older-cuda", "info", message, _INSTALL))
    findings += slow_disk("The model's disk", machine.disk.bandwidth)
    return Checkup(machine, {}, (), worst_first(findings))


def engine_findings(started: DryStart, machine: Machine, cards: Sequence[Gpu]) -> Iterator[Finding]:
    for card in () if machine.gpus else cards:
        obstacle = RELEASES[-1].obstacle(card)
        yield Finding(
            "gpu-not-used",
            "warning",
            f"The engine cannot use the {card.name}, so everything runs on the CPU."
            + (f" If you fetch one yourself, {obstacle}." if obstacle else ""),
            advice_once_installed() or _INSTALL,
        )
    features = re.search(r"system_info:.*\bCPU : (.*)", started.log)
    if features and "SSE" in features[1] and "AVX2 = 1" not in features[1]:
        yield Finding(
            "no-avx2",
            "warning",
            "The engine runs without AVX2, which about halves the speed of what is on the CPU.",
            f"Unless the CPU lacks it, use --engine embedded, or another build. {_INSTALL}",
        )
    if started.no_pager:
        yield Finding(
            "pager-unavailable",
            "warning",
            f"The pager cannot attach: {started.no_pager}.",
            "A model that fits on the GPU does not need it. Without it, tightfit's CPU operators "
            "are off too, and a model larger than memory is several times slower.",
        )


def wsl_cap(machine: Machine, configured: str | None) -> Iterator[Finding]:
    if machine.os == "wsl2":
        cause = f".wslconfig sets {configured}" if configured else "by default, half of the RAM"
        yield Finding(
            "wsl-memory-cap",
            "info" if configured else "warning",
            f"WSL2 caps its memory ({cause}), which leaves {format_size(machine.ram_available)} "
            "available. Beyond that, a server ends with only `Killed`.",
            "To raise it, set `memory=` under [wsl2] in %UserProfile%\\.wslconfig, and run "
            "`wsl --shutdown`.",
        )

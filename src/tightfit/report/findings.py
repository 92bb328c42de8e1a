"""The doctor's reports, in words and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import click

from tightfit.doctor.examine import Verdict
from tightfit.doctor.finding import Checkup, Finding
from tightfit.doctor.rewrite import LeftOut
from tightfit.doctor.scripts.invocation import shown
from tightfit.plan.plan import RAM
from tightfit.units import format_size

_COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}
_PARTS = {"weights": "weights", "kv": "KV cache", "compute": "compute buffers", "vision": "vision"}


def file_json(
    verdicts: Sequence[Verdict], commands: Sequence[str], logged: Sequence[Finding]
) -> dict[str, Any]:
    """The settings and the command at the top are the first command's; the findings are all."""
    each = [_verdict_json(*pair) for pair in zip(verdicts, commands, strict=True)]
    findings = [finding for verdict in verdicts for finding in verdict.findings]
    return {
        "settings": each[0]["settings"] if each else {},
        "findings": list(map(_finding_json, (*findings, *logged))),
        "command": commands[0] if commands else None,
        "commands": each,
    }


def checkup_json(checkup: Checkup) -> dict[str, Any]:
    return {
        "settings": {},
        "findings": list(map(_finding_json, checkup.findings)),
        "machine": {
            key: x for key, x in asdict(checkup.machine).items() if key not in ("disk", "offered")
        },
        "disks": [{"holds": x.holds, "path": x.path, **asdict(x.disk)} for x in checkup.disks],
        **checkup.facts,
    }


def verdict_lines(verdict: Verdict, command: str, log_follows: bool) -> Iterator[str]:
    case = verdict.case
    invocation, settings, budget = case.launch.invocation, case.settings, case.outcome.budget
    name = f"{invocation.name}: " if invocation.name else ""
    name += f"Choice {invocation.choice}: " if invocation.choice else ""
    title = f"{name}{invocation.program} at line {invocation.line}, on {case.machine.name}"
    yield click.style(title, bold=True)
    context = f"{settings.context:,} tokens of context" if settings.context else "Its own context"
    if settings.slots > 1:
        context += f" {'shared by' if settings.kv_unified else 'in each of'} {settings.slots} slots"
    yield f"  {context}, {'/'.join(dict.fromkeys((settings.kv_k, settings.kv_v)))} KV cache"
    if budget:
        devices = [*(gpu.device for gpu in case.outcome.gpus), RAM]
        for device, tier in zip(devices, (*budget.gpus, budget.ram), strict=True):
            parts = (
                f"{x} {format_size(size)}" for key, x in _PARTS.items() if (size := tier.parts[key])
            )
            yield (
                f"  {device:<5} {format_size(tier.used - tier.prompt_cache - tier.checkpoints)} of "
                f"{format_size(tier.capacity)} free, estimated: {', '.join(parts) or 'unused'}"
            )
    if verdict.findings or not log_follows:
        yield from finding_lines(verdict.findings)
    yield from () if invocation.is_own else ("", "With tightfit:", f"  {command}")
    yield from (f"  {line}" for line in left_out_lines(verdict.rewrite.left_out, briefly=True))


def left_out_lines(left_out: Sequence[LeftOut], briefly: bool = False) -> Iterator[str]:
    """`briefly`, where the findings have just been given in full."""
    for reason, code in dict.fromkeys((each.reason, each.code) for each in left_out):
        settings = ", ".join(each.setting for each in left_out if each.reason == reason)
        because = f" ({code})." if code else ":"
        yield f"Left out {settings}{because}" + ("" if code and briefly else f" {reason}")


def finding_lines(findings: Sequence[Finding], numbered: bool = False) -> Iterator[str]:
    for finding in findings:
        severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
        yield f"\n{severity} {finding.code}" + f", line {finding.line}" * numbered
        yield from (f"  {finding.message}", f"  Fix: {finding.fix}")
    if not findings:
        yield "\nNothing wrong was found."


def checkup_lines(checkup: Checkup) -> Iterator[str]:
    machine = checkup.machine
    yield click.style(f"{machine.name[:1].upper()}{machine.name[1:]}", bold=True)
    rows = [
        ("system", f"{machine.os}, {machine.cores} cores"),
        ("RAM", f"{format_size(machine.ram_available)} available of {format_size(machine.ram)}"),
        *(("GPU", f"{gpu.name}, {format_size(gpu.vram)}") for gpu in machine.gpus),
        *checkup.facts.items(),
    ]
    for each in checkup.disks:
        speed = each.disk.bandwidth
        measured = f"reads {speed / 1e6:,.0f} MB/s" if speed else "could not be measured"
        rows.append((each.holds, f"{each.path}: its disk {measured}"))
    yield from (f"  {label:<14}{text}" for label, text in rows)
    yield from finding_lines(checkup.findings)


def _verdict_json(verdict: Verdict, command: str) -> dict[str, Any]:
    launch, budget = verdict.case.launch, verdict.case.outcome.budget
    return {
        "name": launch.invocation.name or launch.invocation.choice,
        "line": launch.invocation.line,
        "program": launch.invocation.program,
        "model": launch.model and shown(launch.model),
        "settings": asdict(verdict.case.settings),
        "gpus": budget and [asdict(tier) for tier in budget.gpus],
        "ram": budget and asdict(budget.ram),
        "reservation": budget and budget.reservation,
        "findings": list(map(_finding_json, verdict.findings)),
        "command": command,
        "left_out": [asdict(each) for each in verdict.rewrite.left_out],
    }


def _finding_json(finding: Finding) -> dict[str, Any]:
    return {key: value for key, value in asdict(finding).items() if key != "harmful"}

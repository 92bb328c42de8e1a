"""A repository's quantisations side by side, and the one to download."""

from collections.abc import Iterator

import click
from rich.cells import cell_len

from tightfit.model.own import TIGHTFIT
from tightfit.model.precision import Quantisation
from tightfit.plan.plan import Plan, Speed
from tightfit.report.plan import rounded
from tightfit.report.tables import one_line
from tightfit.runtime.comparing import Shortlist, weights_by_tier
from tightfit.units import GiB

_HEADS = (
    *("Quantisation", "Size", "Bits", "VRAM", "RAM", "Disk"),
    *("Context", "KV", "Longest", "Prompts", "Answers"),
)
_LEGEND = (
    "Size, and the weights in VRAM, in RAM and on disk, are in GiB. Speeds are estimates in "
    "tokens/s, with the context empty / full."
)


def shortlist_page(shortlist: Shortlist) -> Iterator[str]:
    machine = next(plan.machine for _, plan in shortlist.rows if plan)
    chosen, default = shortlist.recommendation.file, shortlist.default
    yield click.style(f"The files of {shortlist.repository} on {machine.name}", bold=True)
    table = [list(_HEADS), *(_cells(*row) for row in shortlist.rows)]
    widths = [
        max(cell_len(row[column]) for row in table if column < len(row))
        for column in range(len(_HEADS))
    ]
    remarks = ["", *(_remark(file, plan, file is chosen) for file, plan in shortlist.rows)]
    for (name, *figures), remark in zip(table, remarks, strict=True):
        padded = (cell.rjust(width) for cell, width in zip(figures, widths[1:], strict=False))
        yield "  ".join([name + " " * (widths[0] - cell_len(name)), *padded, remark]).rstrip()
    yield from (_LEGEND, "")
    if chosen:
        yield click.style(f"Recommended: {one_line(str(chosen.spec))}", bold=True)
    yield one_line(shortlist.recommendation.reason)
    if chosen and default and chosen is not default:
        yield (
            f"Give `pull`, `run` or `serve` that whole name: {shortlist.repository} alone means "
            f"{one_line(default.spec.quant)}."
        )


def _cells(file: Quantisation, plan: Plan | None) -> list[str]:
    cells = [one_line(file.spec.quant), _gibibytes(file.size)]
    if not plan:
        return cells
    longest = f"{plan.longest_context:,}" if plan.longest_context else "-"
    if not plan.fits:
        return [*cells, f"{file.bits:.1f}", *"-" * 5, longest, "-", "-"]
    return [
        *(*cells, f"{file.bits:.1f}", *map(_gibibytes, weights_by_tier(plan).values())),
        *(f"{plan.settings.context:,}", plan.settings.kv_k, longest),
        *(_speeds(plan.prefill), _speeds(plan.speed)),
    ]


def _remark(file: Quantisation, plan: Plan | None, is_chosen: bool) -> str:
    remarks = {
        "recommended": is_chosen,
        "default": file.is_default,
        "stored" if file.stored_by == TIGHTFIT else f"stored by {file.stored_by}": file.stored_by,
        "does not fit": plan and (not plan.fits or plan.is_forced),
        one_line(file.error or ""): file.error,
    }
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def _gibibytes(size: int) -> str:
    return f"{size / GiB:.{1 if size >= GiB else 2}f}" if size else "-"


def _speeds(speed: Speed | None) -> str:
    return f"{rounded(speed.at_start)} / {rounded(speed.at_full_context)}" if speed else "-"

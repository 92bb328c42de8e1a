"""A run as Markdown for a forum, and as CSV for a spreadsheet. Text stays text in both."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.cells import cell_len

from tightfit.measure.compare import Comparison
from tightfit.measure.records import Run
from tightfit.measure.result import Result
from tightfit.report.results import Table, comparison_table, conditions, results_table

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# Underscores mark nothing up inside a word, and `@ ` mentions nobody.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|@(?=\w)")
_FIGURE = re.compile(r"[\d,.]+( ± [\d,.]+|%| \w+)?|")


def markdown(run: Run, comparisons: Sequence[Comparison] = ()) -> Iterator[str]:
    yield from markdown_table(results_table(run.results))
    if comparisons:
        yield from ("", *markdown_table(comparison_table(comparisons)))
    yield ""
    for name, text in (*conditions(run.results), ("tightfit", f"{run.tightfit}, {run.time[:10]}")):
        yield f"- {name}: {_escaped(text)}"


def markdown_table(table: Table) -> Iterator[str]:
    """Padded, so that it reads well in a terminal too."""
    if not table:
        return
    head, *rows = [[_escaped(cell) for cell in row] for row in table]
    columns = list(zip(head, *rows, strict=True))
    widths = [max(3, *map(cell_len, column)) for column in columns]
    widths[-1] = min(widths[-1], 40)
    right = [all(map(_FIGURE.fullmatch, column[1:])) for column in columns]
    rule = ["-" * (n - 1) + (":" if flush else "-") for n, flush in zip(widths, right, strict=True)]
    for row in (head, rule, *rows):
        padded = (
            " " * (width - cell_len(cell)) * flush
            + cell
            + " " * (width - cell_len(cell)) * (not flush)
            for cell, width, flush in zip(row, widths, right, strict=True)
        )
        yield f"| {' | '.join(padded)} |"


def one_line(text: str) -> str:
    """Replace the characters that would break a line or steer a terminal."""
    return _CONTROLS.sub(" ", text)


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def as_csv(run: Run) -> str:
    rows = [_flattened(result) for result in run.results]
    names = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a cell.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([map(_inert, names), *([_inert(row.get(n)) for n in names] for row in rows)])
    text = output.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # or Excel would not take it for UTF-8


def _flattened(result: Result) -> dict[str, Any]:
    row = {"test": result.workload.label, **asdict(result)}
    row["repetitions"], recall = len(row.pop("samples")), row.pop("recall")
    row["facts_recalled"] = sum(fact["found"] for fact in recall) if recall else None
    row["varied"] = result.variant
    for group in ("model", "engine", "machine", "settings"):
        prefix = "" if group == "settings" else f"{group}_"
        row |= {prefix + name: value for name, value in row.pop(group).items()}
    return row


def _inert(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = re.sub(r";(?=\s*[=+@-])", ";'", _CONTROLS.sub(" ", text))
    return f"'{text}" if re.match(r"\s*[=+@\uff1d\uff0b\uff0d\uff20-]", text) else text

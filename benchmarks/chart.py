"""Draw the README's chart from the table that speed.py printed, which docs/benchmarks.md holds.

uv run python benchmarks/chart.py
"""

import re
from pathlib import Path

import jinja2

from tightfit.report.charts import BarChart, Mark

HERE = Path(__file__).parent
PAGE, CHART = (HERE.parent / "docs" / name for name in ("benchmarks.md", "speed.svg"))
LEVEL = "avx512-vnni"

Row = dict[str, str]  # cells by their columns' headings

_FILLED, _SHORT = "6 GiB, 100,000 filled", "6 GiB"
# Each panel's title, and the first two cells of its row.
_PANELS = {
    "Writing, with 100,000 tokens of context": (_FILLED, "decode"),
    "Reading a prompt of 64, with 100,000 of context": (_FILLED, "prompt of 64"),
    "Writing, with a short context": (_SHORT, "decode"),
    "Reading a prompt of 512, with a short context": (_SHORT, "prompt of 512"),
}


def speed_rows(page: str) -> dict[tuple[str, str], Row]:
    """Return the rows of the page's table of speeds, by their first two cells."""
    table = next(block for block in page.split("\n\n") if "| The peer |" in block)
    header, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return {(row[0], row[1]): dict(zip(header, row, strict=True)) for row in rows}


def panels(page: str) -> list[BarChart]:
    rows, charts = speed_rows(page), []
    for title, (memory, measure) in _PANELS.items():
        row = rows[memory, measure]
        on_mmap = rows.get((memory, f"{measure}, against stock on mmap"), {})
        cells = {
            "tightfit, in 6 GiB": row[LEVEL],
            "llama.cpp, mmap in 6 GiB": on_mmap.get("The engine", ""),
            "llama.cpp, all in RAM": row["The engine"],
            "ik_llama.cpp, all in RAM": row["The peer"],
        }
        # A cell starts with the median, the lowest and the highest of the runs.
        figures = {label: re.findall(r"[\d.]+", cell)[:3] for label, cell in cells.items()}
        top = max(float(each) for three in figures.values() for each in three)
        charts.append(
            BarChart(title, [_mark(label, three, top) for label, three in figures.items()])
        )
    return charts


def _mark(label: str, figures: list[str], top: float) -> Mark:
    if not figures:
        return Mark(label, "not measured", 0, 0, 0)
    return Mark(label, figures[0], *(100 * float(each) / top for each in figures))


def draw(page: str) -> str:
    text = (HERE / "chart.svg.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(panels=panels(page)) + "\n"


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")

"""A run as one page that needs no other file, and runs no script."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2

from tightfit.measure.compare import Comparison
from tightfit.measure.records import Run
from tightfit.report import charts
from tightfit.report.results import comparison_table, conditions, results_table


def html_page(run: Run, comparisons: Sequence[Comparison] = ()) -> str:
    results = run.results
    sections: dict[str, Sequence[charts.BarChart | charts.LineChart]] = {
        "Speed by depth": list(charts.by_depth(results)),
        "Speed by setting": list(charts.by_setting(results)),
        "Speed by prompt": list(charts.by_prompt(results)),
    }
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = (files("tightfit.report") / "page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        run=run,
        name=results[0].model.get("name", "") if results else "",
        conditions=list(conditions(results)),
        sections=sections if any(sections.values()) else {"Speed": list(charts.by_test(results))},
        results=results_table(results),
        comparison=comparison_table(comparisons) if comparisons else None,
    )

"""`tightfit bench`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import Parsed, Request
from tightfit.cli.starting import loader_for, offer_better_engine, say, verbose_option
from tightfit.cli.sweeps import sweep, sweep_options, with_switch_values
from tightfit.errors import BadInput
from tightfit.home import expand_user
from tightfit.measure import corpus
from tightfit.measure.bench import Bench
from tightfit.measure.compare import compare as compare_runs
from tightfit.measure.connect import url_target
from tightfit.measure.ids import read_ids
from tightfit.measure.records import Run, find_run, read_run, stored_runs
from tightfit.measure.result import Result
from tightfit.measure.sweep import parse_pairs, sweep_of
from tightfit.measure.workload import SUITES, choose_workloads
from tightfit.parsers import one_of, whole
from tightfit.report.html import html_page
from tightfit.report.tables import as_csv, markdown, markdown_table
from tightfit.runtime.launch import Running
from tightfit.runtime.loader import Loader
from tightfit.runtime.survey import Survey, survey
from tightfit.units import parse_tokens

_COUNTS = Parsed(sweep_of(parse_tokens), "N,N")


class _BenchCommand(ModelCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, with_switch_values(args))


@sweep_options
@click.command(cls=_BenchCommand)
@click.option("--url", metavar="URL", help="Measure the OpenAI-compatible server there instead.")
@click.option("-p", "--n-prompt", type=_COUNTS, help="Prompt lengths; 0 for none. Default: 512.")
@click.option("-n", "--n-gen", type=_COUNTS, help="Answer lengths; 0 for none. Default: 128.")
@click.option(
    "-pg", "pairs", type=Parsed(parse_pairs, "P,G"), multiple=True, help="A prompt and its answer."
)
@click.option("-d", "--n-depth", type=_COUNTS, help="Tokens already in the context. Default: 0.")
@click.option(
    "--fill", is_flag=True, help="Really fill each depth, even where that takes minutes or hours."
)
@click.option(
    "-r", "--repetitions", type=Parsed(whole(1, 1000), "N"), help="Default: 5, or 3 with --suite."
)
@click.option("--no-warmup", is_flag=True, help="Time the first request too.")
@click.option(
    "--suite",
    type=Parsed(sweep_of(one_of(*SUITES)), "NAME,NAME"),
    multiple=True,
    help="short (three prompts), long (pp96000+tg2048) or recall (hidden facts).",
)
@click.option("--corpus", "ids", type=Path, metavar="FILE", help="Take prompts from an .ids file.")
@click.option("-o", "--output", type=click.Choice(["md", "csv", "json"]), help="Default: md.")
@click.option("--report", type=Path, metavar="FILE", help="Also write an HTML page with charts.")
@click.option("--compare", metavar="RUN", help="Against a stored run: its ID, `last`, or a file.")
@click.option("--from", "stored", metavar="RUN", help="Show a stored run instead of measuring.")
@click.option("--list", "listing", is_flag=True, help="List the stored runs.")
@verbose_option
def bench(
    output: str | None,
    as_json: bool,
    report: Path | None,
    compare: str | None,
    stored: str | None,
    listing: bool,
    **values: Any,
) -> None:
    """Measure MODEL as it would be served, or the server at --url.

    A flag takes a list or a range, as in llama-bench: `-t 4,8`, `-ngl 10-30+5`, `-ub 128-1024*2`,
    `--repack 0,1`. Every combination is measured, and the results are stored.
    """
    if as_json and output not in (None, "json"):
        raise BadInput(f"--json and -o {output} ask for two formats. Give only one.")
    if output == "csv" and compare:
        raise BadInput("The CSV has no place for --compare. Use -o md or -o json.")
    if (listing + bool(stored) + bool(values["model"] or values["url"])) != 1:
        raise BadInput("Give one of: a MODEL or a --url to measure, --from RUN, and --list.")
    if listing:
        return _list_runs(as_json or output == "json")
    if report:
        _check_report(report := expand_user(report))
    other = find_run(compare) if compare is not None else None
    run = find_run(stored) if stored else _measure(values)
    comparisons = compare_runs(run.results, other.results) if other else []
    if as_json or output == "json":
        compared = {"comparison": [asdict(each) for each in comparisons]} if other else {}
        click.echo(json.dumps(run.as_json() | compared, indent=2))
    elif output == "csv":
        click.echo(as_csv(run), nl=False)
    else:
        click.echo("\n".join(markdown(run, comparisons)))
    if report:
        report.write_text(html_page(run, comparisons), encoding="utf-8", errors="replace")
    if not (stored or all(result.passed for result in run.results)):
        click.get_current_context().exit(1)
    return None


def _check_report(path: Path) -> None:
    """Before the hours of measuring."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--report writes a web page, and {path} is not named like one. Add .html.")
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}: it is a folder, or its folder is missing.")


def _list_runs(as_json: bool) -> None:
    runs = []
    for path in stored_runs():
        try:
            run = read_run(path)
        except BadInput as error:
            say(str(error))
            continue
        model = run.results[0].model.get("name", "") if run.results else ""
        tests = list(dict.fromkeys(result.workload.label for result in run.results))
        runs.append({"id": run.id, "model": str(model), "tests": tests})
    if as_json:
        click.echo(json.dumps({"runs": runs}, indent=2))
    else:
        rows = [[str(each["id"]), str(each["model"]), ", ".join(each["tests"])] for each in runs]
        click.echo("\n".join(markdown_table([["id", "model", "tests"], *rows])))


def _measure(values: dict[str, Any]) -> Run:
    """Stored after each result, so that Ctrl-C loses only the one under way."""
    ids, suites = values.pop("ids"), [*chain(*values.pop("suite"))]
    ids = ids and read_ids(expand_user(ids))
    workloads = choose_workloads(
        *(values.pop("n_prompt"), values.pop("n_gen"), [*chain(*values.pop("pairs"))]),
        *(values.pop("n_depth") or [0], suites, ids.name if ids else corpus.NAME),
    )
    repetitions = values.pop("repetitions") or (3 if suites else 5)
    job = Bench(workloads, repetitions, not values.pop("no_warmup"), ids, say, values.pop("fill"))
    run, is_stored = Run.begin(), False
    try:
        for result in (_of_server if values["url"] else _of_model)(job, values):
            run.results.append(result)
            try:
                run.save()
                is_stored = True
            except OSError as error:
                say(f"The results could not be stored: {error.strerror}.")
    finally:
        if is_stored:
            say(f"Stored as {run.id}.")
    return run


def _of_server(job: Bench, values: dict[str, Any]) -> Iterator[Result]:
    own = ("url", "model", "api_key", "verbose")
    flags = {each.name: each.opts[-1] for each in click.get_current_context().command.params}
    if given := [flags[name] for name, value in values.items() if value and name not in own]:
        raise BadInput(f"A server at --url has its own settings. Leave out {', '.join(given)}.")
    key = values["api_key"]
    with url_target(values["url"], key, values["model"]) as (target, build):
        yield from job.on_server(target, build, [key or "", target.http.base_url.host])


def _start(loader: Loader, found: Survey, state_folder: Path | None) -> Running:
    return replace(loader, state_folder=state_folder).start(found)


def _of_model(job: Bench, values: dict[str, Any]) -> Iterator[Result]:
    variants = [(varied, Request.of(single)) for varied, single in sweep(values)]
    model = variants[0][1].open_chat_model()
    for index, (varied, request) in enumerate(variants):
        found = survey(model, request.goal, request.setup)
        if index == 0:  # one engine for the whole sweep
            found = offer_better_engine(found, request.goal)
        suited = replace(request, goal=job.suited_goal(found, request.goal))
        start = partial(_start, loader_for(model, suited, values["verbose"]), found)
        yield from job.on_engine(found, start, varied)

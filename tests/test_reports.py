"""Sweeps, the corpus, stored results, and their tables and page."""

import csv
import hashlib
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from support.native import missing
from tightfit.errors import BadInput
from tightfit.measure import corpus
from tightfit.measure.compare import compare
from tightfit.measure.ids import read_ids
from tightfit.measure.recall import hide_facts, names_only
from tightfit.measure.records import Run, read_run
from tightfit.measure.result import Result
from tightfit.measure.sample import Sample
from tightfit.measure.sweep import sweep_of
from tightfit.measure.workload import Workload, choose_workloads
from tightfit.report.charts import by_setting
from tightfit.report.html import html_page
from tightfit.report.results import settings_text
from tightfit.report.tables import as_csv, markdown
from tightfit.runtime import privacy
from tightfit.units import parse_tokens

HOSTILE = '=1+1;@SUM(A1)|<img src=x onerror="document.title=1">\n*a* [b](c) `d` 模型'
STORED = Path(__file__).parent / "data" / "results-v1.json"


def result(speeds=(10, 11), depth=0, source="corpus-1", **fields):
    samples = [Sample(100, depth, 10 / speed, 11, 10 / speed, 1.0) for speed in speeds]
    return Result(100, 11, depth, source, **fields).with_samples(samples)


@pytest.fixture
def hostile():
    conditions = {"model": {"name": HOSTILE}, "engine": {"version": HOSTILE}}
    rows = [
        result((speed, speed + 1), depth, source, varied={"-ot": text}, **conditions)
        for text, speed in ((HOSTILE, 10), ("b", 20))
        for depth, source in ((0, "corpus-1"), (4096, "corpus-1"), (0, "code"), (0, "list"))
    ]
    return Run("id", "2026-12-25", "0.1.0", [*rows, result((), error=HOSTILE, **conditions)])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2, 4", [1, 2, 4]),
        ("3-5", [3, 4, 5]),
        ("10-22+5,1k", [10, 15, 20, 1024]),
        ("128-1k*2", [128, 256, 512, 1024]),
    ],
)
def test_lists_and_ranges(text, values):
    assert sweep_of(parse_tokens)(text) == values


@pytest.mark.parametrize("text", ["", "1,", "0-8*2", "1-8*1", "1-8+0", "1-99999", "4,096"])
def test_lists_that_would_mislead_or_never_end(text):
    with pytest.raises(BadInput):
        sweep_of(parse_tokens)(text)


def test_the_defaults_are_llama_benchs_and_the_long_suite_is_the_reported_run():
    assert choose_workloads() == [Workload(512, 0), Workload(0, 128)]
    assert choose_workloads(suites=["long"]) == [Workload(96_000, 2048)]
    assert choose_workloads(pairs=[(9, 8)], suites=["long"]) == [Workload(9, 8)]


def test_the_corpus_never_changes_under_its_name():
    digest = hashlib.sha256(corpus.text(100_000, 1).encode()).hexdigest()[:16]
    assert (corpus.NAME, digest) == ("corpus-1", "de211103ed729c5e")


def test_facts_lie_at_their_depths_and_only_the_right_code_counts():
    text = hide_facts(corpus.text(200_000, 0))
    places = [text.index(city) / len(text) for city in ("Lisbon", "Osaka", "Tallinn")]
    assert places == pytest.approx([0.05, 0.5, 0.95], abs=0.02)
    assert names_only("It is 739,104.", "739104")
    assert not names_only("739104 or 582617", "739104")


def test_ids_are_read_as_people_save_them(tmp_path):
    (path := tmp_path / "a.ids").write_bytes(b"\xef\xbb\xbf[1, 2,\r\n30]\r\n")
    assert read_ids(path).tokens == [1, 2, 30]
    path.write_bytes(b"1 2\n3.5")
    with pytest.raises(BadInput, match=r"line 2: '3\.5' is not a token id"):
        read_ids(path)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (r"cannot open 'C:\Users\Ada Byron\AI Models\q.gguf' now", "cannot open 'q.gguf' now"),
        ("/home/ada/my models/q.gguf is bad", "q.gguf is bad"),
        (r"\\nas\ada\q.gguf", "q.gguf"),
        ("at http://ada-pc:8080/v1 or 10.0.0.2:50052", "at … or …"),
        ("Ada_finetune, Canada", "…_finetune, Canada"),
        ("12 t/s and 3 MB/s for org/repo", "12 t/s and 3 MB/s for org/repo"),
    ],
)
def test_paths_addresses_and_the_users_name_are_left_out(text, kept, monkeypatch):
    monkeypatch.setattr(privacy.getpass, "getuser", lambda: "ada")
    assert privacy.anonymous(text) == kept


def test_a_comparison_names_what_else_changed_and_what_forbids_a_ratio():
    before = result(settings={"threads": 4})
    (faster,) = compare([result((20, 22), settings={"threads": 8})], [result(depth=9), before])
    assert [(each.ratio, each.beyond_noise) for each in faster.ratios] == [(2, True)] * 2
    assert faster.differences == ["threads is 8, and was 4"]
    assert compare([result((10.5, 11))], [before])[0].ratios[0].beyond_noise is False
    changes = {"clock": "client"}, {"generated_tokens": 5}
    others = [before.with_samples([replace(before.samples[0], **each)]) for each in changes]
    for other in (*others, result(depth=9), result(source="ids-1"), result((), error="died")):
        (refused,) = compare([before], [other])
        assert (refused.ratios, len(refused.obstacles)) == ([], 1)


def test_a_run_from_before_the_operators_compares_as_one_without_them():
    (old,) = read_run(STORED).results
    for kernels, differences in ((False, []), (True, ["kernels is True, and was False"])):
        (each,) = compare([replace(old, settings=old.settings | {"kernels": kernels})], [old])
        assert (len(each.ratios), each.differences) == (2, differences)


def test_the_settings_say_whose_operators_ran():
    assert [settings_text({"kernels": on}) for on in (True, False)] == ["--kernels", "--no-kernels"]


def test_a_stretched_result_is_set_only_beside_stretched_ones_and_is_marked_in_each_format():
    filled, stretched = (result((10, 11), 4096), result((20, 22), 4096, stretched=True))
    assert compare([stretched], [filled])[0].ratios == []
    assert [each.ratio for each in compare([stretched], [filled, stretched])[0].ratios] == [1, 1]
    rows = [result(), stretched, replace(filled, varied={"-t": "2"})]
    assert not list(by_setting(rows))
    run = Run("id", "2026-12-25", "0.1.0", rows)
    assert "\n".join(markdown(run)).count("@ d4096 (stretched)") == 1
    marks = [row["stretched"] for row in csv.DictReader(io.StringIO(as_csv(run)))]
    assert marks == ["False", "True", "False"]
    assert html_page(run, []).count('class="stretched"') == 2  # on each of the two charts


def test_results_of_format_1_open_whole_and_others_are_refused(tmp_path):
    stored = json.loads(STORED.read_bytes())
    filled = [each | {"stretched": False} for each in stored["results"]]
    assert json.loads(json.dumps(read_run(STORED).as_json())) == stored | {"results": filled}
    wrong = {"results": [stored["results"][0] | {"decode_tps": "fast"}]}
    for change, said in (({"format": 2}, "newer tightfit"), (wrong, "damaged")):
        (path := tmp_path / "run.json").write_text(json.dumps(stored | change), encoding="utf-8")
        with pytest.raises(BadInput, match=said):
            read_run(path)


def test_a_report_explains_its_names_and_uses_the_live_pages_words(hostile):
    for text in ("\n".join(markdown(hostile)), html_page(hostile)):
        for said in (
            *("pp100 reads a prompt of 100 tokens", "tg11 writes 11 tokens", "corpus-1 is gener"),
            *("d4096 starts with 4,096 tokens", "code prompt answers", "prompt t/s", "output t/s"),
        ):
            assert said in text
        assert not any(word in text for word in ("Prefill", "Decode", "decode t/s"))


def test_no_cell_of_the_csv_is_a_formula_at_commas_or_at_semicolons(hostile):
    text = as_csv(hostile)
    rows = list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))
    assert float(rows[0]["decode_tps"]) == 10.5
    assert rows[0]["model_name"].startswith("'=1+1")
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_text_in_the_markdown_stays_text(hostile):
    page = MarkdownIt("commonmark").enable("table").render("\n".join(markdown(hostile)))
    assert page.count("<tr>") == 1 + len(hostile.results)
    assert not any(tag in page for tag in ("<img", "<em", "<a ", "<code"))
    assert "@SUM(A1)|&lt;img" in page


def test_the_page_draws_its_charts_alone_and_text_stays_text(hostile, tmp_path):
    if not (chromium := shutil.which("chromium")):
        missing("chromium")
    path = tmp_path / "report.html"
    path.write_text(html_page(hostile, compare(hostile.results, hostile.results)), encoding="utf-8")
    with sync_playwright() as playwright:
        page, asked = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(path.as_uri())
        assert page.locator("h1").text_content() == HOSTILE
        assert page.locator("img, script").count() == 0
        headings = page.locator("h2").all_text_contents()
        assert headings[:3] == ["Speed by depth", "Speed by setting", "Speed by prompt"]
        slow, fast = (page.locator(".bars rect").nth(n).bounding_box()["width"] for n in (0, 1))
        assert fast / slow == pytest.approx(20.5 / 10.5, rel=0.02)
    assert asked == [path.as_uri()]


def test_lists_among_the_settings_equal_their_stored_form():
    settings = {"tensor_overrides": (("exps", "CPU"),), "engine_args": ("--prio", "2"), "top_k": 5}
    now = result(settings=settings)
    stored = replace(now, settings=json.loads(json.dumps(settings)))
    assert compare([now], [stored])[0].differences == []
    assert settings_text(stored.settings) == "-ot exps=CPU --top-k 5 -- --prio 2"

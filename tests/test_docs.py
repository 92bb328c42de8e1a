import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import write_reference
from benchmarks import chart

ROOT = Path(__file__).parents[1]
ENGLISH, CHINESE = READMES = ROOT / "README.md", ROOT / "README.zh-CN.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def links(page):
    """Return the file and the anchor of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", read(page)))
    return [(page.parent / name if name else page, anchor) for name, anchor in found]


def anchors(page):
    """Return the anchors that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    lines = "\n".join(CODE_BLOCK.findall(read(page))).splitlines()
    return {line.split(" #")[0].strip() for line in lines if re.search(r"\b(uv|tightfit) ", line)}


def test_the_command_reference_is_current():
    assert read(write_reference.PAGE) == write_reference.reference()


def test_every_link_leads_to_a_file_and_to_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in [*READMES, *PAGES]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@pytest.mark.parametrize("readme", READMES, ids=lambda path: path.name)
def test_a_readme_links_to_every_page_and_to_the_other_readme(readme):
    assert {*PAGES, *READMES} - {readme, *(target for target, _ in links(readme))} == set()


def test_the_chinese_readme_has_the_english_commands():
    assert "uv run pytest" in commands(ENGLISH)
    assert commands(ENGLISH) - commands(CHINESE) == set()
    manual = "".join(map(read, PAGES))
    assert {each for each in commands(CHINESE) - commands(ENGLISH) if each not in manual} == set()


def test_the_chinese_readme_has_the_three_machines_figures():
    section = read(CHINESE).split("\n## 三台机器")[1].split("\n## ")[0]
    number = re.compile(r"\d+(?:[.,]\d+)*")
    assert set(number.findall(section)) - set(number.findall(read(ROOT / "docs/rigs.md"))) == set()


@pytest.mark.parametrize("readme", READMES, ids=lambda path: path.name)
def test_a_readme_quotes_the_benchmarks_figures(readme):
    page = read(chart.PAGE)
    filled, _, short, _ = ([mark.text for mark in panel.marks] for panel in chart.panels(page))
    computing, resuming = re.search(r"100,021 tokens \|.*?\| (\S+) s \| (\S+) s", page).groups()
    expected = [filled[0], filled[2], short[0], short[2], short[3], resuming, computing]
    assert re.findall(r"\*\*([\d.]+)\*\*", read(readme)) == expected


def test_the_chart_is_current():
    assert read(chart.CHART) == chart.draw(read(chart.PAGE)), "Run benchmarks/chart.py."


def test_the_chart_gives_each_program_its_own_figure_to_scale():
    page = """\
| tightfit has | Measure | The engine | avx2 | avx512-vnni | The peer |
|---|---|---|---|---|---|
| 6 GiB, 100,000 filled | decode | 1 (1 to 1) | | 2 (2 to 2) | |
| 6 GiB, 100,000 filled | prompt of 64 | 1 (1 to 1) | | 2 (2 to 2) | |
| 6 GiB | decode | 8.0 (7 to 9) | 3 (3 to 3) | 4.0 (3 to 5), **0.50**, missed | 10.0 (9 to 20) |
| 6 GiB | prompt of 512 | 1 (1 to 1) | | 2 (2 to 2) | |
| 6 GiB | decode, against stock on mmap | 1.0 (1 to 2) | | 4.0 (3 to 5) | |
"""
    filled, _, short, _ = ElementTree.fromstring(chart.draw(page)).findall("{*}g")
    assert [[text.text for text in bar.findall("{*}text")] for bar in short.findall("{*}g")] == [
        ["tightfit, in 6 GiB", "4.0"],
        ["llama.cpp, mmap in 6 GiB", "1.0"],
        ["llama.cpp, all in RAM", "8.0"],
        ["ik_llama.cpp, all in RAM", "10.0"],
    ]
    widths = [float(bar.get("width")) for bar in short.findall(".//{*}rect")]
    assert [width / widths[1] for width in widths] == pytest.approx([4, 1, 8, 10], rel=0.01)
    assert "".join(filled.itertext()).count("not measured") == 2

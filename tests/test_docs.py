import re
from pathlib import Path

import write_reference

ROOT = Path(__file__).parents[1]


def test_the_command_reference_is_current():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.reference()


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = list((ROOT / "docs").glob("*.md"))
    targets = {
        page: {
            (page.parent / link).resolve()
            for link in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text(encoding="utf-8"))
        }
        for page in [ROOT / "README.md", *pages]
    }
    assert [target for each in targets.values() for target in each if not target.exists()] == []
    assert {page.resolve() for page in pages} <= targets[ROOT / "README.md"]

"""One name has one meaning, and a small module has a reason to stand alone."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "src" / "tightfit"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
}
SMALL = 40
STANDS_ALONE = {
    "doctor.scripts.unit": "each form of script has a module",
    "machine.wsl": "it is a fact about the machine, and its reader is in a higher layer",
    "model.convert.quantise": "it is one algorithm, tested against gguf's",
    "report.conversations": "each command's report has a module, since cli/ holds no logic",
    "report.html": "it alone needs Jinja",
    "runtime.measurements": "it is a stored format, with its own version",
    "server.apis.raw": "each API has a module",
    "server.removing": "it is a route's handler, and routes.py is only the table",
}


def nodes(kind):
    for name, source in MODULES.items():
        yield from ((name, node) for node in ast.walk(ast.parse(source)) if isinstance(node, kind))


def test_no_two_public_classes_share_a_name():
    """A private class is never seen outside its module, as each API's own `_Message` is not."""
    homes = defaultdict(list)
    for module, node in nodes(ast.ClassDef):
        homes[node.name].append(module)
    assert {name: each for name, each in homes.items() if len(each) > 1 and name[0] != "_"} == {}


def test_a_small_module_with_one_importer_has_a_reason():
    importers = defaultdict(set)
    for module, node in nodes(ast.ImportFrom):
        source = (node.module or "").removeprefix("tightfit").lstrip(".")
        for name in (source, *(f"{source}.{each.name}".lstrip(".") for each in node.names)):
            importers[name].add(module)
    small = {name for name, source in MODULES.items() if source.count("\n") < SMALL}
    assert {name for name in small if len(importers[name]) == 1} == STANDS_ALONE.keys()

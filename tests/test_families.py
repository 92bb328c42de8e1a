"""Only a family's own package and the registry may know which family something is of."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tightfit
from tightfit.families import all_families, family_of_file, family_of_program
from tightfit.settings import KNOBS

SOURCE = Path(tightfit.__file__).parent
OTHERS = all_families()[1:]  # the default one's code is in the shared layers
NAMES = {word.lower() for each in all_families() for word in (each.name, each.title)}
MARKS = NAMES | {word for each in OTHERS for word in (each.ending, each.program)}


def is_family(node):
    """Whether this is the family of something that is known only at run time, or its name."""
    match node:
        case ast.Attribute(value, "family"):
            return not (isinstance(value, ast.Name) and value.id[0].isupper())
        case ast.Attribute(value, "name" | "title" | "ending" | "program") | ast.NamedExpr(
            _, value
        ):
            return is_family(value)
        case ast.Call(ast.Name(name), arguments) if name.startswith("family_of"):
            return not all(isinstance(each, ast.Constant) for each in arguments)
    return isinstance(node, ast.Name) and node.id == "family"


def has_mark(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(has_mark, node.elts))
    return isinstance(node, ast.Constant) and str(node.value).lower() in MARKS


def asks(node):
    match node:
        case ast.Compare(left, _, right):
            sides = [left, *right]
            if getattr(sides[-1], "attr", "") == "engines":  # a fact of a knob
                return False
            # Two things may be asked whether they go together.
            return any(map(has_mark, sides)) or len(set(map(is_family, sides))) > 1
        case ast.Dict(keys):
            return any(map(has_mark, keys))
        case ast.Subscript(_, key) | ast.Match(key) | ast.MatchValue(key):
            return is_family(key) or has_mark(key)
        case ast.Call(ast.Attribute(value, "get" | "startswith" | "endswith"), [key, *_]):
            return is_family(value) or has_mark(key) or getattr(key, "attr", "") == "family"
        case ast.Name(name) | ast.Attribute(_, name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return not name.isupper() and any(each.name in name.lower() for each in OTHERS)
    return False


def questions(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if asks(node)})


def test_nothing_else_asks_for_the_family():
    own = [SOURCE / "families.py", *(SOURCE / each.name for each in OTHERS)]
    shared = [path for path in SOURCE.rglob("*.py") if not any(map(path.is_relative_to, own))]
    assert len(shared) > 200
    found = [f"{path}:{line}" for path in shared for line in questions(path.read_bytes())]
    assert found == [], "Give `Family`, `Strategy` or `Examiner` a fact or a method instead."


@pytest.mark.parametrize(
    "branch",
    [
        'plan.family == "ninfer"',
        '"llama.cpp" != plan.family',
        "plan.family in ON_THE_CARD",
        "plan.family == EmbeddedDriver.family",
        "family_of(plan) is all_families()[0]",
        'family_of(plan) is family_of_file(".gguf")',
        "family_of(plan).name == NAME",
        'family.ending != ".gguf"',
        'engine.api.name == "NInfer"',
        'program in ("ninfer-serve", "other")',
        "isinstance(model, NinferModel)",
        '{"llama.cpp": one, "ninfer": other}',
        "RECOVERIES[plan.family]",
        "RECOVERIES.get(plan.family)",
        'name.endswith(".ninfer")',
        'plan.family.startswith("llama")',
        "match plan.family:\n case _: pass",
    ],
)
def test_a_branch_is_found(branch):
    assert questions(branch) == [1]


def test_facts_and_comparisons_of_two_things_are_no_branches():
    assert not questions(
        "family_of(plan).uses_cpu and model.family == plan.family and family.name in knob.engines"
    )


def test_the_registry_knows_every_family_by_its_files_programs_and_knobs():
    for family in all_families():
        assert family_of_file(f"A{family.ending.upper()}") is family
        assert family_of_program(f"{family.program}.exe") is family
        assert family.driver("mine", Path(family.program)).family == family.name
    assert {name for knob in KNOBS.values() for name in knob.engines} == {
        family.name for family in all_families()
    }


def test_opening_a_model_loads_no_engine_planner_or_doctor(tiny):
    script = (
        "import sys; from tightfit.model.locate import locate; locate(sys.argv[1]); "
        "print(*{name.split('.')[1] for name in sys.modules if name.startswith('tightfit.')})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tiny], text=True).split()
    assert "model" in loaded and not {"engine", "plan", "runtime", "doctor"} & set(loaded)

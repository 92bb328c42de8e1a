"""Which file? The comparison of a repository's quantisations, and the advice for a bad plan."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import standin
from support import quantisations as made
from support.command import tightfit
from support.headers import QWEN_9B
from support.hub import gguf_bytes, running_hub
from support.other_tools import new_user
from tightfit.cli.plan import plan as plan_command
from tightfit.errors import TightfitError
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.model.hub import fetch, peek
from tightfit.model.locate import locate
from tightfit.model.model import load_model
from tightfit.model.pull import pull
from tightfit.report.quantisations import shortlist_page
from tightfit.runtime.advice import Planner, advice
from tightfit.runtime.comparing import compare_quantisations
from tightfit.runtime.launch import Listener
from tightfit.runtime.loader import Loader
from tightfit.runtime.survey import Setup, survey
from tightfit.units import GiB

MACHINES = Path(__file__).parents[1] / "examples/machines"
MOE, DENSE, TINY = (standin.SHAPES[name] for name in ("qwen35b", "qwen27b", "tiny"))
LONG = {"context": 131_072}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(peek, "_SEEN", {})
    with running_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


def planner_for(machine):
    return Planner(Setup(), MACHINES / f"{machine}.toml")


def compared(machine, spec="org/repo", **goal):
    return compare_quantisations(spec, planner_for(machine), Goal(**goal))


def plan_on(machine, model, *flags):
    return tightfit("plan", model, "--machine", MACHINES / f"{machine}.toml", *flags)


def printed(machine, model, *flags):
    """Run `plan` in this process, which spares the start. It must succeed."""
    arguments = model, "--machine", MACHINES / f"{machine}.toml", *flags
    return (
        CliRunner().invoke(plan_command, list(map(str, arguments)), catch_exceptions=False).stdout
    )


def recommended(shortlist):
    return shortlist.to_json()["recommended"]


@pytest.mark.parametrize(
    ("machine", "quant"),
    [("gtx1060", "Q4_K_M"), ("p2000", "Q4_K_M"), ("rtx5080", "Q5_K_M"), ("laptop8g", "Q4_K_M")],
)
def test_each_rig_gets_a_file_of_the_moe_model_for_under_100_mb(hub, tmp_path, machine, quant):
    hub.repos["org/repo"] = made.repository(MOE, made.SIX)
    comparison = json.loads(printed(machine, "org/repo", "--json"))["comparison"]
    assert comparison["recommended"] == quant
    assert [file["quant"] for file in comparison["files"]] == list(made.SIX)
    speeds = [file["plan"]["estimated_decode_tps"]["at_start"] for file in comparison["files"]]
    assert speeds == sorted(speeds, reverse=True)
    assert 10e6 < hub.sent < 16e6  # one vocabulary, where all six would be 66 MB
    assert not (tmp_path / "home/models").exists()


@pytest.mark.parametrize(
    ("machine", "pinned", "quant", "reason"),
    [
        ("rtx5080", {}, "Q3_K_M", r"fits the card\. A turn with Q4_K_M would take \d\.\d times"),
        ("rtx5080", LONG, "Q3_K_M", "131,072 tokens of context it fits the card"),
        ("gtx1060", {}, "Q4_K_M", "it is slow. A smaller model, or a MoE model,"),
        ("p2000", {}, "Q4_K_M", "leaves some dense weights to the CPU"),
        ("laptop8g", {}, None, "None of them fits, even with a short context"),
    ],
)
def test_a_dense_model_gives_up_bits_only_to_fit_the_card(hub, machine, pinned, quant, reason):
    hub.repos["org/repo"] = made.repository(DENSE, made.SIX)
    shortlist = compared(machine, pinned=pinned)
    assert recommended(shortlist) == quant and re.search(reason, shortlist.recommendation.reason)


@pytest.mark.parametrize(
    ("shape", "offered", "machine", "goal", "quant"),
    [
        (QWEN_9B, "Q4_K_M Q8_0 UD-Q8_K_XL BF16", "rtx5080", {}, "Q8_0"),
        (TINY, "Q4_K_M BF16", "rtx5080", {}, "Q4_K_M"),
        (TINY, "Q2_K BF16", "rtx5080", {}, "BF16"),
        (TINY, "Q4_0 Q4_1 IQ4_NL Q4_K_S", "laptop8g", {}, "Q4_K_S"),
        (QWEN_9B, "Q4_K_M Q8_0", "rtx5080", {"vram": 7 * GiB}, "Q4_K_M"),
        (QWEN_9B, "IQ1_M Q2_K Q4_K_M", "laptop8g", {"ram": 5 * GiB}, "Q2_K"),
        (DENSE, "Q3_K_M IQ4_XS Q4_K_M", "rtx5080", {}, "IQ4_XS"),
        (DENSE, "IQ1_M IQ2_M Q4_K_M", "rtx5080", {}, "Q4_K_M"),
        (DENSE, "IQ1_M IQ2_M Q4_K_M", "rtx5080", {"pinned": LONG}, "IQ2_M"),
        (DENSE, "IQ1_M IQ2_XXS Q4_K_M", "gtx1060", {}, "Q4_K_M"),
        (TINY, "Q3_K_M Q4_K_M Q8_0", "laptop8g", {"pinned": {"pooling": "mean"}}, "Q8_0"),
        (DENSE, "Q4_K_M Q8_0", "laptop8g", {"force": True}, None),
    ],
)
def test_the_rule_weighs_bits_against_speed(hub, shape, offered, machine, goal, quant):
    hub.repos["org/repo"] = made.repository(shape, offered.split())
    assert recommended(compared(machine, **goal)) == quant


def test_a_real_repositorys_files_are_sorted_out_and_a_bad_one_is_a_row(hub):
    whole = [quant for quant in made.RECIPES if quant not in ("BF16", "Q8_0", "Q6_K")]
    files = made.repository(MOE, whole) | made.split(MOE, "BF16", 2) | made.split(MOE, "Q8_0", 3)
    files |= dict(list(made.split(MOE, "Q6_K", 2).items())[:1])
    files |= {"mmproj-F16.gguf": made.projector(), "MTP/mtp-model-Q8_0.gguf": made.mtp_file(MOE)}
    files |= {"imatrix.gguf": gguf_bytes(), "README.md": b"Text."}
    files["model-IQ1_M.gguf"] = b"<html>"
    files["model-Q4_1.gguf"] = replace(files["model-Q4_1.gguf"], size=10 * GiB)
    hub.repos["org/repo"] = files
    shortlist = compared("gtx1060")
    rows = {file["quant"]: file for file in shortlist.to_json()["files"]}
    assert rows.keys() == made.RECIPES.keys() and hub.sent < 30e6
    errors = {quant: row["error"] for quant, row in rows.items() if not row["plan"]}
    assert errors.keys() == {"IQ1_M", "Q4_1", "Q6_K"}
    assert "web page" in errors["IQ1_M"] and "truncated" in errors["Q4_1"]
    assert "lacks its shard Q6_K/model-Q6_K-00002-of-00002.gguf" in errors["Q6_K"]
    assert rows["Q8_0"]["size"] == sum(len(files[name]) for name in files if name[:5] == "Q8_0/")
    assert rows["Q8_0"]["bits_per_weight"] == pytest.approx(8.5, abs=0.1)
    assert rows[recommended(shortlist)]["bits_per_weight"] == pytest.approx(4.7, abs=0.3)
    assert re.search(r"\nIQ1_M .*it is a web page", "\n".join(shortlist_page(shortlist)))
    # Each row is the plan that its own name gets, with the projector and the MTP file.
    alone = locate(rows["Q8_0"]["model"], download=False)
    assert alone.projector and alone.draft
    plan = next(plan for file, plan in shortlist.rows if file.label == "Q8_0")
    assert plan == planner_for("gtx1060").plan(alone, Goal())


def test_the_default_file_keeps_its_fields_its_exit_status_and_its_script(hub):
    hub.repos["org/repo"] = made.repository(DENSE, ("Q3_K_S", "Q4_K_M"))
    flags = "--vram", "0", "--ram", "14G", "--context", "16k"
    bare, named = (plan_on("p2000", m, *flags, "--json") for m in ("org/repo", "org/repo:Q4_K_M"))
    ours, theirs = json.loads(bare.stdout), json.loads(named.stdout)
    comparison = ours.pop("comparison")
    assert (comparison["default"], comparison["recommended"]) == ("Q4_K_M", "Q3_K_S")
    assert comparison["files"][0]["plan"]["settings"]["context"] == 16_384
    assert (bare.returncode, ours | {"advice": []}) == (1, theirs | {"advice": []})
    assert (named.returncode, named.stderr) == (1, bare.stderr)
    script = printed("rtx5080", "org/repo", "--emit", "sh")
    assert "model-Q4_K_M.gguf" in script and "Q3_K_S" not in script


def test_the_page_has_a_table_and_says_what_the_bare_name_means(hub):
    hub.repos["org/repo"] = made.repository(DENSE, ("Q3_K_M", "Q4_K_M", "Q8_0"))
    page = printed("rtx5080", "org/repo", "--context", "128k")
    figures = r"12\.2 +3\.8 +11\.7 +0\.5\d +- +131,072 +q4_0 +262,144 +[\d,]+ / [\d,]+ +\d\d / \d\d"
    assert re.search(rf"\nQ3_K_M +{figures} +recommended\nQ4_K_M .* default\nQ8_0 .* not fit", page)
    assert "Recommended: org/repo:Q3_K_M\n" in page and "org/repo alone means Q4_K_M" in page
    assert "NInfer" in page


@pytest.mark.parametrize("damaged", [{}, {"model-Q4_K_M.gguf": b""}])
def test_without_a_readable_default_the_error_comes_after_the_comparison(hub, damaged):
    hub.repos["org/repo"] = made.repository(TINY, ("IQ2_M", "IQ3_XXS")) | damaged
    done = plan_on("laptop8g", "org/repo", "--json")
    assert (done.returncode, json.loads(done.stdout)["comparison"]["recommended"]) == (2, "IQ3_XXS")
    assert ("it is empty" if damaged else "no usual quantisation") in done.stderr


def test_bits_do_not_rank_two_different_models(hub):
    small = made.repository(TINY, ["Q8_0"], "small")
    hub.repos["org/repo"] = made.repository(QWEN_9B, ("Q4_K_M", "Q6_K"), "large") | small
    shortlist = compared("rtx5080")
    assert recommended(shortlist) == "Q6_K"
    assert shortlist.recommendation.reason.endswith("another model, and were not considered: Q8_0.")


def test_this_machine_is_surveyed_once_and_a_mirror_may_ignore_ranges(hub):
    hub.repos["org/repo"], hub.ignore_range = whole_files(("Q4_K_M", "Q8_0")), True
    shortlist = compare_quantisations("org/repo", Planner(Setup()), Goal(vram=0))
    (_, coarse), (_, fine) = shortlist.rows
    assert recommended(shortlist) == "Q8_0" and coarse.machine is fine.machine
    assert coarse.budget.ram.weights < fine.budget.ram.weights


def test_the_rows_count_the_projector_and_the_draft_model_that_were_given(hub, tmp_path):
    hub.repos["org/repo"] = made.repository(TINY, ("Q4_K_M", "Q8_0"))
    flags = "--mmproj", made.projector().write(tmp_path / "mmproj.gguf")
    flags += "-md", opened(tmp_path, TINY, "Q2_K").path
    whole = json.loads(printed("laptop8g", "org/repo", "--json", *flags))
    default, other = (file["plan"] for file in whole.pop("comparison")["files"])
    assert whole == default | {"advice": []} and other["ram"]["vision"] and other["ram"]["draft"]


def test_modelscope_is_compared_too(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path, modelscope=True) as hub:
        hub.repos["org/repo"] = whole_files(("Q4_K_M", "Q8_0"))
        assert str(compared("laptop8g", "ms://org/repo").recommendation.file.spec) == (
            "ms://org/repo:Q8_0"
        )


def whole_files(quants):
    return {name: file[:] for name, file in made.repository(TINY, quants).items()}


def test_a_hub_that_stops_answering_is_not_asked_for_every_file(hub):
    hub.repos["org/repo"], hub.allowance = made.repository(TINY, made.RECIPES), 0
    assert compared("laptop8g") is None
    assert len({path for path in hub.requests if path.startswith("/cdn")}) == 3


def test_a_stored_model_is_marked_and_is_planned_without_the_hub(hub):
    hub.repos["org/repo"] = whole_files(("Q4_K_M", "Q8_0"))
    assert locate("org/repo").name == "model-Q4_K_M"  # although Q8_0 is recommended
    comparison = compared("laptop8g").to_json()
    assert comparison["recommended"] == "Q8_0"
    assert [file["stored"] for file in comparison["files"]] == [True, False]
    for hub.outage in (503, 403):  # the second is a firewall's
        done = tightfit("plan", "org/repo", "--json")
        assert done.returncode == 0 and json.loads(done.stdout)["fits"]
        assert "other files are not compared" in done.stderr and str(hub.outage) in done.stderr


def test_a_hub_that_is_down_is_asked_once_and_its_password_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("//", "//me:sesame@"))
    hub.outage = 503
    with pytest.raises(TightfitError, match=f"^{hub.url} answered 503"):
        printed("laptop8g", "org/repo")
    assert len(hub.requests) == 1


def test_other_tools_copies_are_marked_and_named_before_a_download(hub, monkeypatch, tmp_path):
    files = hub.repos["org/repo"] = whole_files(("Q4_K_M", "Q6_K", "Q8_0"))
    user = new_user(monkeypatch, tmp_path)
    user.lm_studio("org/repo", {"model-Q6_K.gguf": files["model-Q6_K.gguf"]})
    user.hugging_face("org/repo", {"model-Q8_0.gguf": files["model-Q8_0.gguf"][:-100]})
    page = printed("laptop8g", "org/repo")
    assert re.search(r"\d\nQ6_K .* default, stored by LM Studio\nQ8_0 .*\d  recommended\n", page)
    assert "org/repo alone means Q6_K" in page and locate("org/repo").path.stem == "model-Q6_K"
    monkeypatch.setattr(fetch, "LONG_DOWNLOAD", 2**20)
    locate("org/repo:Q4_K_M", notes := Notes())
    assert "You already have org/repo:Q6_K (from LM Studio). `tightfit plan" in notes[0]
    rows = compared("laptop8g").to_json()["files"]
    assert [row["stored_by"] for row in rows] == ["tightfit", "LM Studio", None]


class Notes(list):
    note = list.append

    def update(self, task, done, total):
        self.append(task)


@pytest.mark.parametrize("get", [locate, pull])  # run and serve call the first
def test_only_a_long_download_with_alternatives_points_to_the_comparison(hub, monkeypatch, get):
    def points(spec):
        get(spec, notes := Notes())
        return [index for index, note in enumerate(notes) if "`tightfit plan org/" in note] == [0]

    hub.repos = {"org/repo": whole_files(("Q4_K_M", "Q8_0")), "org/one": whole_files(["Q8_0"])}
    assert not points("org/repo:Q8_0")
    monkeypatch.setattr(fetch, "LONG_DOWNLOAD", 2**20)
    assert [points(spec) for spec in ("org/repo", "org/repo", "org/one")] == [True, False, False]


def advised(model, machine, pinned=LONG, sizes=True, **goal):
    planner, goal = planner_for(machine), Goal(pinned, **goal)
    return " ".join(advice(model, planner.plan(model, goal), planner, goal, sizes))


def opened(folder, shape, quant, name=None):
    return load_model(made.quantised(shape, quant)[0].write(folder / f"{name or quant}.gguf"))


@pytest.mark.parametrize(
    ("shape", "machine", "pinned"), [(DENSE, "rtx5080", LONG), (QWEN_9B, "gtx1060", {})]
)
@pytest.mark.slow
def test_files_of_the_advised_size_fit_the_card_and_much_larger_ones_do_not(
    tmp_path, shape, machine, pinned
):
    quants = "UD-Q3_K_XL", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S"
    sizes = {
        float(re.search(r"up to ([\d.]+) GiB .* would fit the card with", text)[1]) * GiB
        for quant in ("Q6_K", "UD-Q5_K_XL")
        for text in [advised(opened(tmp_path, shape, quant), machine, pinned)]
    }
    whole = {}
    for model in (opened(tmp_path, shape, quant) for quant in quants):
        plan = planner_for(machine).plan(model, Goal(pinned))
        whole[model.path.stat().st_size] = "dense-on-cpu" not in [c.code for c in plan.concessions]
    assert {fits for size, fits in whole.items() if size <= max(sizes)} == {True}
    assert {fits for size, fits in whole.items() if size > 1.1 * min(sizes)} == {False}


def test_the_27b_on_the_rtx_5080_is_told_of_a_smaller_file_and_of_ninfer(hollow_27b):
    page = printed("rtx5080", hollow_27b, "--context", "128k")
    size = re.search(r"up to ([\d.]+) GiB .* would fit the card with 131,072 tokens", page)
    assert 11.5 < float(size[1]) < 12.5
    assert "`tightfit plan ninfer-5080/Qwen3.8-27B-RTX5080`" in page


@pytest.mark.parametrize(
    ("shape", "name", "machine", "goal", "applies"),
    [
        (DENSE, "Qwen3.8-27B-Q4_K_M", "rtx5080", {}, True),
        (DENSE, "Qwen3.5-27B-Q4_K_M", "rtx5080", {}, False),
        (DENSE, "qwen3_6_27b", "rtx5080", {}, False),
        (replace(DENSE, layers=60), "model", "rtx5080", {}, False),
        (DENSE, "model", "gtx1060", {}, False),
        (DENSE, "model", "rtx5080", {"vram": 12 * GiB}, False),
        (DENSE, "model", "rtx5080", {"pinned": {"context": 262_144}}, False),
    ],
)
def test_ninfer_is_named_only_where_it_would_run(tmp_path, shape, name, machine, goal, applies):
    text = advised(opened(tmp_path, shape, "Q4_K_M", name), machine, sizes=False, **goal)
    assert ("NInfer" in text) == applies


@pytest.mark.parametrize(
    ("shape", "quant", "machine", "goal", "expected"),
    [
        (DENSE, "Q3_K_S", "rtx5080", {}, "^$"),
        (MOE, "Q4_K_M", "gtx1060", {}, "^$"),
        (MOE, "Q4_K_M", "p2000", {"pinned": {"gpu_layers": 999, "cpu_moe_layers": 30}}, "^$"),
        (DENSE, "Q4_K_M", "p2000", {}, "^Even at 2 bits .* or a MoE model"),
        (QWEN_9B, "F32", "laptop8g", {"pinned": {}}, r"up to 4\.\d+ GiB .* fit this machine"),
    ],
)
def test_advice_comes_only_where_another_file_would_help(
    tmp_path, shape, quant, machine, goal, expected
):
    assert re.search(expected, advised(opened(tmp_path, shape, quant), machine, **goal))


def test_a_start_gives_the_advice_once_before_it_loads(hollow_27b, monkeypatch):
    def stop(*arguments):
        raise InterruptedError

    monkeypatch.setattr("tightfit.runtime.launch._start", stop)
    model, said = load_model(hollow_27b), []
    found = replace(survey(model, Goal(), Setup()), machine=read_machine(MACHINES / "rtx5080.toml"))
    loader = Loader(model, Goal(LONG), listener=Listener(notice=said.append))
    for _ in range(2):
        with pytest.raises(InterruptedError):
            loader.start(found)
    assert ["would fit the card" in line for line in said] == [True, False] and "NInfer" in said[1]


def test_each_file_is_planned_with_the_draft(hub, dense):
    hub.repos["org/repo"] = made.repository(TINY, ("Q4_K_M", "Q8_0"))
    rows = compared("p2000", pinned={"draft_model": str(dense)}).rows
    assert [plan.budget.gpus[0].draft > 0 for _, plan in rows] == [True, True]

"""`tightfit models`: the list, and removing."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from support.command import TIGHTFIT, serving
from support.hub import checkpoint, fake_converter, gguf_bytes, running_hub, split_gguf
from support.other_tools import new_user, write
from tightfit import file_ops
from tightfit.cli import tightfit
from tightfit.errors import BadInput, TightfitError
from tightfit.files.progress import SILENT
from tightfit.goal import Goal
from tightfit.machine.file import read_machine
from tightfit.model.locate import local_models, locate
from tightfit.model.pull import pull
from tightfit.model.store import ModelFolder
from tightfit.runtime import stock
from tightfit.runtime.loader import Loader
from tightfit.server.record import recorded
from tightfit.units import GiB

MACHINES = Path(__file__).parents[1] / "examples/machines"
SHARDS, SMALL = split_gguf("Q8_0/m-Q8_0", 2), gguf_bytes("small")
PROJECTOR = gguf_bytes(architecture="clip")
posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX terminals, links and open files")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "my home 模型/models"


@pytest.fixture(autouse=True)
def hub(monkeypatch, store):
    with running_hub(monkeypatch, store.parent) as hub:
        hub.repos["org/repo"] = SHARDS | {"m-Q4_0.gguf": SMALL, "mmproj-F16.gguf": PROJECTOR}
        yield hub


def run(*arguments):
    return CliRunner().invoke(tightfit, arguments, catch_exceptions=False)


def removed(*names) -> dict[str, int]:
    report = json.loads(run("models", "remove", *map(str, names), "--yes", "--json").stdout)
    return {each["name"]: each["freed"] for each in report["removed"]}


def names() -> list[str]:
    return [each.name for each in local_models(pytest.fail)]


def interrupt(hub, spec: str, after: int) -> None:
    hub.allowance = hub.sent + after
    with pytest.raises(TightfitError, match="resumes"):
        pull(spec, SILENT)
    hub.allowance = None


def test_an_empty_list_says_what_to_do_and_writes_nothing(store):
    assert "`tightfit pull org/repo` downloads one" in run("models").stdout
    assert json.loads(run("models", "--json", "list").stdout)["models"] == []
    assert not store.parent.exists()


def test_each_model_is_a_row_with_its_size_and_its_verdict(
    hub, dense, embedder, monkeypatch, store
):
    files = {"good": dense.read_bytes(), "embed": embedder.read_bytes(), "odd": SMALL}
    files |= dict.fromkeys(("short", "torn", "half"), files["good"])
    for name, content in files.items():
        hub.repos[f"org/{name}"] = {"m-Q8_0.gguf": content}
    paths = {name: locate(f"Org/{name}").path for name in files if name != "half"}
    interrupt(hub, "org/half", 1000)
    os.truncate(paths["short"], 500)
    (store / "org--torn/record.json").write_text("{", encoding="utf-8")
    surveys, survey = [], stock.survey
    monkeypatch.setattr(stock, "survey", lambda *given: surveys.append(given) or survey(*given))

    listing = json.loads(run("models", "list", "--json").stdout)
    rows = {each["name"]: each for each in listing["models"]}
    assert {name: (row["state"], row["size"]) for name, row in rows.items()} == {
        "Org/embed:Q8_0": ("fits", len(files["embed"])),
        "Org/good:Q8_0": ("fits", len(files["good"])),
        "org/half:Q8_0": ("unfinished", 1000),
        "Org/odd:Q8_0": ("unusable", len(SMALL)),
        "Org/short:Q8_0": ("unusable", 500),
        "org/torn": ("unusable", len(files["good"])),
    }
    assert listing["bytes"] == sum(row["size"] for row in rows.values())
    assert (rows["Org/good:Q8_0"]["context"], len(surveys)) == (2048, 1)
    lines = {line.split()[0]: line for line in run("models").stdout.splitlines() if line}
    assert "2,048 tokens" in lines["Org/good:Q8_0"]
    assert lines["Org/embed:Q8_0"].endswith("embeds")
    assert "cut short" in lines["Org/short:Q8_0"]
    assert "record.json is damaged" in lines["org/torn"]
    assert set(removed(*rows)) == set(rows)
    assert list(store.iterdir()) == []


@posix
@pytest.mark.parametrize(
    ("machine", "ram", "expected"),
    [
        ("rtx5080", None, {"a/moe": ["GPU", "RAM"], "a/dense": ["GPU", "RAM"], "a/small": ["GPU"]}),
        ("gtx1060", 6, {"a/moe": ["GPU", "RAM", "disk"], "a/dense": [], "a/small": ["GPU"]}),
    ],
)
def test_the_verdict_is_the_planners(
    monkeypatch, tmp_path, hollow_35b, hollow_27b, dense, machine, ram, expected
):
    described, survey = read_machine(MACHINES / f"{machine}.toml"), stock.survey
    if ram:
        described = replace(described, ram=ram * GiB, ram_available=ram * GiB)
    monkeypatch.setattr(stock, "survey", lambda *given: replace(survey(*given), machine=described))
    root = new_user(monkeypatch, tmp_path).home / ".lmstudio/models/a"
    for name, file in {"moe": hollow_35b, "dense": hollow_27b, "small": dense}.items():
        (root / name).mkdir(parents=True)
        (root / name / "m.gguf").symlink_to(file)
    listing = json.loads(run("models", "--json").stdout)
    assert {row["name"]: row["placement"] for row in listing["models"]} == expected
    assert [row["state"] for row in listing["models"]] == [
        "too large" if ram else "fits",
        *("fits", "fits"),
    ]
    assert listing["bytes"] == 0


def test_removing_frees_the_shards_and_a_projector_only_with_its_last_user(store, hub):
    large, small = locate("Org/Repo:Q8_0"), locate("org/repo:Q4_0")
    assert removed("q8") == {"Org/Repo:Q8_0": sum(map(len, SHARDS.values()))}
    hub.requests.clear()
    assert (large.path.exists(), locate("org/repo"), hub.requests) == (False, small, [])
    result = run("models", "remove", "-y", "hf.co/org/repo", "repo:Q4_0")
    assert result.stderr == "Removed Org/Repo:Q4_0, which freed 128 KiB.\n"
    assert list(store.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["repo", "-y"], "matches 2 models"),
        (["org/repo", "-y"], "matches 2 models"),
        (["org/rep", "-y"], "no model that tightfit stores"),
        (["q8_0", "typo", "-y"], "no model that tightfit stores"),
        (["", "-y"], "no model that tightfit stores"),
        (["..", "-y"], "no model that tightfit stores"),
        (["q8_0"], r"Add --yes to remove org/repo:Q8_0 \(\d+ KiB\)"),
    ],
)
def test_nothing_is_removed_in_doubt(store, arguments, message):
    models = [locate(f"org/repo:{quant}") for quant in ("Q8_0", "Q4_0")]
    with pytest.raises(BadInput, match=message):
        run("models", "remove", *arguments)
    assert all(file.path.exists() for model in models for file in model.files)


@pytest.mark.parametrize("path", [".", "tiny"])
def test_a_path_is_not_taken_for_a_part_of_a_name(hub, tmp_path, monkeypatch, path):
    hub.repos["org/tiny-1.5"] = {"m-Q4_0.gguf": SMALL}
    locate("org/tiny-1.5")
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=r"tightfit (stores|did not store)"):
        removed(path)
    assert list(removed("org/tiny-1.5")) == ["org/tiny-1.5:Q4_0"]


def test_a_repositorys_name_does_not_pick_between_what_it_may_mean(hub, monkeypatch, tmp_path):
    locate("org/repo:Q8_0")
    interrupt(hub, "org/repo", 100)
    with pytest.raises(BadInput, match="matches 2 models"):
        removed("org/repo")
    assert removed("org/repo:Q4_0") == {"org/repo:Q4_0": 100}
    new_user(monkeypatch, tmp_path).lm_studio("org/repo", {"m-Q4_0.gguf": SMALL})
    with pytest.raises(BadInput, match="matches 2 models"):
        removed("org/repo")
    assert names() == ["org/repo:Q8_0", "org/repo"]


def test_under_a_damaged_record_one_models_name_does_not_remove_all(store):
    small, large = (locate(f"org/repo:{quant}").path for quant in ("Q4_0", "Q8_0"))
    (store / "org--repo/record.json").write_bytes(b"{")
    for name in ("q4_0", small):
        with pytest.raises(BadInput, match="all of its files, give the name org/repo"):
            removed(name)
    assert large.exists()
    assert (list(removed("org/repo")), large.exists()) == (["org/repo"], False)


def test_an_idle_servers_draft_model_stays(hub, dense):
    hub.repos["org/draft"] = {"draft.gguf": dense.read_bytes()}
    loader = Loader(replace(locate(str(dense)), draft_model=locate("org/draft")), Goal())
    with (
        recorded("http://127.0.0.1:1", [loader], pytest.fail),
        pytest.raises(TightfitError, match="in use by the server"),
    ):
        removed("draft")
    assert len(removed("draft")) == 1


@posix
def test_a_terminal_is_asked():
    path = locate("org/repo").path
    for answer, status in ((b"\n", 1), (b"y\n", 0)):
        ours, theirs = os.openpty()
        os.write(ours, answer)
        command = [*TIGHTFIT, "models", "remove", "repo"]
        assert subprocess.run(command, stdin=theirs, stderr=theirs).returncode == status
        shown = b""
        while b"[y/N]" not in shown:
            shown += os.read(ours, 4096)
        assert b"Remove org/repo:Q4_0 (128 KiB)?" in shown
        assert path.exists() == bool(status)
        os.close(ours), os.close(theirs)


def test_an_unfinished_download_is_resumed_or_removed_by_its_name(hub):
    interrupt(hub, "org/repo:Q4_0", len(SMALL) + 100)
    assert names() == ["org/repo:Q4_0"]
    model = locate("repo")
    assert hub.sent == len(SMALL) + len(PROJECTOR)
    hub.repos["org/repo"]["m-Q4_0.gguf"] = gguf_bytes("newer")
    hub.allowance = hub.sent + 100
    assert pull("repo", SILENT).model == model
    assert (names(), locate("repo")) == (["org/repo:Q4_0", "org/repo:Q4_0.part"], model)
    assert removed("org/repo:Q4_0.part") == {"org/repo:Q4_0.part": 100}
    assert locate("org/repo") == model


def test_a_conversion_is_named_after_its_folder_which_stays(tmp_path, monkeypatch):
    fake_converter(monkeypatch)
    folders = [tmp_path / parent / "my-tune" for parent in "ab"]
    for name, content in checkpoint().items():
        for folder in folders:
            write(folder / name, content)
    first = locate(str(folders[0]))
    assert (names(), locate("tune")) == (["my-tune:Q8_0"], first)
    assert pull("tune", SILENT, verify=True).entry.quant == "Q8_0"
    second = locate(str(folders[1]))
    for use in (locate, removed):
        with pytest.raises(BadInput, match="matches 2 models") as caught:
            use("tune")
        assert str(second.path) in str(caught.value)
    assert list(removed(folders[0])) == list(removed(second.path)) == ["my-tune:Q8_0"]
    assert (names(), (folders[0] / "model.safetensors").exists()) == ([], True)


def test_of_two_copies_only_tightfits_own_is_removed(monkeypatch, tmp_path):
    locate("org/repo:Q4_0")
    user = new_user(monkeypatch, tmp_path)
    user.lm_studio("org/repo", {"m-Q4_0.gguf": SMALL})
    before = user.everything()
    assert list(removed("repo")) == ["org/repo:Q4_0"]
    assert (names(), user.everything()) == (["org/repo"], before)


@posix
def test_what_a_link_leads_to_is_neither_removed_nor_counted(tmp_path):
    place = locate("org/repo:Q4_0").path.parent
    place.rename(tmp_path / "other disk")
    place.symlink_to(tmp_path / "other disk")
    assert removed("repo") == {"org/repo:Q4_0": len(PROJECTOR)}
    assert (tmp_path / "other disk/m-Q4_0.gguf").read_bytes() == SMALL


@posix
def test_a_model_in_use_stays():
    model = locate("org/repo:Q8_0")
    locate("org/repo:Q4_0")
    with model.shards[1].path.open("rb"), model.projector.path.open("rb"):
        with pytest.raises(TightfitError, match=rf"in use by .*process {os.getpid()}"):
            removed("q8_0")
        assert removed("q4_0") == {"org/repo:Q4_0": len(SMALL)}
    assert locate("org/repo:Q8_0") == model


def test_a_model_stays_while_a_server_offers_it(hub, dense, embedder):
    hub.repos["org/chat"] = {"chat.gguf": dense.read_bytes()}
    hub.repos["org/vectors"] = {"vectors.gguf": embedder.read_bytes()}
    with serving("org/chat", "org/vectors", "-t", 1, "--context", 512) as server:
        for name in ("chat", "vectors"):
            with pytest.raises(TightfitError, match=f"in use by the server at {server.url}"):
                removed(name)
    assert len(removed("chat", "vectors")) == 2


def test_a_model_stays_whole_if_one_of_its_files_cannot_go(monkeypatch):
    model, rename = locate("org/repo:Q8_0"), file_ops.rename

    def as_windows_does(source, target):
        if source == model.projector.path:
            raise PermissionError(13, "Access is denied", str(source))
        rename(source, target)

    monkeypatch.setattr(file_ops, "rename", as_windows_does)
    with pytest.raises(TightfitError, match=r"not removed.*Stop any program"):
        removed("repo")
    assert all(file.path.exists() for file in model.files)
    assert names() == ["org/repo:Q8_0"]


def test_a_running_download_is_not_removed(hub):
    interrupt(hub, "org/repo:Q4_0", 100)
    with (
        ModelFolder.of_repo("org/repo").writing(SILENT),
        pytest.raises(TightfitError, match="Another"),
    ):
        removed("repo")
    assert names() == ["org/repo:Q4_0"]


def test_a_record_of_the_first_release_is_listed_and_opened(store, hub):
    path = write(store / "org--old/Q4_0@0123456789ab/m-Q4_0.gguf", SMALL)
    file = {"path": "Q4_0@0123456789ab/m-Q4_0.gguf", "size": len(SMALL), "sha256": "0" * 64}
    entry = {"quant": "Q4_0", "revision": "a" * 40, "shards": [file], "projector": None}
    record = {"version": 1, "models": {"": entry, "q4_0": entry}}
    write(store / "org--old/record.json", json.dumps(record))
    assert (names(), locate("old").path, hub.requests) == (["org/old:Q4_0"], path, [])


@pytest.mark.parametrize(
    ("guess", "pointer"),
    [
        ("list", "`tightfit models` lists"),
        ("ls", "`tightfit models` lists"),
        ("rm x", "`tightfit models remove MODEL`"),
        ("models rm x", "`tightfit models remove MODEL`"),
        ("ps", "/tightfit"),
    ],
)
def test_a_guessed_command_names_the_right_one(guess, pointer):
    result = run(*guess.split())
    assert result.exit_code == 2
    assert pointer in result.stderr

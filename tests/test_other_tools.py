"""The models that Hugging Face, llama.cpp, LM Studio and Ollama have downloaded."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from support import models
from support.command import serving, tightfit
from support.hub import gguf_bytes, running_hub, split_gguf
from support.other_tools import new_user, write
from tightfit.errors import BadInput, TightfitError
from tightfit.files.progress import SILENT
from tightfit.model.locate import local_models, locate
from tightfit.model.other_tools import OWN_MODELS_ONLY, ollama
from tightfit.model.pull import pull
from tightfit.model.removal import to_remove

A, B, C = map(gguf_bytes, "abc")
PROJECTOR = gguf_bytes(architecture="clip")
linux = pytest.mark.skipif(sys.platform != "linux", reason="Linux's folders and links")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def user(monkeypatch, tmp_path):
    return new_user(monkeypatch, tmp_path)


def names() -> list[tuple[str, str]]:
    return [(each.name, each.tool) for each in local_models(pytest.fail)]


def content(spec: str) -> bytes:
    return locate(spec).path.read_bytes()


def test_what_huggingface_hub_itself_downloaded_is_used(user, hub):
    hub.repos["org/repo"] = split_gguf("Q8_0/m-Q8_0", 2) | {"mmproj-F16.gguf": PROJECTOR}
    files = [hf_hub_download("Org/Repo", name, endpoint=hub.url) for name in hub.repos["org/repo"]]
    hub.requests.clear()
    for spec in ("org/repo:q8_0", "hf.co/Org/Repo", "Org/Repo:Q8_0/m-Q8_0-00001-of-00002.gguf"):
        model = locate(spec)
        assert (model.name, [str(file.path) for file in model.files]) == ("Org/Repo:Q8_0", files)
    assert hub.requests == []


@pytest.mark.parametrize("links", [True, False], ids=["links", "as on Windows"])
def test_the_main_snapshot_wins_and_older_ones_still_count(user, links):
    user.hugging_face("o/r", {"m-Q4_0.gguf": A, "m-Q8_0.gguf": B}, "b" * 40, links=links)
    main = user.hugging_face("o/r", {"m-Q4_0.gguf": C, "README.md": b""}, links=links)
    os.utime(main, (1, 1))
    write(user.hub_cache / "datasets--o--d/snapshots/x/data.gguf", A)
    assert names() == [("o/r:Q4_0", "Hugging Face"), ("o/r:Q8_0", "Hugging Face")]
    assert (content("o/r:Q4_0"), content("o/r:Q8_0"), content("o/r")) == (C, B, C)


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HOME", "hub"), ("HF_HUB_CACHE", ""), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_the_hubs_cache_is_where_its_variables_say(user, tmp_path, variable, below):
    snapshot = user.hugging_face("o/r", {"m-Q4_0.gguf": A}, cache=tmp_path / "other" / below)
    script = "from tightfit.model.locate import locate; print(locate('q4_0').path)"
    environment = os.environ | {variable: str(tmp_path / "other")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert Path(printed.strip()) == snapshot / "m-Q4_0.gguf"


@pytest.mark.parametrize(
    "manifest", ["manifest={org}={repo}=Q4_K_M.json", "manifest={org}_{repo}=latest.json", None]
)
def test_llama_cpps_flat_files(user, manifest):
    repo = "org/Maker_Model-GGUF"
    files = {"Maker_Model-Q4_K_M.gguf": A, "mmproj-F16.gguf": PROJECTOR}
    user.llama_cpp(repo, files | split_gguf("Q8_0/Maker_Model-Q8_0", 2), manifest)
    write(user.llama_cache / "from-a-url.gguf", B)
    write(user.llama_cache / "org_x-GGUF_m-Q2_K.gguf.downloadInProgress", B)
    assert {name for name, _ in names()} == {f"{repo}:Q4_K_M", f"{repo}:Q8_0", "from-a-url"}
    assert locate(repo).projector.path.read_bytes() == PROJECTOR
    assert (content(repo), content(f"{repo}:Maker_Model-Q4_K_M.gguf")) == (A, A)
    assert len(locate(f"{repo}:Q8_0").shards) == 2
    assert locate("from-a-url").projector is None


def test_llama_cache_holds_both_layouts(user, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))
    user.hugging_face("o/new", {"m-Q4_0.gguf": A}, cache=tmp_path / "cache")
    write(tmp_path / "cache/manifest=my_org=old=latest.json", "{}")
    write(tmp_path / "cache/my_org_old_m-Q8_0.gguf", B)
    assert names() == [("o/new:Q4_0", "llama.cpp"), ("my_org/old:Q8_0", "llama.cpp")]


@pytest.mark.parametrize("place", ["usual", "early", "pointer", "setting"])
def test_lm_studios_folders(user, tmp_path, hub, place):
    root = {
        "early": user.home / ".cache/lm-studio/models",
        "pointer": tmp_path / "moved/models",
        "setting": tmp_path / "D 盘",
    }.get(place)
    if place == "pointer":
        write(user.home / ".lmstudio-home-pointer", f"{root.parent}\r\n")
    settings = json.dumps({"downloadsFolder": str(root)}) if place == "setting" else "{damaged"
    write(user.home / ".lmstudio/settings.json", settings)
    user.lm_studio("pub/one", {"one-Q8_0.gguf": A, "mmproj-one-F16.gguf": PROJECTOR}, root)
    user.lm_studio("pub/two", {"two-Q8_0.gguf": B, "two-Q4_K_M.gguf": C}, root)
    user.lm_studio("pub/mlx", {"model.safetensors": b"", "downloading_m.gguf.part": b""}, root)
    assert [name for name, _ in names()] == ["pub/one", "pub/two:Q4_K_M", "pub/two:Q8_0"]
    assert (locate("pub/one:q8_0").name, content("pub/two")) == ("pub/one", C)
    assert locate("pub/one").projector
    assert hub.requests == []


def test_ollamas_names(user, hub):
    user.ollama("qwen3/8b", model=A, projector=PROJECTOR, template=b"{{ .Prompt }}")
    user.ollama("qwen3/latest", model=B)
    user.ollama("registry.ollama.ai/someone/tuned/latest", model=C)
    user.ollama("hf.co/Org/Repo/Q4_K_M", model=B)
    user.ollama("example.test%3A5000/team/m/v1", tree="manifests-v2", model=C)
    expected = {
        "qwen3:8b": A,
        "qwen3:latest": B,
        "someone/tuned:latest": C,
        "hf.co/Org/Repo:Q4_K_M": B,
        "example.test:5000/team/m:v1": C,
    }
    assert {name: content(name) for name, _ in names()} == expected
    assert [content(each) for each in ("QWEN3", "someone/tuned", "org/repo")] == [B, C, B]
    assert locate("qwen3:8b").projector.path.read_bytes() == PROJECTOR
    assert hub.requests == []


def test_ollamas_newer_manifests_win_and_list_alternatives(user):
    user.ollama("m/latest", model=A)
    children = {"mlx": {"tensor": b"t"}, "ggml": {"model": B}, "llamacpp": {"model": C}}
    references = [
        {"digest": user.blob(json.dumps(user.manifest(**layers)).encode()), "runner": runner}
        for runner, layers in children.items()
    ]
    path = user.ollama_folder / "manifests-v2/ollama.com/library/m/latest"
    write(path, json.dumps({"manifests": references}))
    assert (names(), content("m")) == ([("m:latest", "Ollama")], C)
    (user.ollama_folder / "blobs" / references[2]["digest"].replace(":", "-")).unlink()
    assert content("m") == B


@linux
@pytest.mark.parametrize(
    "line", ['"OLLAMA_MODELS={}"', 'A=1 OLLAMA_MODELS="{}"', "OLLAMA_MODELS={}"]
)
def test_ollamas_service_has_folders_of_its_own(user, tmp_path, monkeypatch, line):
    moved = tmp_path / ("big disk" if '"' in line else "disk")
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr(ollama, "SERVICE_FOLDERS", (str(tmp_path / "service"),))
    unit = f"[Service]\n#Environment=OLLAMA_MODELS=x\nEnvironment={line.format(moved)}\n"
    write(ollama.SERVICE_UNITS / "ollama.service.d/override.conf", unit)
    for name, folder in {"a": None, "b": moved, "c": tmp_path / "service"}.items():
        user.ollama(f"{name}/latest", folder, model=A)
    assert [name for name, _ in names()] == ["a:latest", "b:latest", "c:latest"]
    user.ollama("a/latest", tmp_path / "service", model=B)
    assert content("a") == A


def test_what_only_ollama_can_run_says_why(user, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "joined.gguf", "gemma3")
    for name in ("blk.0.attn_norm.weight", "v.blk.0.attn_q.weight"):
        writer.add_tensor(name, np.zeros(8, np.float32))
    models._finish(writer)
    user.ollama("joined/1", model=(tmp_path / "joined.gguf").read_bytes())
    user.ollama("cloud/1")
    user.ollama("adapted/1", model=A, adapter=B)
    user.ollama("torn/1", model=A).write_bytes(b'{"layers": [')
    astray = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../x"}]}
    user.ollama("astray/1").write_bytes(json.dumps(astray).encode())
    causes = {
        "joined": "Ollama's own engine",
        "cloud": "no GGUF file",
        "adapted": "--lora .*sha256-",
        "torn": "Cannot read .*Pull it again",
        "astray": "is no digest",
    }
    for name, cause in causes.items():
        with pytest.raises(BadInput, match=cause):
            locate(name)


def test_a_unique_part_is_enough_and_others_list_the_candidates(user, hub):
    hub.repos["own/granite-3b"] = {"Granite-Tiny-Q4_0.gguf": C}
    stored = locate("Own/Granite-3B")
    user.hugging_face("Own/Granite-3B", {"Granite-Tiny-Q4_0.gguf": A})
    user.hugging_face("o/Qwen3-14B", {"q-UD-Q4_K_XL.gguf": A, "q-Q8_0.gguf": B})
    user.ollama("qwen3/14b", model=C)
    user.ollama("llama/8b", model=B)
    user.ollama("llama/8b-q4_K_M", model=B)
    hub.requests.clear()
    assert locate("granite") == locate("granite-tiny-q4_0") == locate("granite:q4_0") == stored
    assert [content(each) for each in ("qwen:q4_k_xl", "q8", "qwen3:14b", "lla")] == [A, B, C, B]
    with pytest.raises(BadInput, match="qwen matches 3 models") as caught:
        locate("qwen")
    assert str(caught.value).splitlines()[1:] == [
        "  o/Qwen3-14B:Q8_0  (Hugging Face)",
        "  o/Qwen3-14B:UD-Q4_K_XL  (Hugging Face)",
        "  qwen3:14b  (Ollama)",
    ]
    for spec in ("qwen3:4b", "q-Q8_0.gguf", "./granite", "sha256", "granite/"):
        with pytest.raises(BadInput, match=r"is missing.*tightfit models"):
            locate(spec)
    assert hub.requests == []


def test_paths_and_whole_addresses_are_never_captured(user, hub, tmp_path, monkeypatch):
    user.hugging_face("my-org/repo-GGUF", {"m-Q4_K_M.gguf": A})
    user.ollama("local/latest", model=A)
    hub.repos["my-org/repo"] = hub.repos["org/repo-gguf"] = {"m-Q4_K_M.gguf": B}
    hub.repos["my-org/repo-gguf"] = {"m-Q4_K_M.gguf": A, "m-Q4_K.gguf": C}
    assert (content("my-org/repo"), content("org/repo-GGUF")) == (B, B)
    assert content("my-org/repo-GGUF:Q4_K") == C
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "local", B)
    assert content("local") == B


def test_two_models_of_one_quantisation_are_not_guessed_between(user):
    user.hugging_face("o/r", {"a-2b-Q4_0.gguf": A, "a-7b-Q4_0.gguf": B})
    with pytest.raises(BadInput, match="matches 2 models"):
        locate("o/r:Q4_0")
    assert content("o/r:a-7b-Q4_0.gguf") == B


def test_a_damaged_copy_gives_way_to_a_download(user, hub):
    user.hugging_face("o/r", {"m-Q4_0.gguf": A[:-100]})
    hub.repos["o/r"] = {"m-Q4_0.gguf": A}
    assert content("o/r:Q4_0") == A


@pytest.mark.parametrize("tool", ["hugging_face", "lm_studio"])
def test_pull_keeps_to_a_copy_until_the_hub_has_another_file(user, hub, tool):
    getattr(user, tool)("o/r", {"m-Q8_0.gguf": A})
    assert pull("o/r", SILENT).model.path.is_relative_to(user.home)  # which no hub has
    hub.repos["o/r"] = {"m-Q8_0.gguf": A, "m-Q4_K_M.gguf": C}
    assert pull("o/r", SILENT, verify=True).model.path.is_relative_to(user.home)
    assert hub.sent == 0
    hub.repos["o/r"]["m-Q8_0.gguf"], before = B, user.everything()
    assert pull("o/r:Q8_0", SILENT).model.path.read_bytes() == content("o/r:Q8_0") == B
    assert user.everything() == before


def test_pull_describes_a_copy_as_it_does_a_download_and_names_what_it_lacks(user, hub):
    hub.repos["o/r"] = {"m-Q8_0.gguf": A, "mmproj-F16.gguf": PROJECTOR}
    user.lm_studio("o/r", {"m-Q8_0.gguf": A})
    done = tightfit("pull", "o/r", "--json")
    pulled = json.loads(done.stdout)
    assert (pulled["quant"], len(pulled["revision"]), hub.sent) == ("Q8_0", 40, 0)
    assert [file["sha256"] for file in pulled["files"]] == [hashlib.sha256(A).hexdigest()]
    assert "lacks the repository's projector" in done.stderr


def test_verify_checks_a_file_against_the_checksum_in_its_name(user):
    user.ollama("m/latest", model=A)
    pull("m", SILENT, verify=True).model.path.write_bytes(B)
    with pytest.raises(TightfitError, match=r"is damaged.*ollama rm m:latest"):
        pull("m", SILENT, verify=True)


def test_a_variable_hides_them_all(user, monkeypatch):
    user.ollama("m/latest", model=A)
    monkeypatch.setenv(OWN_MODELS_ONLY, "1")
    assert names() == []


def test_a_folder_that_may_not_be_read_is_reported(user, monkeypatch):
    user.ollama("m/latest", model=A)
    user.lm_studio("pub/one", {"one.gguf": B})
    listed, said = Path.iterdir, []

    def iterdir(folder):  # root may read any folder
        if folder.name == "manifests":
            raise PermissionError(13, "Permission denied")
        return listed(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    assert [each.name for each in local_models(said.append)] == ["pub/one"]
    assert len(said) == 1
    assert "manifests: Permission denied" in said[0]


def test_an_mtp_file_in_the_cache_comes_with_its_model(user, tiny, tmp_path):
    draft = models.part_of_mtp(
        tmp_path / "mtp.gguf", lambda name: "blk." not in name or ".4." in name
    )
    user.hugging_face("o/r", {"m-Q4_0.gguf": tiny.read_bytes(), "MTP/d.gguf": draft.read_bytes()})
    assert locate("o/r").draft.path.name == "d.gguf"


def test_they_are_served_under_their_names_and_never_changed(user, hub, dense):
    weights = dense.read_bytes()
    user.ollama("qwen3/latest", model=weights, system=b"Be brief.")
    user.hugging_face("Org/Cached", {"m-Q8_0.gguf": weights})
    user.llama_cpp("org/flat", {"m-Q4_0.gguf": weights})
    user.lm_studio("publisher/model", {"m-F16.gguf": weights})
    removals = {
        "qwen3:latest": "ollama rm qwen3:latest",
        "Org/Cached:Q8_0": "hf cache rm model/Org/Cached",
        "org/flat:Q4_0": "delete .*org_flat_m-Q4_0.gguf",
        "publisher/model": "My Models",
    }
    paths = [path for path in (user.home, *user.home.rglob("*")) if not path.is_symlink()]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = user.everything()
    try:
        listing = json.loads(tightfit("models", "--json").stdout)
        assert {each["name"]: each["fits"] for each in listing["models"]} == dict.fromkeys(
            removals, True
        )
        specs = ("qwen", "org/cached", "flat", "publisher/model")
        with serving(*specs, "-t", 1, "--context", 512) as server:
            assert "Using qwen3:latest in place, from Ollama" in server.printed
            assert "are not used: system prompt" in server.printed
            assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == [
                *removals
            ]
            assert server.http.get("/api/tags").json()["models"][0]["details"]["format"] == "gguf"
            for asked, name in (("qwen3", "qwen3:latest"), ("org/cached:q8_0", "Org/Cached:Q8_0")):
                request = {"model": asked, "prompt": "Hello", "max_tokens": 2}
                assert server.http.post("/v1/completions", json=request).json()["model"] == name
        for name, way in removals.items():
            with pytest.raises(BadInput, match=f"never changes.*{way}"):
                to_remove([name], {}, pytest.fail)
        assert (user.everything(), hub.requests) == (before, [])
    finally:
        for path in paths:
            path.chmod(0o755)

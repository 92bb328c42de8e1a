"""MODEL, in each of its forms, to a Model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub import checkpoint, fake_converter, gguf_bytes, running_hub, split_gguf
from tightfit.errors import BadInput, TightfitError
from tightfit.model.choose import FileSet
from tightfit.model.locate import locate
from tightfit.model.store import safe_name
from tightfit.units import MiB

PROJECTOR = gguf_bytes(architecture="clip")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "my home 模型"


@pytest.fixture(autouse=True)
def hub(monkeypatch, store):
    with running_hub(monkeypatch, store) as hub:
        yield hub


@pytest.fixture
def folder_of(tmp_path):
    def write(files: dict[str, bytes]) -> Path:
        folder = tmp_path / "本地 models"
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    return write


def test_a_file_gets_no_projector_but_its_folder_does(folder_of):
    folder = folder_of({"通义 m-Q4_0.gguf": gguf_bytes(), "mmproj-F16.gguf": PROJECTOR})
    assert locate(str(folder / "通义 m-Q4_0.gguf")).projector is None
    model = locate(str(folder))
    assert model.path == folder / "通义 m-Q4_0.gguf"
    assert model.projector.path == folder / "mmproj-F16.gguf"


def test_a_folder_does_not_lend_another_models_projector(folder_of):
    folder = folder_of({"qwen-Q4_0.gguf": gguf_bytes(), "mmproj-gemma-F16.gguf": PROJECTOR})
    assert locate(str(folder)).projector is None


@pytest.mark.parametrize("named", ["", "Q8_0", "Q8_0/m-00002-of-00003.gguf"])
def test_shards_are_one_model(folder_of, named):
    folder = folder_of(split_gguf("Q8_0/m", 3))
    model = locate(str(folder / named))
    assert model.path == folder / "Q8_0/m-00001-of-00003.gguf"
    assert len(model.tensors) == 3


def test_a_folder_of_several_models_lists_them(folder_of):
    folder = folder_of(dict.fromkeys(["a.gguf", "b.gguf", "._a.gguf", "imatrix.gguf"], b""))
    with pytest.raises(BadInput, match="holds 2 models") as caught:
        locate(str(folder))
    assert str(caught.value).splitlines()[1:] == [
        f"  {folder / 'a.gguf'}",
        f"  {folder / 'b.gguf'}",
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, "holds no model"),
        ({"mmproj.gguf": PROJECTOR}, "holds no model"),
        ({"m-00001-of-00002.gguf": gguf_bytes(of=2)}, "Shard 2 of 2 is missing"),
        ({"model.safetensors": b""}, "config.json"),
        ({"model.safetensors": b"", "config.json": b"{"}, "no JSON object"),
        (checkpoint("GPT2LMHeadModel"), "GGUF repository"),
    ],
)
def test_an_unusable_folder(folder_of, store, files, message):
    with pytest.raises(BadInput, match=message):
        locate(str(folder_of(files)))
    assert not store.exists()


@pytest.mark.parametrize(
    "spec",
    [
        *("models/foo.gguf", "models/FOO.GGUF", r"C:\x\y", "C:/x/y", "./a/b", "../b", "/a/b"),
        *("a/b/c", "foo", "~/no-such-model", "~nobody-at-all/x", "模型/x", "a/b..c"),
        pytest.param("x" * 5000, id="too long"),
    ],
)
def test_a_mistyped_path_is_missing_and_the_hub_is_not_asked(hub, spec):
    with pytest.raises(BadInput, match="is missing"):
        locate(spec)
    assert hub.requests == []


@pytest.mark.parametrize(("spec", "message"), [("m/q.ninfer", "is missing"), ("", "empty")])
def test_other_refusals(spec, message):
    with pytest.raises(BadInput, match=message):
        locate(spec)


def test_a_local_folder_wins_over_a_repository(hub, tmp_path, monkeypatch):
    hub.repos["org/repo"] = {"remote.gguf": gguf_bytes()}
    monkeypatch.chdir(tmp_path)
    assert locate("hf.co/org/repo").name == "remote"
    Path("org/repo").mkdir(parents=True)
    Path("org/repo/local.gguf").write_bytes(gguf_bytes())
    assert locate("org/repo").name == "local"


def test_a_safetensors_folder_is_converted_once_and_again_when_it_changes(
    folder_of, store, monkeypatch
):
    conversions = fake_converter(monkeypatch)
    folder = folder_of(checkpoint())
    with pytest.raises(BadInput, match="tightfit pull"):
        locate(str(folder), download=False)
    first = locate(str(folder))
    assert first.path.is_relative_to(store)
    assert locate(str(folder)) == locate(str(folder), download=False) == first
    assert len(conversions) == 1

    (folder / "model.safetensors").write_bytes(b"updated")
    os.utime(folder / "model.safetensors", (1, 1))
    assert locate(str(folder)).metadata["general.name"] == "seed updated"
    assert not first.path.exists()


REPOSITORY = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m.iq4_xs.gguf"),
    *("m-F16.gguf", "BF16/m-00001-of-00002.gguf", "BF16/m-00002-of-00002.gguf"),
    *("m-Q6_K.gguf", "m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"),
    *("m-Q3_K_S-imatrix.gguf", "imatrix_m.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"),
    *("mtp-m-Q8_0.gguf", "MTP/m-Q4_K_M.gguf", "m-draft-Q4_0.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("quant", "first_file"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("IQ4_XS", "m.iq4_xs.gguf"),
        ("F16", "m-F16.gguf"),
        ("BF16", "BF16/m-00001-of-00002.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("Q3_K_S", "m-Q3_K_S-imatrix.gguf"),
        ("mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf"),
    ],
)
def test_quant_picks_exactly_one_model(quant, first_file):
    assert FileSet(REPOSITORY).choose(quant, "org/repo").files[0] == first_file


@pytest.mark.parametrize("quant", ["Q2_K", "Q4", "Q8_0", "Q4_0", "F32", "Q4_XS"])
def test_an_unknown_quant_lists_the_models_and_no_side_files(quant):
    with pytest.raises(BadInput, match=f"has no {quant}") as caught:
        FileSet(REPOSITORY).choose(quant, "org/repo")
    offered = "BF16, F16, Q3_K_S, Q4_K, Q4_K_M, Q6_K, UD-Q2_K_XL, UD-Q4_K_M, IQ4_XS"
    assert f"On offer: {offered}." in str(caught.value)


def test_a_model_with_mtp_in_its_name_is_still_the_model():
    offer = FileSet(["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q8_0.gguf"])
    assert offer.choose("Q8_0", "org/repo").name == "m-MTP-Q8_0"


def test_two_models_of_one_quant_are_told_apart_by_name():
    offer = FileSet(["a-2b-Q4_0.gguf", "a-7b-Q4_0.gguf", "mmproj-a-7b-F16.gguf"])
    with pytest.raises(BadInput, match="On offer: a-2b-Q4_0, a-7b-Q4_0"):
        offer.choose("Q4_0", "org/repo")
    small, large = (offer.choose(f"a-{size}-Q4_0", "org/repo") for size in ("2b", "7b"))
    assert offer.projector(small, related=True) is None
    assert offer.projector(large, related=True).name == "mmproj-a-7b-F16"


def test_a_pulled_model_opens_without_the_hub_or_its_library(hub):
    hub.repos["org/repo"] = {"m-UD-Q4_K_XL.gguf": gguf_bytes(), "m-Q8_0.gguf": gguf_bytes("8")}
    model = locate("org/repo:ud-q4_k_xl")
    hub.requests.clear()
    assert locate("Org/Repo") == locate("org/repo:Q4_K_XL") == model
    script = (
        "import sys; from tightfit.model.locate import locate; locate('org/repo');"
        "print({'huggingface_hub', 'tightfit.model.convert', 'filelock'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
    assert hub.requests == []


def test_a_stored_quant_does_not_become_the_default(hub):
    hub.repos["org/repo"] = {"m-Q4_K_M.gguf": gguf_bytes(), "m-Q8_0.gguf": gguf_bytes("8")}
    locate("org/repo:Q8_0")
    assert locate("org/repo").name == "m-Q4_K_M"


def test_without_download_only_headers_are_read_and_nothing_is_written(hub, store):
    shards = {
        f"m-0000{n + 1}-of-00002.gguf": gguf_bytes(shard=n, of=2, size=8 * MiB) for n in (0, 1)
    }
    hub.repos["org/repo"] = shards | {"mmproj.gguf": PROJECTOR}
    previewed = locate("org/repo", download=False)
    assert not store.exists()
    assert hub.sent < 5 * MiB
    assert previewed.projector is not None
    assert previewed == locate("org/repo")


def test_without_download_a_safetensors_repository_asks_for_a_pull(hub, store):
    hub.repos["org/repo"] = checkpoint()
    with pytest.raises(BadInput, match='tightfit pull "org/repo"'):
        locate("org/repo", download=False)
    assert not store.exists()


def test_a_record_that_is_newer_or_damaged(hub, store):
    hub.repos["org/repo"] = {"m.gguf": gguf_bytes()}
    model, sent = locate("org/repo"), hub.sent
    (record,) = store.rglob("record.json")
    record.write_text(json.dumps({"version": 2}), encoding="utf-8")
    with pytest.raises(TightfitError, match="newer tightfit"):
        locate("org/repo")
    record.write_text("{", encoding="utf-8")
    with pytest.raises(TightfitError, match=r"damaged. Delete it"):
        locate("org/repo")
    record.unlink()
    assert (locate("org/repo"), hub.sent) == (model, sent)


@pytest.mark.parametrize(
    ("name", "safe"),
    [("..", "._"), ("C:\\a", "C__a"), ("nul.gguf", "_nul.gguf"), ("模型 a.gguf", "模型 a.gguf")],
)
def test_stored_names_are_legal_on_windows(name, safe):
    assert safe_name(name) == safe

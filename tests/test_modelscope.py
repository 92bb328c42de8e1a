"""ModelScope's addresses, against a hub on loopback."""

import hashlib
import json

import pytest

from support.command import serving, tightfit
from support.hub import (
    MODELSCOPE_TOKEN,
    TOKEN,
    checkpoint,
    fake_converter,
    gguf_bytes,
    modelscope_server,
    running_hub,
    split_gguf,
)
from tightfit.errors import BadInput, TightfitError
from tightfit.files.progress import SILENT
from tightfit.model.hub import hugging_face, modelscope
from tightfit.model.locate import locate
from tightfit.model.pull import pull
from tightfit.model.spec import parse_spec
from tightfit.units import MiB

MODEL = gguf_bytes()
NAME = "模型 a+b&c-Q4_K_M.gguf"
SITE = "https://modelscope.cn/models/Org/Repo"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def hub(monkeypatch, store):
    with running_hub(monkeypatch, store, modelscope=True) as hub:
        hub.repos["org/repo"] = {NAME: MODEL}
        yield hub


@pytest.fixture(autouse=True)
def other_hub(monkeypatch, store):
    with running_hub(monkeypatch, store) as hub:
        hub.repos["org/repo"] = {NAME: gguf_bytes("other")}
        yield hub


def pulled(spec: str = "ms://org/repo", **options) -> bytes:
    return pull(spec, SILENT, **options).model.path.read_bytes()


@pytest.mark.parametrize(
    ("address", "meaning"),
    [
        ("ms://Org/Repo:q8_0", "ms://Org/Repo:q8_0"),
        ("MS://Org/Repo/", "ms://Org/Repo"),
        ("modelscope://Org/Repo", "ms://Org/Repo"),
        ("modelscope.cn/Org/Repo:Q8_0", "ms://Org/Repo:Q8_0"),
        ("www.modelscope.cn/models/Org/Repo", "ms://Org/Repo"),
        ("ms://Org/Repo/sub/m.gguf", "ms://Org/Repo:sub/m.gguf"),
        (f"{SITE}/summary#usage", "ms://Org/Repo"),
        (f"{SITE}/files", "ms://Org/Repo"),
        (f"{SITE}/tree/master/Q8_0", "ms://Org/Repo:Q8_0"),
        (f"{SITE}/resolve/master/a%20b.gguf", "ms://Org/Repo:a b.gguf"),
        (f"{SITE}/file/view/master/Q8_0%2Fm.gguf?status=2", "ms://Org/Repo:Q8_0/m.gguf"),
        (f"{SITE}/resolve/master/model.safetensors", "ms://Org/Repo"),
        (
            "https://modelscope.cn/api/v1/models/Org/Repo/repo?Revision=master&FilePath=m.gguf",
            "ms://Org/Repo:m.gguf",
        ),
        ("https://huggingface.co/Org/Repo/tree/main", "Org/Repo"),
        ("https://huggingface.co/Org/Repo/blob/main/sub/m.gguf", "Org/Repo:sub/m.gguf"),
        ("https://hf.co/Org/Repo/resolve/main/m.gguf?download=true", "Org/Repo:m.gguf"),
        ("https://huggingface.co/Org/Repo?show_file_info=m.gguf", "Org/Repo:m.gguf"),
        ("Org/Repo:sub/m.gguf", "Org/Repo:sub/m.gguf"),
        ("modelscope/Repo", "modelscope/Repo"),
    ],
)
def test_addresses_as_people_copy_them(address, meaning):
    assert str(parse_spec(address)) == meaning


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (f"{SITE}/resolve/v1.0/m.gguf", "revision v1.0.*only master"),
        ("https://huggingface.co/Org/Repo/tree/old", "revision old.*only main"),
        ("https://modelscope.cn/datasets/Org/Repo", "no page of a model"),
        ("https://modelscope.ai/models/Org/Repo", "Set MODELSCOPE_ENDPOINT"),
        ("https://modelscope.cn.example/Org/Repo", "is missing"),
        ("ms://Repo", "ms://org/repo"),
    ],
)
def test_addresses_that_cannot_be_fetched(address, message):
    with pytest.raises(BadInput, match=message):
        parse_spec(address)


def test_the_two_hubs_keep_their_repositories_apart(hub):
    assert (pulled(), pulled("org/repo")) == (MODEL, gguf_bytes("other"))
    hub.requests.clear()
    assert locate(f"{SITE}:q4_k_m").path.read_bytes() == MODEL
    assert hub.requests == []


def test_a_files_address_brings_its_shards_and_its_projector(hub):
    shards, projector = split_gguf("Q8_0/m-Q8_0", 2), gguf_bytes(architecture="clip")
    hub.repos["org/repo"] |= shards | {"mmproj-F16.gguf": projector}
    report = pull(f"{SITE}/resolve/master/Q8_0/m-Q8_0-00002-of-00002.gguf", SILENT).to_json()
    assert [file["sha256"] for file in report["files"]] == [
        hashlib.sha256(content).hexdigest() for content in (*shards.values(), projector)
    ]
    assert (report["quant"], report["revision"]) == ("Q8_0", f"{4:040x}")


@pytest.mark.parametrize("ignore_range", [False, True])
def test_a_download_resumes_within_a_run_and_in_the_next(hub, ignore_range):
    hub.cut_after, hub.allowance = 15_000, 40_000
    with pytest.raises(TightfitError, match=r"Cannot fetch.*MODELSCOPE_ENDPOINT"):
        pulled()
    hub.cut_after, hub.allowance, hub.ignore_range = None, None, ignore_range
    assert pulled() == MODEL
    assert hub.sent == len(MODEL) + 40_000 * ignore_range


def test_a_damaged_file_and_one_without_a_checksum_are_not_kept(hub, store):
    hub.corrupt = {NAME}
    with pytest.raises(TightfitError, match=r"arrived damaged.*SHA-256.*MODELSCOPE_ENDPOINT"):
        pulled()
    hub.corrupt, hub.lists_checksums, hub.sent = set(), False, 0
    with pytest.raises(TightfitError, match="no SHA-256 checksum"):
        pulled()
    assert (hub.sent, list(store.rglob("*.gguf*"))) == (0, [])


def test_safetensors_are_checked_and_converted(hub, monkeypatch):
    fake_converter(monkeypatch)
    hub.repos["org/repo"], hub.corrupt = checkpoint(), {"tokenizer.json"}
    with pytest.raises(BadInput, match='tightfit pull "ms://org/repo"'):
        locate("ms://org/repo", download=False)
    with pytest.raises(TightfitError, match=r"tokenizer\.json arrived damaged"):
        pulled()
    hub.corrupt = set()
    assert locate("ms://org/repo").name == "repo-Q8_0"
    assert pulled(verify=True) == gguf_bytes("weights")


def test_a_plan_reads_only_the_header(hub, store):
    hub.repos["org/repo"] = {NAME: gguf_bytes(size=8 * MiB)}
    previewed = locate("ms://org/repo", download=False)
    assert hub.sent < 3 * MiB
    assert not store.exists()
    assert previewed == locate("ms://org/repo")


def test_each_token_goes_only_to_its_own_hub(hub, other_hub, monkeypatch):
    hub.private = other_hub.private = {"org/repo"}
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(BadInput, match="MODELSCOPE_API_TOKEN"):
        pulled()
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", f"{MODELSCOPE_TOKEN}\r\n")
    with modelscope_server() as hub.cdn:
        assert (pulled(), pulled("org/repo")) == (MODEL, gguf_bytes("other"))
    assert hub.credentials == {f"Bearer {MODELSCOPE_TOKEN}", f"m_session_id={MODELSCOPE_TOKEN}"}
    assert other_hub.credentials == {f"Bearer {TOKEN}"}
    assert (hub.cdn.sent, hub.cdn.credentials) == (len(MODEL), set())


def test_no_token_is_made_for_an_endpoint_that_is_the_other_hub(monkeypatch):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", MODELSCOPE_TOKEN)
    assert hugging_face.token() is None
    assert modelscope.credentials()
    monkeypatch.setenv("HF_ENDPOINT", "https://www.modelscope.cn/")
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", "huggingface.co")
    assert (hugging_face.token(), modelscope.credentials()) == (False, {})


def test_a_malformed_token_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "sec ret")
    with pytest.raises(BadInput, match="Copy it again") as caught:
        pulled()
    assert "sec ret" not in str(caught.value)
    assert hub.requests == []


def test_refusals_name_the_address_to_write(hub, monkeypatch):
    with pytest.raises(BadInput, match=r"ms://org/typo was not found.*Check the spelling"):
        pulled("ms://org/typo")
    with pytest.raises(BadInput, match="as in ms://org/repo:Q4_K_M"):
        pulled("ms://org/repo:Q9")
    monkeypatch.setattr(modelscope, "MOST_FILES", 1)
    with pytest.raises(BadInput, match="lists only that many"):
        pulled()


@pytest.mark.parametrize(
    ("status", "message"), [(503, "answered 503"), (429, "answered 429"), (200, "like ModelScope")]
)
def test_an_outage_leaves_the_stored_copy_usable(hub, status, message):
    pulled()
    hub.outage = status
    assert pulled() == MODEL
    with pytest.raises(TightfitError, match=message):
        pulled("ms://org/repo:Q8_0")


@pytest.mark.parametrize("trouble", [503, 403, 200, "dropped"])
def test_a_failure_of_hugging_face_names_the_modelscope_address(hub, other_hub, trouble):
    if trouble == "dropped":
        other_hub.allowance = 0
    else:
        other_hub.outage = trouble
    with pytest.raises(TightfitError, match=r"try ms://org/repo:Q4_K_M\.$"):
        pulled("org/repo:Q4_K_M")
    assert hub.requests == []


def test_plan_and_serve_take_an_address(hub, dense):
    hub.repos["org/repo"] = {"m-Q8_0.gguf": dense.read_bytes()}
    assert json.loads(tightfit("plan", "ms://org/repo:Q8_0", "--json").stdout)["fits"]
    with serving(f"{SITE}/resolve/master/m-Q8_0.gguf", "-t", 1, "--context", 512) as server:
        assert server.complete("Hello", n_predict=2).json()["tokens_predicted"] == 2

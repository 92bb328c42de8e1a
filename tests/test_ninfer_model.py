"""The header of a `.ninfer` file, which may be damaged or hostile."""

import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.hub import running_hub
from support.ninfer import SIZES, framed, header, write_model
from tightfit.errors import BadInput
from tightfit.model.locate import locate
from tightfit.ninfer.model import Weights

SMALL = {"text/token_embedding": 10, "text/layers": 100}


def with_object(**fields):
    changed = header(SMALL)
    changed["objects"][1] |= fields
    return framed(json.dumps(changed).encode()).ljust(8192, b"\0")


def test_the_published_file(tmp_path):
    path = write_model(tmp_path / "qwen 模型.NInfer")
    for model in (locate(str(path)), locate(str(tmp_path))):
        assert (model.name, model.path, model.architecture) == ("qwen 模型", path, "qwen3.8-27b")
        assert model.weights == Weights(12_455_583_744, 834_355_200, 278_744_064, 300_000_000)
        assert [shard.path for shard in model.shards] == [path]


def test_a_folder_with_two_names_both(tmp_path):
    for name in ("a.ninfer", "b.ninfer"):
        write_model(tmp_path / name, SMALL)
    with pytest.raises(BadInput, match=r"(?s)holds 2 models.*a\.ninfer.*b\.ninfer"):
        locate(str(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF\3\0\0\0", "it is a GGUF file"),
        (framed(b"{}", version=1), "version 1, for an early upstream"),
        (framed(b"{}", version=3), "version 3, for a later upstream"),
        (b"NINFER\0", "ends inside its header"),
        (framed(b"{}" * 50)[:40], "ends inside its header"),
        (b"NINFER\0\2" + struct.pack("<Q", 2**63), "claims to be"),
        (framed(b"{}"), "lacks the field 'identity'"),
        (framed(b"\xff\xfe{"), "not the JSON"),
        (framed(b"[" * 100_000), "not the JSON"),
        (with_object(bytes=-5), "not the JSON"),
        (with_object(bytes=1e3), "not the JSON"),
        (with_object(name=None), "not the JSON"),
        (with_object(offset=0), "overlap"),
        (with_object(name="other"), "no text model"),
        (with_object(offset=2**40), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, content, message):
    (path := tmp_path / "m.ninfer").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        locate(str(path))


def test_a_download_that_lacks_one_byte(tmp_path):
    path = write_model(tmp_path / "m.ninfer", SIZES)
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size - 1)
    with pytest.raises(BadInput, match="1 bytes are missing"):
        locate(str(path))


def test_another_model_is_explained(tmp_path):
    path = write_model(tmp_path / "m.ninfer", SMALL, model_id="qwen3.6-35b-a3b")
    with pytest.raises(BadInput, match=r"'qwen3.6-35b-a3b'.*knows only those of qwen3.8-27b"):
        locate(str(path))


def test_under_another_name(tmp_path):
    with pytest.raises(BadInput, match=r"must end in \.ninfer"):
        locate(str(write_model(tmp_path / "m.bin", SMALL)))


def test_from_the_hub(monkeypatch, tmp_path):
    content = with_object()
    with running_hub(monkeypatch, tmp_path / "home") as hub:
        hub.repos["org/fork"] = {"q.ninfer": content, "README.md": b"words"}
        hub.repos["org/upstream"] = {"q.ninfer": framed(b"{}", version=3)}
        with pytest.raises(BadInput, match=r"org/upstream/q\.ninfer is a NInfer file of version 3"):
            locate("org/upstream")
        planned = locate("org/fork", download=False)
        assert not list(tmp_path.rglob("*.ninfer"))
        assert locate("org/fork") == planned
    assert locate("org/fork").path.read_bytes() == content


@given(st.integers(0, 330), st.binary(min_size=1, max_size=4))
def test_any_damage_is_read_or_refused(tmp_path_factory, position, junk):
    content = bytearray(with_object())
    content[position : position + len(junk)] = junk
    (path := tmp_path_factory.getbasetemp() / "damaged.ninfer").write_bytes(content)
    try:
        assert locate(str(path)).weights.text <= len(content)
    except BadInput as error:
        assert str(path) in str(error)

"""Users' text arrives intact, however it was saved."""

import gzip
import io

import pytest

from tightfit.errors import BadInput
from tightfit.text import read_stream
from tightfit.units import MiB

WESTERN = [
    "José",
    "Müller",
    r"C:\Users\José\models",
    "llama-server -m C:\\Users\\Müller\\m.gguf -c 4096\n" + "rem a line of the script\n" * 100,
    "Größe: 5 €, “naïve” façade\n",
]
CHINESE = [
    "你好世界\n",
    "暗号是 PELICAN。",
    r"llama-server -m D:\模型\a.gguf",
    "这是一个很长的文档。请记住其中的暗号。\n" * 5000,
    "Plain English text. " * 400 + "你好世界" + "Plain English text. " * 130,
]
SYMBOLS = ["", "°C", "€", "✓ ok\n✗ no\n", "→→→→", "\x1b[0m\x1b[1m", "# coding: cp1252\né", "Ã©"]
SAVED = [
    (WESTERN, "cp1252"),
    ([*CHINESE, "你好", "模型"], "gbk"),
    *((WESTERN + CHINESE + SYMBOLS, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    *((WESTERN + CHINESE, encoding) for encoding in ("utf-16-le", "utf-16-be")),
]


def read(data):
    return read_stream(io.BytesIO(data), "note.txt")


@pytest.mark.parametrize(("texts", "encoding"), SAVED, ids=[encoding for _, encoding in SAVED])
def test_text_arrives_intact(texts, encoding):
    assert [text[:40] for text in texts if read(text.encode(encoding)) != text] == []


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_log_with_half_a_character_still_opens(end):
    log = "tokens = [▁the, ".encode() + b"\xe2\x96...\nCPU buffer size = 100 MiB\n" + end
    assert "CPU buffer size = 100 MiB" in read(log)


@pytest.mark.parametrize(
    "data",
    [gzip.compress(bytes(range(256)), mtime=0), b"GGUF\3\0\0\0" + bytes(8), b"a" * (16 * MiB + 1)],
    ids=["gzip", "gguf", "huge"],
)
def test_what_is_not_text_is_refused(data):
    with pytest.raises(BadInput, match=r"note\.txt is not a text file"):
        read(data)

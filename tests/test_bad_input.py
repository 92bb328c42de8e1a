"""Each mistake gets its cause, a way out and the right exit status, and leaves nothing running."""

import os
import shutil
import socket
import struct

import psutil
import pytest

from support import models
from support.command import tightfit


def refused(status, *arguments):
    mark = {"TIGHTFIT_TEST_MARK": str(os.getpid())}
    done = tightfit(*arguments, env=os.environ | mark, timeout=60)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    environments = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    assert not any(mark.items() <= environment.items() for environment in environments)
    return done.stderr


def test_a_missing_file(tmp_path):
    assert "没有 such.gguf" in refused(2, "run", tmp_path / "没有 such.gguf", "Hi")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-4096], "4 KiB are missing. Download it again"),
        (lambda data: data[:1000], "ends inside its header"),
        (lambda data: b"PK\x03\x04" + data, "is not a GGUF file"),
        (lambda data: data[:8] + struct.pack("<Q", 2**62) + data[16:], "damaged header"),
        (lambda data: data.replace(b".block_count", b".other_count"), "gives 0 layers"),
        (lambda data: data.replace(b"blk.1.attn_norm", b"blk.1.xxxx_norm"), "attn_norm.weight"),
    ],
)
def test_a_damaged_file(tiny, tmp_path, damage, cause):
    (path := tmp_path / "model.gguf").write_bytes(damage(tiny.read_bytes()))
    assert cause in refused(2, "run", path, "Hi")


def test_a_missing_shard(split, tmp_path):
    first = shutil.copy(split, tmp_path)
    assert "Shard 2 of 3 is missing" in refused(2, "serve", first, "--port", "0")


def test_an_architecture_that_the_engine_lacks(tmp_path):
    path = models.dense(tmp_path / "model.gguf", "futuristic")
    message = refused(1, "run", path, "Hi")
    assert "does not know this architecture" in message
    assert "newer than the engine" in message


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refused(2, "serve", tiny, "--port", port)


def test_too_little_ram_even_for_the_dense_part(hollow_35b):
    message = refused(1, "run", hollow_35b, "Hi", "--ram", "1G")
    assert "1.54 GiB are weights that must stay there" in message
    assert "raise --ram to" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ram lots", "'lots' is not a size"),
        ("--ram 6", "Add a unit, as in 6G"),
        ("--ram -1G", "'-1G' is not a size"),
        ("--context 0", "holds nothing"),
        ("--context 1e99", "not a usable number of tokens"),
        ("--context 4k -c 4096", "Give only one"),
        ("--expert-cache 10K", "Give --expert-cache 1M or more"),
        ("--expert-cache 1G --no-pager", "Give only one"),
        ("-ctv q8_0 -fa off", "needs flash attention"),
        ("-ctk q3", "not one of f32, f16"),
        ("--temp nan", "not a number"),
        ("--spec-type draft-mtp", "no MTP block"),
        ("--host 0.0.0.0", "Add --api-key"),
        ("--engine /no/such/server", "is no llama-server that exists"),
        ("--rpc somewhere", "not a worker's address"),
        ("--rpc 127.0.0.1:1 --engine embedded", "GGML_RPC=ON"),
        ("-ot exps", "names no buffer"),
        ("-ot (=CPU", "not a regular expression"),
        ("-ot exps=CUDA7", "'CUDA7', which is not here"),
        ("--ssl-key-file key.pem", "reverse proxy"),
        ("-m other.gguf", "other.gguf is missing"),
        ("-tz 4", "No such option"),
        ("--api-key ,", "--api-key is empty"),
    ],
)
@pytest.mark.slow
def test_nonsense_flags(tiny, flags, cause):
    assert cause in refused(2, "serve", tiny, "--port", "0", *flags.split())

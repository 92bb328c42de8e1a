"""Whatever happens to the store, the answer is right and the other conversations survive."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from support.agent_work import TOOLS
from support.command import eventually, serving, tightfit
from support.talk import FROM_DISK, TOOL_TEMPLATE, Talk, once_saved, saved, warnings, words


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def alter(path):
    data = bytearray(path.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 64] = bytes(byte ^ 0x55 for byte in data[middle : middle + 64])
    path.write_bytes(data)


def overwrite(path):
    path.write_bytes(b"junk" * 5000)


def alter_tokens(path):
    with closing(sqlite3.connect(path)) as index, index:
        index.execute("UPDATE conversations SET tokens = zeroblob(length(tokens))")


@pytest.fixture(scope="module")
def server(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with serving(dense, *FROM_DISK, "--conversations-dir", folder) as up:
        up.folder = folder
        yield up


def two_on_disk(server, seed):
    talks = Talk(), Talk()
    for number, talk in enumerate(talks):
        talk.say(server, words(f"{seed} {number}", 300))
    Talk().say(server, "Out.")
    return *talks, once_saved(server, talks[1]) and once_saved(server, talks[0])["id"]


def next_turn(server, talk):
    """The tokens that it reused, once its answer has been compared with a recomputed one."""
    answer = talk.copy().say(server, "Go on.")
    assert answer["message"] == talk.copy().say(server, "Go on.", cache_prompt=False)["message"]
    return answer["cache_n"]


@pytest.mark.parametrize("damage", [truncate, alter, overwrite, os.unlink])
def test_a_damaged_state_is_computed_again(server, damage):
    engine = server.engine
    victim, other, id = two_on_disk(server, damage.__name__)
    damage(*server.folder.glob(f"{id}.*.state"))
    assert next_turn(server, victim) < 20
    assert f"conversation {id} is missing or damaged" in warnings(server)
    assert next_turn(server, other) > 300
    assert eventually(lambda: [each for each in saved(server) if each["id"] == id])[0]["has_state"]
    assert server.engine == engine


@pytest.mark.parametrize("damage", [truncate, overwrite, alter_tokens, os.unlink])
def test_a_damaged_index_is_built_anew(server, damage):
    first, second, _ = two_on_disk(server, f"index {damage.__name__}")
    damage(server.folder / "index.sqlite")
    assert min(next_turn(server, first), next_turn(server, second)) > 300


def test_the_index_stands_in_for_a_damaged_record(server):
    victim, _, id = two_on_disk(server, "record")
    alter(server.folder / f"{id}.json.gz")
    assert next_turn(server, victim) > 300


def test_the_whole_folder_may_go(server):
    victim, _, _ = two_on_disk(server, "folder")
    shutil.rmtree(server.folder)
    assert next_turn(server, victim) < 20
    assert next_turn(server, two_on_disk(server, "after")[0]) > 300


def test_other_weights_of_the_same_shape_get_none_of_its_states(dense, tmp_path, fresh_home):
    model = shutil.copy2(dense, tmp_path / "model.gguf")
    with serving(model, *FROM_DISK) as server:
        talk, _, _ = two_on_disk(server, "swap")
    data = model.read_bytes()
    row = 512
    start = len(data) - 200 * row
    model.write_bytes(data[:start] + data[start + row :] + data[start : start + row])
    shutil.copystat(dense, model)
    with serving(model, *FROM_DISK) as server:
        assert talk.copy().say(server, "Go on.")["cache_n"] == 0
    with serving(dense, *FROM_DISK) as server:
        assert next_turn(server, talk) > 300


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=24M", "none", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounts a small disk, as root on Linux")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_costs_only_the_new_state(dense, small_disk):
    flags = (*FROM_DISK, "--conversations-dir", small_disk / "store")
    with serving(dense, *flags) as server:
        first, second, _ = two_on_disk(server, "full")
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**25))
        assert next_turn(server, first) > 300
        assert "is full. Free some space" in warnings(server)
    with serving(dense, *flags) as server:
        assert next_turn(server, second) > 300
        (small_disk / "filler").unlink()
        assert next_turn(server, two_on_disk(server, "room")[0]) > 300


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
@pytest.mark.parametrize("engine", ["embedded", "llama_server"])
def test_a_save_that_ends_half_way_leaves_the_earlier_one(request, dense, fresh_home, engine):
    """At the limit the embedded engine's write fails, and a llama-server is killed."""
    path = engine if engine == "embedded" else request.getfixturevalue(engine)
    with serving(dense, *FROM_DISK, "--engine", path, "--vram", "0", "--context", "2k") as server:
        first, second, _ = two_on_disk(server, "half")
        server.engine.rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
        first.say(server, words(1, 200))
        assert next_turn(server, second) > 300
        assert server.status()["restarts"] == (engine != "embedded")
        assert ("could not write" if engine == "embedded" else "again") in warnings(server)
        assert 300 < next_turn(server, first) < 400
    assert list(fresh_home.glob("conversations/*.part")) == []


@pytest.mark.parametrize("step", ["os.fsync", "files.write_record", "index.Index.put"])
@pytest.mark.slow
def test_a_server_killed_while_it_files_a_state(dense, fresh_home, step):
    with serving(dense, *FROM_DISK) as server:
        first, second, _ = two_on_disk(server, step)
    dying = (
        "import os; from tightfit.conversations import files, index; from tightfit.cli import main;"
        f"{step} = lambda *_: os._exit(9); main()"
    )
    with serving(dense, *FROM_DISK, command=[sys.executable, "-c", dying]) as server:
        first.say(server, words(1, 200))
        assert server.process.wait(30) == 9
    with serving(dense, *FROM_DISK) as server:
        kinds = sorted(path.suffix for path in fresh_home.glob("conversations/*.*.*"))
        assert kinds == [".gz", ".gz", ".state", ".state"]
        assert next_turn(server, first) > (500 if step == "index.Index.put" else 300)
        assert next_turn(server, second) > 300


def test_after_a_failed_computation_the_retry_starts_from_disk(tiny, tmp_path, fresh_home):
    model, talk = shutil.copy(tiny, tmp_path / "model.gguf"), Talk()
    with serving(model, *FROM_DISK, "--expert-cache", "1M") as server:
        talk.say(server, words(1, 300))
        once_saved(server, talk)
        whole = model.read_bytes()
        os.truncate(model, len(whole) - 2**21)
        request = {"messages": [*talk.messages, {"role": "user", "content": words(2, 300)}]}
        assert "could not supply" in server.http.post("/v1/chat/completions", json=request).text
        with model.open("ab") as file:
            file.write(whole[-(2**21) :])
        assert talk.say(server, words(2, 300))["cache_n"] > 300


def test_a_later_format_is_left_alone(dense, fresh_home):
    assert tightfit("conversations").returncode == 0
    with closing(sqlite3.connect(fresh_home / "conversations" / "index.sqlite")) as index:
        index.execute("PRAGMA user_version = 2")
    for command in (["conversations", "remove", "--all"], ["serve", dense, "--port", "0"]):
        assert "A later tightfit wrote" in tightfit(*command).stderr


def test_a_record_of_format_1_opens(tmp_path):
    """Never change this one: users have such files."""
    record = b"""{"format": 1, "id": "0123456789ab", "title": "Hi", "model_name": "m", "model": "f",
        "length": 3, "prompt_length": 2, "shared": false, "media_end": 0, "media_extra": 0,
        "state": {"size": 9, "checksum": "00000000000000000000000000000000", "checkpoints": [1],
            "origin": {"setup": "s", "kv_k": "f16", "kv_v": "f16", "rotated": true,
                "projector": null}},
        "tokens": [5, 6, 7]}"""
    (tmp_path / "0123456789ab.json.gz").write_bytes(gzip.compress(record))
    done = tightfit("conversations", "export", "0123", "--conversations-dir", tmp_path)
    exported = json.loads(done.stdout)
    assert (exported["title"], exported["tokens"], exported["has_state"]) == ("Hi", [5, 6, 7], True)


def test_what_is_written_has_no_field_that_an_earlier_release_refuses(dense, fresh_home):
    """One may share the folder. It takes further fields only directly within `state`."""
    with serving(dense, *FROM_DISK, "--chat-template-file", TOOL_TEMPLATE) as server:
        Talk().say(server, words(1, 300), tools=TOOLS)
    (path,) = fresh_home.glob("conversations/*.json.gz")
    record = json.loads(gzip.decompress(path.read_bytes()))
    with closing(sqlite3.connect(path.with_name("index.sqlite"))) as index:
        (row,) = index.execute("SELECT fields FROM conversations").fetchone()
    assert (record.pop("format"), record["state"]["tools"]) == (1, TOOLS)
    del record["tokens"]
    for fields in (record, json.loads(row)):
        assert set(fields["state"]["origin"]) == {"setup", "kv_k", "kv_v", "rotated", "projector"}
        assert set(fields) == {
            *("id", "title", "model_name", "model", "length", "prompt_length", "state"),
            *("shared", "media_end", "media_extra"),
        }

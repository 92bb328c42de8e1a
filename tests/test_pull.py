"""`tightfit pull`, against a hub on loopback."""

import errno
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from support.hub import TOKEN, checkpoint, fake_converter, gguf_bytes, running_hub, split_gguf
from tightfit.cli.pull import pull as pull_command
from tightfit.errors import BadInput, TightfitError
from tightfit.report.progress import terminal_progress

MODEL = gguf_bytes()
NAME = "模型 m-Q4_K_M.gguf"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "my home 模型"


@pytest.fixture(autouse=True)
def hub(monkeypatch, store):
    with running_hub(monkeypatch, store) as hub:
        hub.repos["org/repo"] = {NAME: MODEL}
        yield hub


def run(*arguments: str):
    return CliRunner().invoke(pull_command, arguments, catch_exceptions=False)


def pull(*arguments: str) -> Path:
    return Path(run(*arguments).stdout.removesuffix("\n"))


def kept(store: Path) -> set[str]:
    return {path.name for path in store.rglob("*") if path.is_file()} - {"lock", "record.json"}


def flip_last_bit(path: Path) -> None:
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_the_path_goes_to_stdout_and_progress_to_stderr(store):
    result = run("org/repo")
    (path,) = store.rglob("*.gguf")
    assert result.stdout == f"{path}\n"
    assert result.stderr == f"Downloading {NAME} (64 KiB)\n"
    assert path.read_bytes() == MODEL


def test_shards_in_a_subfolder_come_with_one_projector_that_quants_share(hub, store):
    shards, projector = split_gguf("Q8_0/m-Q8_0", 3), gguf_bytes(architecture="clip")
    hub.repos["org/repo"] = shards | {"m-Q4_0.gguf": MODEL, "mmproj-F32.gguf": b"unused"}
    hub.repos["org/repo"]["mmproj-F16.gguf"] = projector
    report = json.loads(run("org/repo:q8_0", "--json").stdout)
    contents = [*shards.values(), projector]
    assert [Path(file["path"]).read_bytes() for file in report["files"]] == contents
    assert [file["sha256"] for file in report["files"]] == [
        hashlib.sha256(content).hexdigest() for content in contents
    ]
    assert (report["quant"], report["path"]) == ("Q8_0", report["files"][0]["path"])

    assert json.loads(run("org/repo:Q4_0", "--json").stdout)["projector"] == report["projector"]
    assert hub.sent == sum(map(len, contents)) + len(MODEL)
    assert len(kept(store)) == 5


def test_a_repository_that_lacks_a_shard_is_refused_before_any_download(hub):
    hub.repos["org/repo"] = split_gguf("m", 3)
    del hub.repos["org/repo"]["m-00002-of-00003.gguf"]
    with pytest.raises(BadInput, match="lacks the shard m-00002-of-00003"):
        pull("org/repo")
    assert hub.sent == 0


def test_dropped_connections_are_resumed_within_a_run(hub):
    hub.cut_after = 10_000
    assert pull("org/repo").read_bytes() == MODEL
    assert hub.sent == len(MODEL)


@pytest.mark.parametrize("ignore_range", [False, True])
def test_an_interrupted_download_is_resumed_by_the_next_run(hub, store, ignore_range):
    hub.allowance = 40_000
    with pytest.raises(TightfitError, match="same command resumes"):
        pull("org/repo")
    assert kept(store) == {f"{NAME}.part"}
    hub.allowance, hub.ignore_range = None, ignore_range
    assert pull("org/repo").read_bytes() == MODEL
    assert hub.sent == len(MODEL) + 40_000 * ignore_range
    assert kept(store) == {NAME}


def test_a_part_of_an_older_revision_is_not_resumed_but_removed(hub, store):
    hub.allowance = 40_000
    with pytest.raises(TightfitError):
        pull("org/repo")
    hub.allowance, hub.repos["org/repo"][NAME] = None, gguf_bytes("new")
    assert pull("org/repo").read_bytes() == gguf_bytes("new")
    assert kept(store) == {NAME}


def test_a_corrupted_download_is_discarded(hub, store):
    hub.corrupt = {NAME}
    with pytest.raises(TightfitError, match=r"arrived damaged.*SHA-256"):
        pull("org/repo")
    assert kept(store) == set()


def test_a_newer_revision_replaces_the_old_one_only_when_complete(hub):
    hub.repos["org/repo"] = split_gguf("m", 2, "old")
    old = pull("org/repo")
    hub.repos["org/repo"]["README.md"], hub.sent = b"A new commit, with the same weights.", 0
    assert (pull("org/repo"), hub.sent) == (old, 0)

    hub.repos["org/repo"] = split_gguf("m", 2, "new")
    hub.corrupt = {"m-00002-of-00002.gguf"}
    with pytest.raises(TightfitError):
        pull("org/repo")
    assert {p.name: p.read_bytes() for p in old.parent.iterdir()} == split_gguf("m", 2, "old")

    hub.corrupt = set()
    new = pull("org/repo")
    assert {p.name: p.read_bytes() for p in new.parent.iterdir()} == split_gguf("m", 2, "new")
    assert not old.parent.exists()


@pytest.mark.parametrize("damage", [flip_last_bit, lambda path: os.truncate(path, 1000)])
@pytest.mark.parametrize("converted", [False, True])
def test_verify_finds_damage_and_its_advice_repairs_it(hub, monkeypatch, damage, converted):
    if converted:
        fake_converter(monkeypatch)
        hub.repos["org/repo"] = checkpoint()
    path = pull("org/repo")
    content = path.read_bytes()
    assert "verified: 1 of 1" in run("org/repo", "--verify").stderr
    damage(path)
    with pytest.raises(TightfitError, match="Delete that file and run `tightfit pull") as caught:
        pull("org/repo", "--verify")
    assert caught.value.exit_status == 1
    assert str(path) in str(caught.value)
    path.unlink()
    assert pull("org/repo").read_bytes() == content


def test_a_stored_file_with_a_broken_header_points_to_verify():
    pull("org/repo").write_bytes(bytes(len(MODEL)))
    with pytest.raises(BadInput, match="pull --verify"):
        pull("org/repo")


def test_a_local_file_is_printed_but_cannot_be_verified(tmp_path):
    (path := tmp_path / NAME).write_bytes(MODEL)
    assert pull(str(path)) == path
    with pytest.raises(BadInput, match="no checksum"):
        pull(str(path), "--verify")


def test_free_space_is_checked_first_and_counts_only_what_is_lacking(hub, monkeypatch):
    hub.allowance = 40_000
    with pytest.raises(TightfitError):
        pull("org/repo")
    hub.allowance, disk = None, SimpleNamespace(free=len(MODEL) - 40_001)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    with pytest.raises(TightfitError, match=r"needs 25 KiB of disk space.*TIGHTFIT_HOME"):
        pull("org/repo")
    assert hub.sent == 40_000
    disk.free += 1
    assert pull("org/repo").read_bytes() == MODEL


def test_a_disk_that_fills_during_the_download(store, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TightfitError, match=r"disk .* is full"):
        patch.setattr(os, "fsync", no_space)
        pull("org/repo")
    assert kept(store) == {f"{NAME}.part"}
    assert pull("org/repo").read_bytes() == MODEL


def test_a_home_that_is_no_folder(store):
    store.touch()
    with pytest.raises(TightfitError, match="TIGHTFIT_HOME"):
        pull("org/repo")


@pytest.mark.parametrize(("kind", "message"), [("gated", "is gated"), ("private", "not found")])
def test_a_protected_repository_needs_the_token(hub, monkeypatch, kind, message):
    getattr(hub, kind).add("org/repo")
    with pytest.raises(BadInput, match=f"{message}.*HF_TOKEN"):
        pull("org/repo")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert pull("org/repo").read_bytes() == MODEL


@pytest.mark.parametrize(
    ("spec", "files", "message"),
    [
        ("org/typo", {}, "Check the spelling"),
        ("org/repo:Q9", {NAME: MODEL}, "On offer: Q4_K_M"),
        ("org/repo", {"README.md": b"", "pytorch_model.bin": b""}, "holds no GGUF model"),
        ("org/repo", checkpoint("GPT2LMHeadModel"), "GPT2LMHeadModel.*GGUF repository"),
        ("org/repo:Q4_0", checkpoint(), "Q8_0 only"),
    ],
)
def test_refusals_fetch_no_weights_and_leave_nothing(hub, store, spec, files, message):
    hub.repos["org/repo"] = files
    with pytest.raises(BadInput, match=message):
        pull(spec)
    assert hub.sent <= len(files.get("config.json", b""))
    assert not store.exists()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("offline", "offline mode"),
        ("refused", "Cannot fetch"),
        (503, "answered 503"),
        (200, "does not answer like"),
    ],
)
def test_without_a_hub_only_stored_models_are_available(hub, monkeypatch, trouble, message):
    path = pull("org/repo")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if trouble == "offline":
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        elif trouble == "refused":
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        else:
            hub.outage = trouble
        result = run("org/repo")
        assert result.stdout == f"{path}\n"
        assert "Keeping the stored copy" in result.stderr
        with pytest.raises(TightfitError, match=message) as caught:
            pull("org/repo:Q8_0")
    assert caught.value.exit_status == 1


@pytest.mark.parametrize(
    "name", ["../../../../m.gguf", "a/../../../../../m.gguf", "{outside}/m.gguf"]
)
def test_names_that_lead_out_of_the_repository_are_ignored(hub, tmp_path, name):
    hub.repos["org/repo"] = {name.format(outside=f"/{tmp_path.as_posix()}"): MODEL}
    with pytest.raises(BadInput, match="holds no GGUF model"):
        pull("org/repo")
    assert kept(tmp_path) == set()


def test_a_windows_path_as_a_name_stays_in_the_store(hub, store):
    hub.repos["org/repo"] = {r"C:\..\m.gguf": MODEL}
    path = pull("org/repo")
    assert path.name == "C__.._m.gguf"
    assert path.parents[2] == store / "models"


def test_safetensors_are_converted_once_per_content_and_then_deleted(hub, store, monkeypatch):
    conversions = fake_converter(monkeypatch)
    hub.repos["org/repo"] = checkpoint()
    first = pull("org/repo")
    assert pull("org/repo:q8_0") == first
    assert conversions == [set(checkpoint()) - {"pytorch_model.bin"}]
    assert kept(store) == {"repo-Q8_0.gguf"}
    hub.repos["org/repo"]["model.safetensors"] = b"retrained"
    assert pull("org/repo").read_bytes() == gguf_bytes("retrained")
    assert not first.exists()


def test_small_source_files_are_checked_too(hub):
    hub.repos["org/repo"], hub.corrupt = checkpoint(), {"tokenizer.json"}
    with pytest.raises(TightfitError, match=r"tokenizer.json arrived damaged"):
        pull("org/repo")


def test_sources_that_the_converter_rejects_are_not_kept(hub, store):
    hub.repos["org/repo"] = checkpoint()
    with pytest.raises(BadInput, match=r"model.safetensors"):
        pull("org/repo")
    assert kept(store) == set()


def test_a_conversion_needs_room_for_its_result_too(hub, monkeypatch):
    hub.repos["org/repo"] = checkpoint()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10_000))
    with pytest.raises(TightfitError, match="Downloading and converting org/repo needs"):
        pull("org/repo")
    assert not any(request.endswith(".safetensors") for request in hub.requests)


def test_a_second_process_waits_and_does_not_download_again(hub):
    def start() -> subprocess.Popen:
        command = [sys.executable, "-c", "from tightfit.cli.pull import pull; pull()", "org/repo"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | {"PYTHONUTF8": "1"}, **pipes)

    hub.released.clear()
    with start() as first:
        assert first.stderr.readline().startswith(b"Downloading")
        with start() as second:
            said = second.stderr.readline()
            hub.released.set()
            outputs = {process.stdout.read() for process in (first, second)}
    assert said.startswith(b"Waiting for another tightfit")
    assert (first.returncode, second.returncode, len(outputs)) == (0, 0, 1)
    assert hub.sent == len(MODEL)


def test_a_terminal_gets_a_bar_and_its_cursor_back(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(KeyboardInterrupt), terminal_progress() as progress:
        progress.update("Downloading [/b].gguf", 2**20, 2**22)
        raise KeyboardInterrupt
    assert "[/b].gguf" in terminal.getvalue()
    assert "1.0/4.0 MiB" in terminal.getvalue()
    assert terminal.getvalue().endswith("\x1b[?25h")


def test_a_log_gets_a_line_now_and_then(monkeypatch, capsys):
    with terminal_progress() as progress:
        for second in range(20):
            monkeypatch.setattr(time, "monotonic", lambda now=second: now)
            progress.update("Work", second, 20)
    assert capsys.readouterr().err == "Work (20 bytes)\nWork: 15 bytes of 20 bytes\n"

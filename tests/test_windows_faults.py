"""What Windows refuses, with its errors made by hand. test_windows.py meets real ones."""

import ctypes
import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.hub import gguf_bytes, running_hub
from support.releases import running_publisher
from tightfit import file_ops
from tightfit.cache_file import CacheFile
from tightfit.engine.command import Command
from tightfit.engine.failures import diagnose
from tightfit.engine.install import choose_build, install, installed
from tightfit.files.progress import SILENT
from tightfit.model.pull import pull
from tightfit.native.library import library_obstacle
from tightfit.stored import write_json


def windows_error(number):
    error = PermissionError(errno.EACCES, "Access is denied")
    error.winerror = number
    return error


@pytest.fixture
def scanner(monkeypatch):
    """Refuses the first try to rename or remove each file."""
    seen = set()

    def guarded(real):
        def call(path, *arguments, **options):
            if path.exists() and path.suffix != ".lock" and path not in seen:
                seen.add(path)
                raise windows_error(32)
            return real(path, *arguments, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    return seen


def test_nothing_that_was_written_is_lost_to_a_virus_scanner(scanner, monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path) as hub:
        hub.repos["owner/model"] = {"model-Q4_K_M.gguf": gguf_bytes()}
        assert pull("owner/model", SILENT).model.path.read_bytes() == gguf_bytes()
    with running_publisher(monkeypatch, tmp_path) as publisher:
        publisher.nightly("b1")
        install(choose_build("windows", [], processor="AMD64"))
    assert [each.name for each in installed()] == ["cpu"]
    (cache_file := CacheFile("measurements", "model", 1)).write({"uses": 3})
    assert cache_file.read()["uses"] == 3
    write_json(tmp_path / "run.json", {})
    assert (tmp_path / "run.json").exists()
    assert len(scanner) >= 6


@pytest.mark.parametrize(("number", "waits"), [(32, True), (None, False)])
def test_a_lasting_refusal_is_raised(monkeypatch, tmp_path, number, waits):
    pauses = []

    def refuse(*_):
        raise windows_error(number)

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(
        file_ops, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    )
    with pytest.raises(PermissionError):
        file_ops.rename(tmp_path / "a", tmp_path / "b")
    assert sum(pauses) == pytest.approx(file_ops.RENAME_SECONDS * waits, abs=0.5)


@pytest.mark.parametrize(
    ("status", "log", "code"),
    [
        (0xC0000005, "load_backend: loaded CPU backend", "old-runtime"),
        (0xC0000005, "srv load_model: loading model 'a.gguf'", "old-runtime"),
        (0xC0000005, "llama_model_loader: loaded meta data", "unknown"),
        (0xC0000005, "slot release: id 0 | stop processing", "unknown"),
        (0xC0000139, "", "engine-missing"),
        (0xC0E90002, "", "engine-blocked"),
    ],
)
def test_a_status_names_its_cause(status, log, code):
    failure = diagnose([log], status)
    assert failure.code == code
    assert "engine install" not in str(failure)
    assert code == "engine-blocked" or f"0x{status:X}" in str(failure)


@pytest.mark.parametrize("number", [4551, 0xC0E90002 - 2**32])
def test_smart_app_control_is_named_for_a_program_and_for_our_library(monkeypatch, number):
    def refuse(_):
        raise windows_error(number)

    assert "Smart App Control" in str(Command(["a.exe"]).cannot_start(windows_error(number)))
    monkeypatch.setattr(ctypes, "CDLL", refuse)
    assert "Smart App Control" in library_obstacle()

"""llama.cpp's official builds for Linux, from a loopback server."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from support import models
from support.command import tightfit
from support.native import need
from support.releases import running_publisher, tarred
from tightfit.engine.embedded import EmbeddedDriver
from tightfit.engine.install import choose_build, install, installed, next_build, unpack
from tightfit.errors import BadInput, TightfitError
from tightfit.files import web
from tightfit.goal import Goal
from tightfit.home import home
from tightfit.machine.machine import Gpu
from tightfit.model.model import load_model
from tightfit.runtime.launch import Listener, launch
from tightfit.runtime.survey import Setup, survey
from tightfit.units import GiB

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="runs Linux programs"
)

GTX_1060 = Gpu("GTX 1060", 6 * GiB, compute_capability=(6, 1), cuda_version=(12, 8))
RTX_5080 = Gpu("RTX 5080", 16 * GiB, compute_capability=(12, 0), cuda_version=(13, 5))
FLAVOURS = ("", "vulkan-", "cuda-12.8-", "cuda-13.5-", "rocm-10.0-", "sycl-fp16-")
CPU_ARCHIVE = "llama-b2-bin-ubuntu-x64.tar.gz"
WORKS = {"llama-server": b"#!/bin/sh\n"}


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    with running_publisher(monkeypatch, tmp_path / "我的 home") as publisher:
        monkeypatch.setitem(web.OFFICIAL, "TIGHTFIT_GITHUB", f"{publisher.url}/github")
        with_glibc(monkeypatch, "2.39")
        yield publisher


def with_glibc(monkeypatch, version):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", version))


def publish(publisher, tag="b2", files=WORKS):
    """Publishes archives with the names and folders that llama.cpp's release workflow gives."""
    assets = {}
    for ending in (f"bin-ubuntu-{each}{cpu}" for each in FLAVOURS for cpu in ("arm64", "x64")):
        library = {"libllama.so": "libllama.so.0", "libllama.so.0": "libllama.so.0.1"}
        library |= {"libllama.so.0.1": ending.encode()}
        assets[f"llama-{tag}-{ending}.tar.gz"] = tarred(f"llama-{tag}", library | files)
        if "cuda" in ending:
            top = f"cudart-llama-{tag}-{ending}"
            assets[f"{top}.tar.gz"] = tarred(top, {"libcudart.so": ending.encode()})
    publisher.release(tag, assets)


def official(cards=(), backend=None, system="linux"):
    return choose_build(system, cards, backend, official=True)


@pytest.mark.parametrize("system", ["linux", "wsl2"])
@pytest.mark.parametrize(
    ("cards", "backend", "flavour"),
    [
        ((), None, ""),
        ((), "vulkan", "vulkan-"),
        ((), "rocm", "rocm-10.0-"),
        ((GTX_1060,), None, "cuda-12.8-"),
        ((RTX_5080,), None, "cuda-13.5-"),
    ],
)
def test_each_build_comes_with_its_links_and_its_runtime(
    publisher, system, cards, backend, flavour
):
    publish(publisher)
    engine = install(official(cards, backend, system))
    folder, ending = engine.path.parent, f"bin-ubuntu-{flavour}x64"
    assert (engine.path.name, engine.kind, engine.version) == ("llama-server", "server", "b2")
    assert (folder / "libllama.so").read_text() == ending
    assert [path.read_text() for path in folder.glob("libcudart*")] == [ending] * len(cards)
    assert installed() == [engine]
    (folder / "libllama.so.0").unlink()
    assert installed() == []


@pytest.mark.parametrize(
    ("glibc", "system", "backend", "outcome"),
    [
        ("2.38", "wsl2", None, "cuda12"),
        ("2.36", "linux", None, "vulkan"),
        ("2.35", "wsl2", "cpu", "cpu"),
        ("2.35", "wsl2", None, r"cuda12 build needs glibc 2\.38.*has 2\.35.*--backend cpu"),
        ("2.36", "linux", "rocm", r"rocm build needs glibc 2\.38.*--backend vulkan"),
        ("2.31", "linux", "cpu", r"needs glibc 2\.35.*Upgrade the system, or build"),
    ],
)
def test_an_old_glibc_gets_another_build_or_the_way_out(
    monkeypatch, glibc, system, backend, outcome
):
    with_glibc(monkeypatch, glibc)
    if " " in outcome:
        with pytest.raises(BadInput, match=outcome):
            official([GTX_1060], backend, system)
    else:
        build = official([GTX_1060], backend, system)
        assert (build.name, build.kind) == (outcome, "server")
        assert ("glibc" in build.reason) == (outcome == "vulkan")


def test_the_wheel_stays_the_default_and_each_kind_replaces_the_other(publisher):
    def kinds(official):
        install(next_build("linux", [GTX_1060], None, official))
        return [(engine.name, engine.kind) for engine in installed()]

    publish(publisher)
    publisher.wheels("cuda12")
    wheel, server = [("cuda12", "wheel")], [("cuda12", "server")]
    assert list(map(kinds, (None, True, None, False))) == [wheel, server, server, wheel]
    assert len(list((home() / "engines").glob("cuda12@*"))) == 1
    with pytest.raises(BadInput, match="Leave out --no-official"):
        next_build("linux", [], "cpu", False)


def test_a_card_that_is_not_detected_keeps_its_back_end(publisher):
    publish(publisher)
    publisher.wheels("vulkan")
    install(next_build("linux", [], "vulkan", None))
    engine = install(next_build("linux", [], None, True))
    assert ([engine], engine.name, engine.kind) == (installed(), "vulkan", "server")


@pytest.fixture
def refused(publisher, tmp_path):
    """Checks that an archive is refused, and that the engine before it is all that is left."""
    publish(publisher, "b1")
    earlier = install(official())

    def check(message, archive=None, backend=None):
        if archive:
            publisher.release("b2", {CPU_ARCHIVE: archive})
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(TightfitError, match=message):
            install(official(backend=backend))
        assert (sorted(tmp_path.rglob("*")), installed()) == (before, [earlier])

    return check


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"../up": b""}, "unsafe path"),
        ({"up": "../record.json"}, "does not lead to a file beside it"),
        ({"up": "..", "up/file": b""}, "does not lead to a file beside it"),
        ({"round": "about", "about": "round"}, "does not lead to a file beside it"),
        ({"llama-server": b"#!/bin/sh\necho 'libssl.so.3: no' >&2; exit 1"}, "Install OpenSSL 3"),
        ({"llama-server": b"for another system"}, "the system cannot start it"),
    ],
)
def test_an_unsafe_or_broken_archive_is_refused(refused, files, message):
    refused(message, tarred("llama-b2", WORKS | files))


def test_junk_and_absurd_sizes_are_refused(refused, monkeypatch):
    refused("not a gzip file", b"<html>")
    refused("Refusing", tarred("llama-b2", {"big": os.urandom(2**16)})[:-999])
    refused("holds no llama-server", tarred("llama-b2", {"README": b""}))
    monkeypatch.setattr(unpack, "MOST_BYTES", 1000)
    refused("would unpack to 2 files", tarred("llama-b2", dict.fromkeys("ab", bytes(600))))


def test_a_gpu_library_that_cannot_load_is_named_with_its_cure(publisher, refused, tmp_path):
    need("g++")
    shared = ["g++", "-shared", "-nostdlib", "-Wl,--no-as-needed", "-o"]
    for output in (["libamdhip64.so.0"], ["libggml-hip.so", "-L.", "-l:libamdhip64.so.0"]):
        subprocess.run([*shared, *output, "-xc", os.devnull], cwd=tmp_path, check=True)
    publish(publisher, files=WORKS | {"libggml-hip.so": (tmp_path / "libggml-hip.so").read_bytes()})
    refused(r"libamdhip64\.so\.0: cannot open.*Install the ROCm release", backend="rocm")


@pytest.fixture
def real_release(publisher, further_server, tmp_path):
    """Publishes a real llama-server, packed with the release workflow's options."""
    folder = Path(further_server).parent
    if not (folder / "libllama.so").is_symlink():
        pytest.skip("it is not a build for Linux that has its libraries beside it")
    packing = ["tar", "-c", "-I", "gzip -1", "--transform", r"s,^\.,llama-b2,", "-C", folder, "."]
    publisher.release("b2", {CPU_ARCHIVE: subprocess.check_output(packing)})


@pytest.fixture
def new_model(tmp_path):
    return models.unknown_to_the_wheel(tmp_path / "new.gguf")


def test_the_advice_for_an_unknown_architecture_leads_to_an_engine_that_runs_it(
    real_release, new_model
):
    run = ("run", new_model, "Hi", "-n", "4", "--context", "512")
    advice = tightfit(*run).stderr.partition("The model is newer than the engine.")[2]
    done = tightfit(*advice.split("`")[1].split()[1:])
    assert (done.returncode, "pager    yes" in done.stdout) == (0, True), done.stderr
    engines = json.loads(tightfit("engine", "--json").stdout)["engines"]
    assert [each["name"] for each in engines if each["default"]] == ["cpu"]
    done = tightfit(*run)
    assert (done.returncode, bool(done.stdout.strip())) == (0, True), done.stderr
    assert "--official" in tightfit(*run, "--engine", "embedded").stderr


def test_an_older_engine_that_won_by_its_gpu_gives_way_for_a_new_model(
    real_release, new_model, monkeypatch
):
    install(official())
    describe = EmbeddedDriver.describe

    def with_a_card(driver, rpc=()):
        return replace(describe(driver, rpc), devices=(GTX_1060,))

    monkeypatch.setattr(EmbeddedDriver, "describe", with_a_card)
    found = survey(load_model(new_model), goal := Goal({"context": 512}, vram=0), Setup())
    assert found.driver.name == "embedded"
    said = []
    running = launch(found, goal, Listener(notice=said.append))
    running.engine.stop()
    assert running.survey.driver.name == "cpu"
    assert "The model is newer than the embedded engine. Starting it on cpu." in said

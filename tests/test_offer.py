"""A GPU build is offered. The card is a faked NVML, and the build comes from loopback."""

import json
import os
import platform
import subprocess
import sys
import sysconfig
from importlib.metadata import version

import pytest

from support.command import TIGHTFIT, serving, tightfit
from support.releases import running_publisher, zipped
from tightfit.files import web

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="installs the Linux wheel"
)

FAKE_CARD = """
import tightfit.machine.nvml as nvml
from tightfit.machine.machine import Gpu
card = Gpu("GTX 1060", 6 * 2**30, compute_capability=(6, 1), cuda_version=(12, 2))
nvml.nvidia_cards = lambda: (card,)
"""
# The CPU build's own code, which claims to see the card.
GPU_BUILD = f"""
__path__.append({sysconfig.get_path("platlib") + "/xllamacpp"!r})
from .xllamacpp import *
__version__ = "with a card"
def get_device_info():
    kind = ggml_backend_dev_type.GGML_BACKEND_DEVICE_TYPE_GPU
    memory = dict(memory_total=6 * 2**30, memory_free=6 * 2**30)
    return [dict(name="Vulkan0", description="GTX 1060", type=kind, **memory)]
"""
BLOCKED = "An Application Control policy has blocked this file"


def publish(publisher, code):
    name = f"xllamacpp-{version('xllamacpp')}-cp310-abi3-linux_x86_64.whl"
    wheel = zipped({"xllamacpp/__init__.py": code.encode()})
    publisher.index("/whl/vulkan/xllamacpp/", {name: wheel})


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAKE_CARD, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with running_publisher(monkeypatch, tmp_path / "home") as publisher:
        monkeypatch.setitem(web.OFFICIAL, "TIGHTFIT_GITHUB", f"{publisher.url}/github")
        publish(publisher, GPU_BUILD)
        yield publisher


def test_without_a_terminal_it_only_says_so(publisher, tiny):
    with serving(tiny, stdin=subprocess.DEVNULL) as server:
        assert server.printed.count("cannot use the GTX 1060. `tightfit engine install`") == 1
    assert publisher.requests == []


def on_a_terminal(*arguments, typed, until):
    ours, theirs = os.openpty()
    command = [*TIGHTFIT, *arguments]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, f"{typed}\n".encode())
        shown = b""
        try:
            while until not in shown:
                shown += os.read(ours, 4096)
        except OSError:  # it has ended
            pass
        finally:
            process.terminate()
    os.close(ours)
    return shown


@pytest.mark.parametrize(("answer", "gpu_used"), [("y", True), ("n", False)])
def test_on_a_terminal_it_asks(publisher, tiny, answer, gpu_used):
    shown = on_a_terminal("serve", tiny, "--port", "0", typed=answer, until=b"Serving on")
    assert b"Download it now?" in shown
    assert (b"Vulkan0" in shown) == bool(publisher.downloads) == gpu_used


@pytest.mark.parametrize("command", ["run", "bench", "tune"])
def test_every_command_that_starts_an_engine_asks_and_then_uses_it(publisher, tiny, command):
    flags = ("--context", "1k", "--verbose")
    shown = on_a_terminal(command, tiny, *flags, typed="y", until=b"build_info")
    assert b"Download it now?" in shown
    assert b"Vulkan0" in shown


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (f"{GPU_BUILD}get_device_info = list", "Update the card's driver"),
        (f"{GPU_BUILD}def get_device_info(): raise OSError({BLOCKED!r})", "Smart App Control"),
    ],
    ids=["blind", "blocked"],
)
def test_an_installed_build_is_not_advised_again(publisher, tiny, code, advice):
    publish(publisher, code)
    tightfit("engine", "install")
    for arguments in ("plan", tiny), ("engine",), ("doctor",):
        said = " ".join(tightfit(*arguments).stdout.split())
        assert advice in said
        assert "engine install" not in said


def test_the_installed_build_becomes_the_default(publisher):
    assert "No engine here can use the GTX 1060" in tightfit("engine").stdout
    assert "Vulkan0  GTX 1060" in tightfit("engine", "install").stdout
    engines = json.loads(tightfit("engine", "--json").stdout)["engines"]
    assert [(each["name"], each["default"]) for each in engines[:2]] == [
        ("vulkan", True),
        ("embedded", False),
    ]

"""`serve` offers a GPU build. The card is a faked NVML, and the build comes from loopback."""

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
from tightfit.engine.install import web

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


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAKE_CARD, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with running_publisher(monkeypatch, tmp_path / "home") as publisher:
        monkeypatch.setitem(web.OFFICIAL, "TIGHTFIT_GITHUB", f"{publisher.url}/github")
        name = f"xllamacpp-{version('xllamacpp')}-cp310-abi3-linux_x86_64.whl"
        wheel = zipped({"xllamacpp/__init__.py": GPU_BUILD.encode()})
        publisher.index("/whl/vulkan/xllamacpp/", {name: wheel})
        yield publisher


def test_without_a_terminal_it_only_says_so(publisher, tiny):
    with serving(tiny, stdin=subprocess.DEVNULL) as server:
        assert server.printed.count("cannot use the GTX 1060. `tightfit engine install`") == 1
    assert publisher.requests == []


@pytest.mark.parametrize(("answer", "gpu_used"), [("y", True), ("n", False)])
def test_on_a_terminal_it_asks(publisher, tiny, answer, gpu_used):
    ours, theirs = os.openpty()
    command = [*TIGHTFIT, "serve", tiny, "--port", "0"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, f"{answer}\n".encode())
        shown = b""
        try:
            while b"Serving on" not in shown:
                shown += os.read(ours, 4096)
        finally:
            process.terminate()
    os.close(ours)
    assert b"Download it now?" in shown
    assert (b"Vulkan0" in shown) == bool(publisher.downloads) == gpu_used


def test_the_installed_build_becomes_the_default(publisher):
    assert "No engine here can use the GTX 1060" in tightfit("engine").stdout
    assert "Vulkan0  GTX 1060" in tightfit("engine", "install").stdout
    engines = json.loads(tightfit("engine", "--json").stdout)["engines"]
    assert [(each["name"], each["default"]) for each in engines[:2]] == [
        ("vulkan", True),
        ("embedded", False),
    ]

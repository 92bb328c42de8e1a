import errno
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from zipfile import ZipInfo

import pytest

from support.releases import RELEASES, running_publisher, zipped
from tightfit import file_ops
from tightfit.engine.install import choose_build, install, installed, store, unpack
from tightfit.errors import BadInput, TightfitError
from tightfit.files import web
from tightfit.home import home
from tightfit.machine.machine import Gpu
from tightfit.units import GiB

CAPABILITIES = {
    "GTX 780": (3, 5),
    "GTX 1060": (6, 1),
    "GTX 1660 Ti": (7, 5),
    "A100": (8, 0),
    "RTX 3060": (8, 6),
    "RTX 5080": (12, 0),
    "mystery": None,
}
RADEON = Gpu("Radeon RX 6600", 8 * GiB, device="Vulkan0")
CPU_ARCHIVE = "llama-b2-bin-win-cpu-x64.zip"


def choose(system, names="", driver=(13, 5), backend=None):
    cards = [
        Gpu(name, 6 * GiB, compute_capability=CAPABILITIES[name], cuda_version=driver)
        for name in filter(None, names.split(", "))
    ]
    return choose_build(system, cards, backend, processor="AMD64")


CPU = choose("windows")
VULKAN = choose("windows", backend="vulkan")
PASCAL = choose("windows", "GTX 1060", (12, 6))
PASCAL_WHEEL = choose("linux", "GTX 1060", (13, 0))
VULKAN_WHEEL = choose("linux", backend="vulkan")


class Recorder:
    def __init__(self):
        self.tasks, self.notes = {}, []

    def update(self, task, done, total):
        self.tasks[task] = (done, total)

    def note(self, message):
        self.notes.append(message)


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    with running_publisher(monkeypatch, tmp_path / "我的 home") as publisher:
        yield publisher


@pytest.fixture
def refused(publisher, tmp_path):
    """With b1 installed and b2 published: a check that an install fails and changes nothing."""
    publisher.nightly("b1")
    earlier = install(CPU)
    publisher.nightly("b2")
    publisher.requests.clear()

    def everything():
        paths = (path for path in tmp_path.rglob("*") if path.name != "lock")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = everything()

    def check(message, build=CPU, error=TightfitError, progress=None):
        with pytest.raises(error, match=message) as failure:
            install(build, progress or Recorder())
        assert everything() == before
        assert installed() == [earlier]
        return str(failure.value)

    return check


def folders():
    return sorted(path.name for path in (home() / "engines").iterdir() if path.is_dir())


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("names", "driver", "on_windows", "on_linux"),
    [
        ("GTX 780", (11, 4), "vulkan", "vulkan"),
        ("GTX 1060", (12, 2), "vulkan", "vulkan"),
        ("GTX 1060", (12, 4), "cuda12", "vulkan"),
        ("GTX 1060", (12, 8), "cuda12", "cuda12"),
        ("GTX 1060", (13, 0), "cuda12", "cuda12"),
        ("GTX 1660 Ti", (12, 8), "cuda12", "cuda12"),
        ("GTX 1660 Ti", (13, 0), "cuda12", "cuda13"),
        ("GTX 1660 Ti", (13, 5), "cuda13", "cuda13"),
        ("A100", (13, 0), "cuda12", "cuda12"),
        ("RTX 3060", (11, 8), "vulkan", "vulkan"),
        ("RTX 3060", (12, 2), "cuda12", "vulkan"),
        ("RTX 3060", (12, 4), "cuda12", "cuda12"),
        ("RTX 3060", (13, 2), "cuda12", "cuda13"),
        ("RTX 3060", (13, 5), "cuda13", "cuda13"),
        ("RTX 5080", (12, 8), "cuda12", "cuda12"),
        ("RTX 5080", (13, 0), "cuda13", "cuda12"),
        ("RTX 5080, GTX 1060", (13, 0), "cuda12", "cuda12"),
        ("GTX 1660 Ti", None, "cuda12", "cuda12"),
        ("mystery", (13, 5), "cuda12", "cuda12"),
    ],
)
def test_the_build_suits_every_card_and_the_driver(names, driver, on_windows, on_linux):
    windows, linux = choose("windows", names, driver), choose("linux", names, driver)
    assert (windows.name, windows.kind) == (on_windows, "server")
    assert (linux.name, linux.kind) == (on_linux, "wheel")
    assert all(names.split(", ")[-1] in build.reason for build in (windows, linux))


def test_the_reason_says_what_stands_in_the_way_of_a_newer_build():
    assert "CUDA 13 build has no code for the GTX 1060" in PASCAL_WHEEL.reason
    assert "newer NVIDIA driver" in choose("linux", "GTX 1060", (12, 2)).reason
    assert "newer NVIDIA driver" not in choose("linux", "GTX 780", (11, 4)).reason


def test_other_vendors_get_vulkan_and_only_real_local_cards_count():
    others = [Gpu("UHD", GiB, device="Vulkan1", integrated=True), Gpu("far", GiB, device="RPC0")]
    assert choose_build("linux", [RADEON], processor="x86_64").name == "vulkan"
    assert choose_build("windows", others, processor="AMD64").name == "cpu"


@pytest.mark.parametrize("backend", ["cuda12", "cuda13", "vulkan", "cpu"])
def test_a_backend_can_be_forced(backend):
    assert choose("windows", "RTX 3060", backend=backend).name == backend


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("macos",), "nothing to install on macOS"),
        (("windows", "", None, "rocm"), "only on Linux.*--backend vulkan"),
        (("linux", "", None, "cuda12"), "needs an NVIDIA card"),
        (("linux", "", None, "sycl"), "cuda12, cuda13, vulkan, rocm, cpu"),
        (("linux", "GTX 1060", (13, 0), "cuda13"), r"6\.1\)\. \w+ --backend cuda12, or \w+ --back"),
        (("windows", "RTX 3060", (12, 6), "cuda13"), r"13\.0.*12\.6.*cuda12, or update"),
        (("windows", "GTX 1060", (10, 1)), r"stops at 10\.1\. Update NVIDIA's driver\.$"),
        (("wsl2", "GTX 1060", (12, 2)), r"Update NVIDIA's driver in Windows\.$"),
        (("wsl2", "GTX 780", (11, 4)), "no code.*--engine PATH"),
    ],
)
def test_where_no_build_suits_the_way_out_is_named(arguments, message):
    with pytest.raises(BadInput, match=message):
        choose(*arguments)


def test_arm_is_refused(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(BadInput, match=r"aarch64.*--engine PATH"):
        choose_build("linux", [RADEON])


def test_looking_at_the_engines_loads_nothing_heavy_and_writes_nothing(publisher):
    script = "import sys, tightfit.engine.install as i; print(i.installed(), *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert words[0] == "[]"
    assert not {"httpx2", "filelock", "numpy", "xllamacpp"} & set(words)
    assert not home().exists()


def test_windows_gets_the_nightly_behind_the_latest_release_with_its_cuda_runtime(publisher):
    publisher.nightly("b7")
    publisher.nightly("b8")
    publisher.release("v1.2.0", {"nightly-tag.txt": b"b7\n"})
    progress = Recorder()
    engine = install(PASCAL, progress)
    assert (engine.name, engine.kind, engine.version) == ("cuda12", "server", "b7")
    assert engine.path.read_bytes() == b"b7 cuda-12.4 x64"
    assert sorted(path.name for path in engine.path.parent.iterdir()) == [
        "cudart64_12.dll",
        "ggml.dll",
        "llama-server.exe",
    ]
    assert engine.environment == {}
    assert installed() == [engine]
    steps = [task.split()[0] for task in progress.tasks]
    assert steps == ["Downloading"] * 2 + ["Unpacking"] * 2
    assert all(done == total > 0 for done, total in progress.tasks.values())


def test_a_release_can_be_named(publisher, monkeypatch):
    publisher.nightly("b7")
    publisher.nightly("b8")
    monkeypatch.setenv("TIGHTFIT_LLAMA_CPP_TAG", "b7")
    assert install(VULKAN).path.read_bytes() == b"b7 vulkan x64"
    monkeypatch.setenv("TIGHTFIT_LLAMA_CPP_TAG", "b9")
    with pytest.raises(BadInput, match=r"no release b9.*TIGHTFIT_LLAMA_CPP_TAG"):
        install(VULKAN)


def test_a_newer_toolkit_is_taken_unless_the_driver_must_compile_its_code(publisher, refused):
    publisher.nightly("b2", toolkits=("12.9",))
    refused(r"driver for CUDA 12\.9.*stops at 12\.6", PASCAL)
    assert install(choose("windows", "RTX 3060", (12, 6))).path.read_bytes() == b"b2 cuda-12.9 x64"


@pytest.mark.parametrize(("backend", "channel"), [("cuda12", "cu128"), ("cuda13", "cu132")])
def test_a_cuda_wheel_comes_with_its_runtime(publisher, monkeypatch, backend, channel):
    monkeypatch.setenv("LD_LIBRARY_PATH", "the-users-own")
    publisher.wheels(backend, needs=(f"libcudart.so.{backend[4:]}", f"libcublas.so.{backend[4:]}"))
    engine = install(choose("wsl2", "RTX 5080", backend=backend))
    script = f"import sys; sys.path.insert(0, {str(engine.path)!a}); import xllamacpp as x; "
    said = subprocess.check_output(
        [sys.executable, "-c", f"{script} print(x.CHANNEL)"], env=os.environ | engine.environment
    )
    assert said.strip() == channel.encode()
    assert (engine.kind, engine.version) == ("wheel", store.wheel_version())
    assert engine.environment["LD_LIBRARY_PATH"].endswith(f"{os.pathsep}the-users-own")
    assert sorted(path.name for path in engine.path.iterdir()) == ["cuda-runtime", "xllamacpp"]
    assert not any("nccl" in name for name in publisher.downloads)


def test_nccl_is_fetched_for_a_wheel_that_links_it(publisher):
    publisher.wheels("cuda12", needs=("libnccl.so.2",))
    assert "nccl" in install(PASCAL_WHEEL).environment["LD_LIBRARY_PATH"].replace(str(home()), "")


def test_a_wheel_that_cannot_load_is_not_installed(publisher, refused, monkeypatch):
    publisher.wheels("vulkan", needs=("libvulkan.so.1",))
    refused(r"libvulkan\.so\.1: cannot open.*libvulkan1", VULKAN_WHEEL)
    name = f"xllamacpp-{store.wheel_version()}-cp310-abi3-linux_x86_64.whl"
    publisher.index("/whl/vulkan/xllamacpp/", {name: zipped({"other.py": b""})})
    refused("holds no xllamacpp", VULKAN_WHEEL)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.31"))
    refused(r"glibc 2\.35.*has 2\.31", PASCAL_WHEEL)


def test_only_a_wheel_of_the_pinned_version_is_fetched_or_used(publisher, monkeypatch):
    publisher.wheels("vulkan")
    assert install(VULKAN_WHEEL).environment == {}
    monkeypatch.setattr(store, "wheel_version", lambda: "2099.1.1")
    assert installed() == []
    with pytest.raises(TightfitError, match=r"no wheel of xllamacpp 2099\.1\.1"):
        install(VULKAN_WHEEL)
    publisher.wheels("vulkan")
    assert [install(VULKAN_WHEEL)] == installed()
    assert len(folders()) == 1


def test_a_current_engine_is_not_fetched_again_but_comes_first(publisher):
    publisher.nightly("b1")
    publisher.wheels("vulkan")
    cpu, vulkan = install(CPU), install(VULKAN_WHEEL)
    assert installed() == [vulkan, cpu]
    publisher.requests.clear()
    assert install(VULKAN_WHEEL) == vulkan
    assert install(CPU) == cpu
    assert installed() == [cpu, vulkan]
    assert publisher.requests == [f"{RELEASES}/latest"]


def test_an_upgrade_replaces_only_its_own_predecessor(publisher):
    publisher.nightly("b1")
    vulkan, old = install(VULKAN), install(CPU)
    publisher.nightly("b2")
    new = install(CPU)
    assert installed() == [new, vulkan]
    assert (new.version, old.path.exists(), len(folders())) == ("b2", False, 2)


def test_an_engine_that_lost_a_file_is_not_offered_and_is_fetched_again(publisher):
    publisher.nightly("b1")
    install(PASCAL).path.with_name("cudart64_12.dll").unlink()
    assert installed() == []
    assert install(PASCAL).path.with_name("cudart64_12.dll").exists()


def test_a_damaged_archive_stops_the_install_before_anything_is_unpacked(publisher, refused):
    publisher.files["cudart-llama-bin-win-cuda-12.4-x64.zip"] = zipped({"other.dll": b""})
    progress = Recorder()
    refused(r"cudart.* arrived damaged.*SHA-256", PASCAL, progress=progress)
    assert not any(task.startswith("Unpacking") for task in progress.tasks)


@pytest.mark.parametrize("build", [CPU, VULKAN_WHEEL], ids=["release", "wheel"])
def test_nothing_is_fetched_without_a_listed_checksum(publisher, refused, build):
    publisher.list_checksums = False
    publisher.nightly("b2")
    publisher.wheels("vulkan")
    refused("No SHA-256 checksum is listed", build)
    assert publisher.downloads == []


@pytest.mark.parametrize(
    "name",
    ["../up", "a/../../up", "..\\up", "{tmp}/absolute", "C:/drive", "C:drive", "a:stream", "NUL"],
)
def test_unsafe_paths_are_refused(publisher, refused, tmp_path, name):
    content = {"llama-server.exe": b"", name.format(tmp=tmp_path.as_posix()): b"escaped"}
    publisher.release("b2", {CPU_ARCHIVE: zipped(content)})
    refused("unsafe path")


def test_links_and_junk_are_refused(publisher, refused):
    link = ZipInfo("llama-server.exe")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for archive, message in (
        (zipped({link: b"../record.json"}), "is a link"),
        (b"<html>", "not a zip file"),
        (zipped({"bin/": b"", "README": b""}), r"holds no llama-server\.exe"),
    ):
        publisher.release("b2", {CPU_ARCHIVE: archive})
        refused(message)


def test_absurd_sizes_are_refused(publisher, refused, monkeypatch):
    archive = bytearray(zipped(dict.fromkeys("abc", b"")))
    offset = 0
    while (offset := archive.find(b"PK\1\2", offset + 1)) > 0:  # each entry of its directory
        archive[offset + 24 : offset + 28] = (3 * GiB).to_bytes(4, "little")
    publisher.release("b2", {CPU_ARCHIVE: bytes(archive)})
    refused(r"3 files, 9\.00 GiB")
    publisher.release("b2", {CPU_ARCHIVE: zipped({str(n): b"" for n in range(10_001)})})
    refused("10,001 files")
    monkeypatch.setattr("tightfit.engine.install.archive.LARGEST_ARCHIVE", 1024)
    refused("is over 1 KiB")


def test_a_missing_asset_is_named(publisher, refused):
    assets = publisher.nightly("b2", toolkits=("12.4",))
    refused(r"b2 has no llama-b2-bin-win-cuda-13\.x-x64", choose("windows", "RTX 5080"))
    del assets["cudart-llama-bin-win-cuda-12.4-x64.zip"]
    publisher.release("b2", assets)
    refused(r"b2 has no cudart.*TIGHTFIT_LLAMA_CPP_TAG", PASCAL)
    assert publisher.downloads == []


@pytest.mark.parametrize(("free", "step"), [(100, "Downloading"), (2**19, "Unpacking")])
def test_free_space_is_checked(publisher, refused, monkeypatch, free, step):
    publisher.release("b2", {CPU_ARCHIVE: zipped({"llama-server.exe": bytes(2**20)})})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    refused(f"{step} {CPU_ARCHIVE} needs .* of disk space")


@pytest.mark.parametrize(
    "step", [(unpack, "sync"), (file_ops, "rename")], ids=["unpacking", "recording"]
)
def test_a_disk_that_fills_up_is_explained(refused, monkeypatch, step):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*step, fail)
    refused("is full, so nothing was installed")


@pytest.mark.parametrize("step", ["Downloading", "Unpacking"])
def test_an_interrupt_leaves_nothing_behind(refused, step):
    def update(task, done, total):
        if task.startswith(step):
            raise KeyboardInterrupt

    refused(None, error=KeyboardInterrupt, progress=SimpleNamespace(update=update))


def test_what_a_killed_install_left_is_ignored_and_then_removed(publisher):
    publisher.nightly("b1")
    earlier = install(CPU)
    publisher.nightly("b2")
    script = f"""
import os, types
from tightfit.engine.install import Build, install
from tightfit.files import web
web.OFFICIAL.update({web.OFFICIAL!r})
die = lambda task, *_: task.startswith("Unpacking") and os._exit(9)
install(Build("cpu", "", "server"), types.SimpleNamespace(update=die))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert (installed(), len(folders())) == ([earlier], 2)
    assert [install(CPU).path.parent.name] == folders()


def test_a_second_install_waits_for_the_first_and_fetches_nothing(publisher):
    publisher.nightly("b1")
    publisher.released.clear()
    progress = Recorder()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(install, CPU)
        wait_for(lambda: publisher.downloads)
        second = pool.submit(install, CPU, progress)
        wait_for(lambda: progress.notes)
        publisher.released.set()
        assert first.result() == second.result()
    assert "Waiting" in progress.notes[0]
    assert len(publisher.downloads) == 1


@pytest.mark.parametrize(("ignore_range", "wasted"), [(False, 0), (True, 150_000)])
def test_a_dropped_download_carries_on(publisher, ignore_range, wasted):
    size = len(publisher.nightly("b2")[CPU_ARCHIVE])
    publisher.cut_after, publisher.ignore_range = [100_000, 50_000], ignore_range
    assert install(CPU).path.read_bytes() == b"b2 cpu x64"
    assert publisher.sent == size + wasted


def test_a_download_that_keeps_dropping_or_stalls_is_given_up(publisher, refused, monkeypatch):
    publisher.cut_after = [10, 0, 0]
    refused(f"Cannot fetch .*{CPU_ARCHIVE}.*TIGHTFIT_GITHUB to a mirror")
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.2)
    publisher.released.clear()
    refused("timed out")


def test_offline_is_explained_without_the_mirrors_password(refused, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("TIGHTFIT_GITHUB_API", f"http://me:secret@{address}")
        monkeypatch.setattr(web, "TIMEOUT_SECONDS", 3)
        refused(f"Cannot fetch http://{address}/.*Check the connection")


def test_an_unusable_proxy_setting_is_explained(refused, monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1")
    refused("network settings.*ALL_PROXY")


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (429, {"Retry-After": "30"}, "rate limit. Try again in a minute, or set TIGHTFIT_GITHUB"),
        (403, {}, "403 Forbidden. Check TIGHTFIT_GITHUB_API"),
        (503, {}, "503 Service Unavailable. Try again later"),
        (200, {}, "did not answer as its publisher does"),
    ],
)
def test_refusals_are_explained(publisher, refused, status, headers, message):
    publisher.outage = (status, headers)
    refused(message)


def test_githubs_rate_limit_and_a_stale_token_are_explained(publisher, refused, monkeypatch):
    monkeypatch.setitem(web.OFFICIAL, "TIGHTFIT_GITHUB_API", web.GITHUB_API.url)
    reset = str(int(time.time()) + 1200)
    publisher.outage = (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": reset})
    refused("in 20 minutes, or set GITHUB_TOKEN")
    monkeypatch.setenv("GH_TOKEN", "stale")
    publisher.outage = (401, {})
    refused("Renew or unset GITHUB_TOKEN")


def test_a_token_goes_to_githubs_own_api_and_nowhere_else(publisher, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    publisher.nightly("b1")
    publisher.wheels("cuda12")
    install(CPU)
    assert publisher.tokens == {}  # it was a mirror

    monkeypatch.setitem(web.OFFICIAL, "TIGHTFIT_GITHUB_API", web.GITHUB_API.url)
    publisher.moved[f"{RELEASES}/latest"] = f"{publisher.cdn_url}{RELEASES}/tags/b1"
    install(VULKAN)
    install(PASCAL_WHEEL)
    assert publisher.tokens == {f"{RELEASES}/latest": "Bearer secret"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"version": 2}), "newer tightfit.*Upgrade"),
        ('{"version": 1, "eng', "damaged. Delete it"),
        (json.dumps({"version": 1, "engines": [{"name": "cpu"}]}), "damaged. Delete it"),
    ],
)
def test_a_record_that_cannot_be_read_is_explained_and_left_alone(publisher, text, message):
    publisher.nightly("b1")
    engine = install(CPU)
    record = home() / "engines" / "record.json"
    record.write_text(text, encoding="utf-8")
    for action in (installed, lambda: install(VULKAN)):
        with pytest.raises(TightfitError, match=message):
            action()
    assert engine.path.exists()
    assert record.read_text(encoding="utf-8") == text

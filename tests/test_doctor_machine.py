"""`tightfit doctor` without a file. GPUs, WSL2 and swap are described, not present."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.command import tightfit
from tightfit.doctor.checkup import check_described, engine_findings, wsl_cap
from tightfit.doctor.disks import disk_findings
from tightfit.doctor.dry_start import DryStart, dry_start
from tightfit.doctor.examine import judge_all, read_source
from tightfit.doctor.finding import DiskInUse
from tightfit.engine import catalogue
from tightfit.machine.disk import probe_folder
from tightfit.machine.file import read_machine
from tightfit.machine.machine import Disk
from tightfit.machine.probe import probe
from tightfit.machine.swap import Swap, linux_swap, page_files
from tightfit.machine.wsl import configured_memory

MACHINES = Path(__file__).parents[1] / "examples" / "machines"


def codes(findings):
    return [each.code for each in findings]


@pytest.mark.skipif(sys.platform == "win32", reason="its embedded engine takes no pager")
def test_this_machine(tiny, fresh_home):
    flags = ("--json", "--model", tiny, "--engine", "embedded")
    done = tightfit("doctor", *flags, stdin=subprocess.DEVNULL)
    found = json.loads(done.stdout)
    assert (done.returncode, found["pager"]) == (0, "attaches")
    assert "no-avx2" not in done.stdout
    assert [each["holds"] for each in found["disks"][:2]] == ["model", "conversations"]
    assert not fresh_home.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's builds are the ones tested")
def test_a_real_build_without_avx2_that_takes_the_pager(llama_server):
    machine = probe()
    choice = catalogue.choose_engine(llama_server)
    started = dry_start(choice.driver, choice.description, machine)
    assert codes(engine_findings(started, machine, ())) == ["no-avx2"]


def test_a_scripts_verdict_names_an_installed_engine_that_does_not_start(monkeypatch, tmp_path):
    gone = SimpleNamespace(kind="server", name="b1-cuda", path=tmp_path / "gone", environment={})
    monkeypatch.setattr(catalogue, "installed", lambda: [gone])
    (verdict,) = judge_all(read_source("llama-server -m a.gguf", None), None, None, None, None)
    (broken,) = (each for each in verdict.findings if each.code == "engine-broken")
    assert (broken.severity, "`b1-cuda` does not start" in broken.message) == ("warning", True)


def test_a_card_that_the_engine_cannot_use():
    cards = read_machine(MACHINES / "gtx1060.toml").gpus
    started = DryStart("system_info: n_threads = 6 | CPU : NEON = 1 |", "it exports nothing")
    card, pager = engine_findings(started, read_machine(MACHINES / "laptop8g.toml"), cards)
    assert (card.code, pager.code) == ("gpu-not-used", "pager-unavailable")
    assert "CUDA 13 build has no code for the NVIDIA GeForce GTX 1060" in card.message


def test_wsls_cap(tmp_path):
    """Field failure 17."""
    machine = read_machine(MACHINES / "rtx5080.toml")
    (default,) = check_described(machine).findings
    assert (default.code, default.severity) == ("wsl-memory-cap", "warning")
    for user in ("Default", "me"):
        (tmp_path / user).mkdir()
    assert configured_memory(tmp_path) is None
    (tmp_path / "me/.wslconfig").write_text("[wsl2]\r\n#memory=1GB\r\nmemory = 28GB", "utf-16")
    (raised,) = wsl_cap(machine, configured_memory(tmp_path))
    assert (raised.severity, "28GB" in raised.message) == ("info", True)


def test_slow_disks():
    fast, slow = Disk("ntfs", 3e9), Disk("ntfs", 120e6)

    def found(model, saved, swap, path="D:\\a.gguf", system="windows"):
        places = zip(("model", "conversations", "swap"), (model, saved, swap), strict=True)
        return codes(disk_findings([DiskInUse(holds, path, x) for holds, x in places], system))

    assert found(fast, fast, fast) == found(Disk(), Disk(), Disk()) == []
    assert found(fast, fast, slow) == ["slow-swap"]
    assert found(fast, slow, fast) == found(Disk("nfs"), fast, fast) == ["slow-disk"]
    assert found(Disk("9p"), fast, fast, "/mnt/c/a.gguf", "wsl2") == ["slow-model-path"]


def test_measuring_a_folder_leaves_nothing_behind(tmp_path):
    bandwidth = probe_folder(tmp_path / "not" / "yet", seconds=0.01).bandwidth
    assert list(tmp_path.iterdir()) == []
    if bandwidth is None:
        pytest.skip("this file system cannot be read around its cache")
    assert 1e6 < bandwidth < 1e12


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_swap_is_traced_to_a_folder_on_its_disk(tmp_path):
    (blocks := tmp_path / "sys/class/block").mkdir(parents=True)
    for name in ("sda1", "sdb1", "sdb2", "sdc1"):
        (device := tmp_path / "sys/devices" / name[:3] / name).mkdir(parents=True)
        (device / "partition").touch()
        (blocks / name).symlink_to(device)
    (tmp_path / "proc").mkdir()
    rows = ["/my\\040disk/swap file", *(f"/dev/{x} partition" for x in ("sdb2", "sdc1", "zram0"))]
    (tmp_path / "proc/swaps").write_text("\n".join(["Filename Type", *rows]), encoding="utf-8")
    assert linux_swap(tmp_path, {"/dev/sda1": "/", "/dev/sdb1": "/data"}) == [
        Swap("/my disk/swap", Path("/my disk")),
        Swap("/dev/sdb2", Path("/data")),
        Swap("/dev/sdc1", None),
    ]
    assert page_files(["\\??\\E:\\pagefile.sys", ""]) == [Swap("E:\\pagefile.sys", Path("E:\\"))]

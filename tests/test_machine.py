"""Limits are read from copies of /proc and /sys as systemd and Docker lay them out."""

import math

import psutil
import pytest

from tightfit.machine.cgroup import Limits, read_limits
from tightfit.machine.probe import detect_system, probe
from tightfit.units import GiB


def limits(root, own_groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": own_groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n", encoding="utf-8")
    return read_limits(root)


def test_version_2_takes_the_tightest_ancestor_and_counts_its_cache_as_free(tmp_path):
    files = {
        "user.slice/memory.max": 8 * GiB,
        "user.slice/memory.current": 7 * GiB,
        "user.slice/memory.stat": f"anon 1\nactive_file {GiB}\ninactive_file {3 * GiB}",
        "user.slice/app.scope/memory.max": "max",
        "user.slice/app.scope/memory.high": 6 * GiB,
        "user.slice/app.scope/cpu.max": "250000 100000",
        "user.slice/cpu.max": "max 100000",
    }
    assert limits(tmp_path, "0::/user.slice/app.scope", files) == Limits(6 * GiB, 5 * GiB, 2.5)


def test_version_1_in_a_container_whose_group_is_mounted_at_the_top(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 4 * GiB,
        "memory/memory.usage_in_bytes": 2 * GiB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GiB}",
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100_000,
    }
    own = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc"
    assert limits(tmp_path, own, files) == Limits(4 * GiB, 3 * GiB, math.inf)


def test_no_control_groups_means_no_limits(tmp_path):
    assert read_limits(tmp_path) == Limits(math.inf, math.inf, math.inf)


@pytest.mark.parametrize(
    ("platform", "release", "system"),
    [
        ("linux", "6.6.87.2-microsoft-standard-WSL2", "wsl2"),
        ("linux", "6.8.0-45-generic", "linux"),
        ("win32", "11", "windows"),
    ],
)
def test_systems(platform, release, system):
    assert detect_system(platform, release) == system


def test_this_machine(granite):
    machine = probe(granite)
    assert 0 < machine.ram_available < machine.ram <= psutil.virtual_memory().total
    assert 1 <= machine.cores <= psutil.cpu_count()
    assert machine.disk.filesystem

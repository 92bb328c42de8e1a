"""Cores by kind. The hybrid CPUs are listings in the forms that Linux and Windows give."""

import math
import os
import struct
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tightfit.goal import Goal
from tightfit.machine import cores
from tightfit.machine.cores import Cores, count, linux_cores, usable_cores, windows_cores
from tightfit.machine.probe import probe
from tightfit.model.model import load_model
from tightfit.runtime import facts
from tightfit.runtime.profiles.candidates import Candidates
from tightfit.runtime.profiles.matching import what_changed
from tightfit.runtime.profiles.profile import Profile
from tightfit.runtime.survey import Setup, survey
from tightfit.stored import read_json
from tightfit.tune import space

PAIRS = [[cpu, cpu + 1] for cpu in range(0, 16, 2)]
# Each core's CPUs: the performance cores, and the efficiency cores.
CPUS = {
    "13900HX": (PAIRS, [[cpu] for cpu in range(16, 32)]),
    "285K": ([[cpu] for cpu in range(8)], [[cpu] for cpu in range(8, 24)]),
    "5700X": ([[cpu, cpu + 8] for cpu in range(8)], []),
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads sysfs")


def as_on_linux(name, devices):
    fast, slow = CPUS[name]
    files = {"cpu_atom/cpus": f"{slow[0][0]}-{slow[-1][0]}"} if slow else {}
    for core in fast + slow:
        listed = ("-" if core[-1] == core[0] + 1 else ",").join(map(str, core))
        files |= {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": listed for cpu in core}
    for place, text in files.items():
        (devices / place).parent.mkdir(parents=True, exist_ok=True)
        (devices / place).write_text(f"{text}\n", encoding="ascii")
    return linux_cores(devices)


def record(cpus, efficiency_class, group=0):
    affinity = struct.pack("<QH3H", sum(1 << cpu for cpu in cpus), group, 0, 0, 0)
    processor = struct.pack("<BB20sH", len(cpus) > 1, efficiency_class, b"", 1) + affinity
    return struct.pack("<II", 0, 8 + len(processor)) + processor


def as_on_windows(name, _):
    fast, slow = CPUS[name]
    records = [record(cpus, bool(slow)) for cpus in fast] + [record(cpus, 0) for cpus in slow]
    return windows_cores(b"".join(records))


@pytest.mark.parametrize("listed", [as_on_linux, as_on_windows])
@pytest.mark.parametrize(
    ("name", "allowed", "quota", "expected"),
    [
        ("13900HX", None, math.inf, Cores(8, 24, 32)),
        ("285K", None, math.inf, Cores(8, 24, 24)),
        ("5700X", None, math.inf, Cores(8, 8, 16)),
        ("5700X", {0, 1, 8, 9}, math.inf, Cores(2, 2, 4)),
        ("13900HX", range(12, 20), math.inf, Cores(2, 6, 8)),
        ("13900HX", range(16, 22), math.inf, Cores(6, 6, 6)),
        ("13900HX", None, 12.5, Cores(8, 12, 12)),
        ("13900HX", None, 0.5, Cores(1, 1, 1)),
    ],
)
def test_performance_cores_within_the_affinity_and_the_quota(
    listed, name, allowed, quota, expected, tmp_path
):
    assert count(listed(name, tmp_path), allowed, quota) == expected


def test_windows_cpus_in_two_groups_are_told_apart():
    found = windows_cores(record([0, 1], 0) + record([0, 1], 0, group=1))
    assert [sorted(core.cpus) for core in found] == [[0, 1], [64, 65]]


def test_this_machine_is_counted_as_psutil_counts_it():
    usable = usable_cores()
    assert 1 <= usable.performance <= usable.physical <= usable.logical <= psutil.cpu_count()
    if usable.logical == psutil.cpu_count():
        assert usable.physical == psutil.cpu_count(logical=False)


@on_linux
def test_a_real_affinity_counts():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert (usable_cores(), probe().cores) == (Cores(1, 1, 1), 1)
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.fixture
def laptop(monkeypatch, tmp_path):
    """Makes this machine a Core i9-13900HX."""
    listed = as_on_linux("13900HX", tmp_path / "devices")
    monkeypatch.setattr(cores, "linux_cores", lambda _: listed)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 32 if logical else 24)
    monkeypatch.setattr("tightfit.machine.cgroup._groups", lambda *_: [])


@on_linux
def test_without_a_listing_every_core_counts_unless_macos_names_the_fast_ones(laptop, monkeypatch):
    monkeypatch.setattr(cores, "linux_cores", lambda _: [])
    assert usable_cores() == Cores(24, 24, 32)
    monkeypatch.setattr(cores, "_sysctl", {"hw.perflevel0.physicalcpu": 8}.get)
    assert usable_cores() == Cores(8, 24, 32)


@on_linux
def test_the_plan_takes_the_performance_cores_and_tune_tries_all(laptop, tiny):
    found = survey(load_model(tiny), goal := Goal(), Setup())
    plan = found.plan(goal)
    assert plan.settings.threads == 8
    axes = space.space_of(Candidates(found, goal, plan), 512).axes
    (paths,) = (axis.paths for axis in axes if axis.name == "threads")
    assert paths[1:] == [[{"batch_threads": 24}, {"batch_threads": 32}], [{"threads": 24}]]


@on_linux
def test_a_profile_that_recorded_every_core_still_matches(laptop, tiny):
    found = survey(load_model(tiny), goal := Goal(), Setup())
    machine = facts.machine_facts(found.machine) | {"cores": 24}
    known = {"model": facts.model_facts(found), "engine": facts.engine_facts(found)}
    stored = read_json(Path(__file__).parent / "data/profile-v1.json", Profile, 1, "a profile")
    profile = replace(stored, **known, machine=machine, limits={})
    assert what_changed(profile, found, goal) is None
    other = replace(profile, machine=machine | {"cores": 16})
    assert what_changed(other, found, goal) == "the hardware has changed"

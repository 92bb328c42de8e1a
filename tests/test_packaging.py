"""The library as each compiler builds it: in real wheels, and for Windows."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import llama, native
from tightfit.native import library
from tightfit.native.job import Job

ROOT = Path(__file__).parents[1]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")


def build_wheel(folder, **environment):
    """The wheel's name, its libraries once unpacked, and what the build printed."""
    native.need("uv")
    command = [shutil.which("uv"), "build", "--out-dir", folder, ROOT]
    inherited = {name: value for name, value in os.environ.items() if name != "CXX"}
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if "libtightfit" in name]
        return wheel.name, [Path(archive.extract(name, folder)) for name in names], done.stderr


def attach_with(path):
    library.LIBRARY = Path(path)
    llama.attach()
    return library.cpu_levels()


def check_wheel(name, libraries, printed):
    assert [path.name for path in libraries] == [library.LIBRARY.name], printed
    assert not name.endswith("-any.whl")
    assert [line for line in printed.splitlines() if "native" in line and "warning:" in line] == []
    if sys.platform == "win32":  # whose embedded engine has nothing to attach to
        return
    levels = library.cpu_levels()
    for level in levels or [None]:  # attaching compares each operator with the engine
        job = Job(level=level)
        assert llama.in_own_process(attach_with, libraries[0], job=job) == levels
        assert not level or job.kernels.turned_off == []


def test_a_wheel_has_the_library(tmp_path):
    check_wheel(*build_wheel(tmp_path))


@on_linux
def test_without_a_usable_compiler_zig_builds_it(tmp_path):
    for name in ("c++", "g++", "clang++"):
        (tmp_path / name).symlink_to(shutil.which("false"))
    check_wheel(*build_wheel(tmp_path, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}"))


def test_a_wheel_is_built_even_if_the_library_is_not(tmp_path):
    name, libraries, printed = build_wheel(tmp_path, CXX="no-such-compiler")
    assert name.endswith("-any.whl") and libraries == []
    assert "Building tightfit without its pager and operators" in printed


@on_linux
def test_mingw_builds_the_library_for_an_engine_under_wine(tmp_path):
    native.need(native.MINGW)
    command = [sys.executable, ROOT / "tools/wine_engine.py", tmp_path]
    done = subprocess.run(command, env=os.environ | {"CXX": native.MINGW}, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert b"ggml_backend_init" in (tmp_path / "libtightfit_native.dll").read_bytes()


@on_linux
@pytest.mark.parametrize("compiler", ["g++", native.MINGW])
def test_the_library_passes_stricter_warnings_too(compiler, tmp_path):
    native.need(compiler)
    rest = native.as_one_file(tmp_path / "all.cpp", native.sources("hook", "cache", "operators"))
    command = [compiler, *native.STRICT, "-fsyntax-only", rest, *native.TABLES.values()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

"""The library as each compiler builds it: in real wheels, and for Windows."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from itertools import compress
from pathlib import Path
from unittest.mock import Mock

import pytest
import xxhash

import hatch_build
from support import llama, native, zig
from support.command import tightfit
from tightfit.native import library
from tightfit.native.job import Job

pytestmark = pytest.mark.slow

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
def test_a_library_that_does_not_load_is_reported_at_install_and_afterwards(tiny, tmp_path):
    """The compiler succeeds and writes an archive, as Zig does when it is given -static."""
    native.need("uv", "script")
    compiler, target = tmp_path / "compiler", tmp_path / "installed"
    script = '#!/bin/sh\nfor output; do :; done\necho "!<arch>" > "$output"\n'
    compiler.write_text(script, encoding="utf-8")
    compiler.chmod(0o755)
    sdist = [shutil.which("uv"), "build", "--quiet", "--sdist", "--out-dir", tmp_path, ROOT]
    subprocess.run(sdist, check=True)
    install = ["uv", "pip", "install", "--no-deps", "--python", sys.executable, "--target", target]
    line = shlex.join(map(str, [*install, *tmp_path.glob("*.tar.gz")]))
    on_terminal = subprocess.check_output(
        ["script", "--quiet", "--return", "--command", line, os.devnull],
        env=os.environ | {"CXX": str(compiler)},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    cause = "the compiled library does not load"
    assert f"without its pager and operators: {cause}" in on_terminal
    for command in (["engine"], ["doctor"], ["plan", tiny, "--expert-cache", "1M"]):
        done = tightfit(*command, env=os.environ | {"PYTHONPATH": str(target)})
        assert cause in " ".join((done.stdout + done.stderr).split()), command


def test_a_library_that_is_in_use_gives_way_to_a_new_build(tmp_path, monkeypatch):
    """Windows can rename a loaded DLL, but can neither remove nor overwrite it."""
    (old := tmp_path / "native.dll").write_bytes(b"old")
    (new := tmp_path / "built").write_bytes(b"new")
    with monkeypatch.context() as patched:
        patched.setattr(Path, "unlink", Mock(side_effect=PermissionError))
        hatch_build.put_in_place(new, old)
    assert [each.read_bytes() for each in sorted(tmp_path.glob("native.*"))] == [b"new", b"old"]
    hatch_build.put_in_place(new, old)
    assert list(tmp_path.glob("native.*")) == [old]


def test_a_library_that_windows_blocked_at_install_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "LIBRARY", tmp_path / library.LIBRARY.name)
    cause = "the compiled library does not load (OSError: [WinError 4551] Blocked)"
    (tmp_path / hatch_build.BUILD_ERROR.name).write_text(cause, encoding="utf-8")
    assert "Turn Smart App Control off" in library.library_obstacle()


@on_linux
def test_a_library_without_the_entry_points_is_not_counted_on(monkeypatch):
    monkeypatch.setattr(library, "LIBRARY", Path(xxhash._xxhash.__file__))
    assert "does not load" in library.library_obstacle()
    assert "undefined symbol: ggml_backend_init" in library.kernels_obstacle()


@pytest.fixture(scope="module")
def levels_under_wine(wine, tmp_path_factory):
    """Loads a DLL in a Windows program. Returns the levels of its kernels, or None if it fails."""
    folder = tmp_path_factory.mktemp("loader")
    source = native.TESTS / "load_library.cpp"
    loader = native.build(folder / "load.exe", native.MINGW, [source], [], ["-static"])

    def levels(path):
        with (folder / "log").open("w+b") as log:  # Wine's services would hold a pipe open
            if subprocess.run([*wine, loader, f"Z:{path}"], stdout=log).returncode:
                return None
            log.seek(0)
            return list(compress(library.LEVELS, map(int, log.read().decode())))

    return levels


@on_linux
def test_zig_makes_a_dll_that_loads(levels_under_wine, tmp_path):
    with zipfile.ZipFile(zig.windows_wheel(tmp_path)) as wheel:
        path = Path(wheel.extract("tightfit/native/libtightfit_native.dll", tmp_path))
    assert levels_under_wine(path) == library.cpu_levels()
    path.write_bytes(b"!<arch>\n")
    assert levels_under_wine(path) is None


@on_linux
def test_mingw_makes_a_dll_that_loads_without_mingws_own(levels_under_wine, tmp_path, capfd):
    compiler = hatch_build.Compiler([native.MINGW], "win32")
    built = hatch_build.compile_library(compiler, native.NATIVE, tmp_path)
    assert capfd.readouterr().err == ""
    assert levels_under_wine(built) == library.cpu_levels()


@pytest.mark.parametrize("program", [["zig", "c++"], ["C:/Zig/zig.exe", "c++"], hatch_build.ZIG])
def test_zig_is_never_asked_for_an_archive(program):
    assert "-static" not in hatch_build.Compiler(program, "win32").linking()


@on_linux
@pytest.mark.parametrize("compiler", ["g++", native.MINGW])
def test_the_library_passes_stricter_warnings_too(compiler, tmp_path):
    native.need(compiler)
    rest = native.as_one_file(tmp_path / "all.cpp", native.sources("hook", "cache", "operators"))
    command = [compiler, *native.STRICT, "-fsyntax-only", rest, *native.TABLES.values()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

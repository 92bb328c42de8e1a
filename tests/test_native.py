"""The pager's C++ tests: under each sanitizer, and as a Windows program under Wine."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[1] / "src/tightfit/native"
TESTS = Path(__file__).parent / "native/cache_test.cpp"
NAMES = re.findall(r"^TEST\((\w+)\)", TESTS.read_text(encoding="utf-8"), re.M)
STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Wconversion", "-Wpedantic", "-Werror"]
MINGW = "x86_64-w64-mingw32-g++-posix"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses GNU's linker")


def need(*programs):
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {' and '.join(programs)}, which .ci/run installs")


def as_one_file(folder, sources):
    """Compiles several times faster, since the standard headers are read once."""
    path = folder / "all.cpp"
    path.write_text("".join(f'#include "{source}"\n' for source in sources), encoding="utf-8")
    return path


def build(folder, compiler, *flags):
    parts = (
        NATIVE / f"{name}.cpp" for name in ("cache", "dense", "feed", "file", "pool", "readers")
    )
    program = folder / "test.exe"
    sources = as_one_file(folder, parts), TESTS
    command = [compiler, *STRICT, "-pthread", "-D_GLIBCXX_ASSERTIONS", f"-I{NATIVE}", *flags]
    subprocess.run([*command, *sources, "-o", program], check=True)
    return program


@pytest.fixture(scope="module", params=["address,undefined", "thread", "windows"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    if request.param == "windows":
        need(MINGW, "wine")
        wrap = "-Wl,--wrap=__imp_CreateFileW,--wrap=__imp_ReadFile"
        wine = ["env", f"WINEPREFIX={folder / 'wine'}", "WINEDEBUG=-all"]
        built = build(folder, MINGW, "-static", wrap)
        subprocess.run([*wine, "wineboot"], check=True, stderr=subprocess.DEVNULL)
        yield [*wine, "wine", built]
        subprocess.run([*wine, "wineserver", "--kill"])
        return
    flags = "-g1", f"-fsanitize={request.param}", "-fno-sanitize-recover=all"
    built = build(folder, "c++", *flags, "-Wl,--wrap=open,--wrap=pread")
    # Older sanitizers cannot start under the wider address randomisation of newer kernels.
    fixed = ["setarch", "-R"]
    works = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    yield [*(fixed if works else []), built]


@pytest.mark.parametrize("name", NAMES)
def test_cache(program, name, tmp_path):
    with (tmp_path / "log").open("w+b") as log:  # Wine's services would hold a pipe open
        done = subprocess.run([*program, name], cwd=tmp_path, stdout=log, stderr=log, timeout=60)
        log.seek(0)
        assert (done.returncode, log.read()) == (0, b"")


@pytest.mark.parametrize("compiler", ["c++", MINGW])
def test_the_library_compiles_without_warnings(compiler, tmp_path):
    need(compiler)
    source = as_one_file(tmp_path, sorted(NATIVE.glob("*.cpp")))
    done = subprocess.run([compiler, *STRICT, "-fsyntax-only", source], capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")

"""The pager's C++ tests, under each sanitizer."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[1] / "src/tightfit/pager/native"
TESTS = Path(__file__).parent / "native/cache_test.cpp"
NAMES = re.findall(r"^TEST\((\w+)\)", TESTS.read_text(encoding="utf-8"), re.M)
STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Wconversion", "-Wpedantic", "-Werror"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="wraps Linux's system calls")


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    compiler = ["c++", *STRICT, "-g", "-pthread", f"-fsanitize={request.param}"]
    compiler += ["-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS", f"-I{NATIVE}"]
    sources = [TESTS, *(NATIVE / f"{n}.cpp" for n in ("cache", "feed", "file", "pool", "readers"))]
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda s: subprocess.run([*compiler, "-c", s], cwd=folder), sources):
            done.check_returncode()
    wrap = "-Wl,--wrap=open,--wrap=pread"
    subprocess.run([*compiler, wrap, *folder.glob("*.o"), "-o", folder / "test"], check=True)
    # Older sanitizers cannot start under the wider address randomisation of newer kernels.
    fixed = ["setarch", "-R"]
    works = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    return [*(fixed if works else []), folder / "test"]


@pytest.mark.parametrize("name", NAMES)
def test_cache(program, name, tmp_path):
    done = subprocess.run([*program, name], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_library_compiles_without_warnings():
    sources = NATIVE.glob("*.cpp")
    done = subprocess.run(["c++", *STRICT, "-fsyntax-only", *sources], capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")

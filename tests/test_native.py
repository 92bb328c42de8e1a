"""The cache's C++ tests: under each sanitizer, and as a Windows program under Wine."""

import re
import subprocess
import sys

import pytest

from support import native

TESTS = native.TESTS / "cache_test.cpp"
NAMES = re.findall(r"^TEST\((\w+)\)", TESTS.read_text(encoding="utf-8"), re.M)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses GNU's linker")


@pytest.fixture(scope="module", params=["address,undefined", "thread", "windows"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    target = folder / "test.exe"
    units = [native.as_one_file(folder / "all.cpp", native.sources("cache")), TESTS]
    if request.param == "windows":
        linking = ["-static", "-Wl,--wrap=__imp_CreateFileW,--wrap=__imp_ReadFile"]
        with native.wine(folder) as wine:
            flags = ["-D_GLIBCXX_ASSERTIONS"]
            yield [*wine, native.build(target, native.MINGW, units, flags, linking)]
        return
    flags, linking = native.sanitized(request.param), ["-Wl,--wrap=open,--wrap=pread"]
    yield [*native.fixed_addresses(), native.build(target, "c++", units, flags, linking)]


@pytest.mark.parametrize("name", NAMES)
def test_cache(program, name, tmp_path):
    with (tmp_path / "log").open("w+b") as log:  # Wine's services would hold a pipe open
        done = subprocess.run([*program, name], cwd=tmp_path, stdout=log, stderr=log, timeout=60)
        log.seek(0)
        assert (done.returncode, log.read()) == (0, b"")

"""The cache's C++ tests: under each sanitizer, and as Windows programs under Wine."""

import re
import subprocess
import sys

import pytest

from support import native

CACHE, VIEWS = native.TESTS / "cache_test.cpp", native.TESTS / "views_test.cpp"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses GNU's linker"),
]


def names_in(source):
    return re.findall(r"^TEST\((\w+)\)", source.read_text(encoding="utf-8"), re.M)


def built(factory, source, compiler, flags, linking):
    folder = factory.mktemp("native")
    units = [native.as_one_file(folder / "all.cpp", native.sources("cache")), source]
    return native.build(folder / "test.exe", compiler, units, flags, linking)


def for_windows(factory, source, *linking):
    return built(factory, source, native.MINGW, ["-D_GLIBCXX_ASSERTIONS"], ["-static", *linking])


@pytest.fixture(scope="module", params=["address,undefined", "thread", "windows"])
def program(request, tmp_path_factory):
    if request.param == "windows":
        wine = request.getfixturevalue("wine")
        faults = "-Wl,--wrap=__imp_CreateFileW,--wrap=__imp_ReadFile"
        return [*wine, for_windows(tmp_path_factory, CACHE, faults)]
    flags, linking = native.sanitized(request.param), ["-Wl,--wrap=open,--wrap=pread"]
    return [*native.fixed_addresses(), built(tmp_path_factory, CACHE, "c++", flags, linking)]


@pytest.fixture(scope="module")
def views_program(wine, tmp_path_factory):
    return [*wine, for_windows(tmp_path_factory, VIEWS)]


def check(program, name, folder):
    with (folder / "log").open("w+b") as log:  # Wine's services would hold a pipe open
        done = subprocess.run([*program, name], cwd=folder, stdout=log, stderr=log, timeout=60)
        log.seek(0)
        assert (done.returncode, log.read()) == (0, b"")


@pytest.mark.parametrize("name", names_in(CACHE))
def test_cache(program, name, tmp_path):
    check(program, name, tmp_path)


@pytest.mark.parametrize("name", names_in(VIEWS))
def test_views(views_program, name, tmp_path):
    check(views_program, name, tmp_path)

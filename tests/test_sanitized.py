"""The whole library under AddressSanitizer and UBSan, inside the real engines."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support import models, native
from support.command import serving
from support.kernels import check_arithmetic, either_arithmetic, needs_kernels, operators_used
from tightfit.model.model import load_model
from tightfit.native.counters import OPERATORS
from tightfit.native.library import LEVEL_VARIABLE, LIBRARY, cpu_levels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizers"),
    pytest.mark.usefixtures("fresh_home"),
]

PROMPT = list(range(300, 370))
SMALL = ("--context", "1k", "-ub", "64")
PAGED = (*SMALL, "--expert-cache", "1M")
# The gateway runs as usual. Only its engines get the library, and the runtime that must come first.
GATEWAY = """
import os
from pathlib import Path
from tightfit.engine import llama_server
from tightfit.cli import main
llama_server.LIBRARY = Path({library!r})
os.environ.update(LD_PRELOAD={runtime!r}, PYTHONPATH={folder!r})
main()
"""
EMBEDDED = "import pathlib, tightfit.native.library as a; a.LIBRARY = pathlib.Path({library!r})"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    rest = native.as_one_file(folder / "all.cpp", native.sources("hook", "cache", "operators"))
    flags = ["-fPIC", "-fvisibility=hidden", *native.sanitized("address,undefined")]
    units = [rest, *native.TABLES.values()]
    return native.build(folder / "libsanitized.so", "c++", units, flags, ["-shared", "-ldl"])


def compilers_file(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


@pytest.fixture
def sanitized(library, tmp_path, monkeypatch):
    """Like serving(). A sanitizer's finding ends the engine, and fails the test with its report."""
    (tmp_path / "sitecustomize.py").write_text(EMBEDDED.format(library=str(library)), "utf-8")
    monkeypatch.setenv("ASAN_OPTIONS", f"detect_leaks=0:log_path={tmp_path / 'report'}")
    monkeypatch.setenv("UBSAN_OPTIONS", f"print_stacktrace=1:log_path={tmp_path / 'report'}")

    @contextmanager
    def serve(*flags):
        # The sanitizer looks for `throw` as it starts, when Python has no C++ library yet.
        names = ["libasan.so", *([] if "--engine" in flags else ["libstdc++.so"])]
        runtime = " ".join(map(compilers_file, names))
        code = GATEWAY.format(library=str(library), runtime=runtime, folder=str(tmp_path))
        command = [*native.fixed_addresses(), sys.executable, "-c", code]
        with serving(*flags, command=command) as server:
            mapped = {part.path for part in server.engine.memory_maps()}
            assert str(library) in mapped and str(LIBRARY) not in mapped
            yield server
            assert server.status()["restarts"] == 0

    yield serve
    assert "".join(path.read_text(errors="replace") for path in tmp_path.glob("report.*")) == ""


def answer(server, tokens=3):
    body = server.complete(PROMPT, n_predict=tokens, n_probs=3).raise_for_status().json()
    return body["completion_probabilities"]


@needs_kernels
def test_resident_and_paged_at_every_level(sanitized, tiny_mtp, monkeypatch):
    drafts = ("--spec-type", "draft-mtp", "-ctk", "q8_0", "-ctv", "q4_0", "-t", "3")
    for level, flags in [*((level, PAGED) for level in cpu_levels()), ("", SMALL)]:
        monkeypatch.setenv(LEVEL_VARIABLE, level)
        with sanitized(tiny_mtp, *flags, *drafts) as server:
            answer(server)
            assert operators_used(server) == set(OPERATORS)
            assert not level or server.status()["pager"]["evictions"] > 50


@either_arithmetic
def test_a_failed_read(sanitized, tmp_path, arithmetic):
    first = models.hybrid(tmp_path / "model.gguf", split=True, layers=4)
    experts_only = load_model(first).shards[0].path
    whole = experts_only.read_bytes()
    with sanitized(first, *PAGED, arithmetic) as server:
        expected = answer(server)
        os.truncate(experts_only, len(whole) // 2)
        assert "is shorter than when it was loaded" in server.complete(PROMPT).text
        experts_only.write_bytes(whole)
        assert answer(server) == expected
        check_arithmetic(server, arithmetic)


@needs_kernels
def test_on_more_engines(sanitized, further_server, tiny):
    with sanitized(tiny, *PAGED, "--engine", further_server) as server:
        answer(server)
        assert operators_used(server) == set(OPERATORS)


def test_uploads_to_a_gpu(sanitized, uploading_server, tmp_path):
    model = models.narrow_moe(tmp_path / "model.gguf")
    flags = ("--engine", uploading_server, "-ngl", "99", "--n-cpu-moe", "4", "-ub", "32")
    with sanitized(model, "--context", "1k", "--expert-cache", "1M", *flags) as server:
        for _ in range(3):
            answer(server)
        assert server.status()["pager"]["bytes_uploaded"] > model.stat().st_size

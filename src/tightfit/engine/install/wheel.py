"""xllamacpp's GPU wheels for Linux, with the libraries that they expect to find."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from tightfit.engine.install.choose import Build
from tightfit.engine.install.download import download
from tightfit.engine.install.index import find_wheel
from tightfit.engine.install.store import CUDA_RUNTIME, environment_for
from tightfit.engine.install.unpack import unpack
from tightfit.engine.install.web import PYPI_INDEX, WHEEL_INDEX
from tightfit.errors import TightfitError
from tightfit.model.progress import Progress

CHANNELS = {"cuda12": "cu128", "cuda13": "cu132", "vulkan": "vulkan"}
# The CUDA wheels bundle no runtime. These are NVIDIA's packages of the toolkits that built them.
RUNTIMES = {
    "cuda12": {"nvidia-cuda-runtime-cu12": "12.8.90", "nvidia-cublas-cu12": "12.8.4.1"},
    "cuda13": {"nvidia-cuda-runtime": "13.2.86", "nvidia-cublas": "13.4.1.3"},
}
# Large, and linked only if the machine that built the wheel had it: fetched when the loader asks.
NCCL = {"cuda12": ("nvidia-nccl-cu12", "2.27.5"), "cuda13": ("nvidia-nccl-cu13", "2.29.7")}
_OLDEST_GLIBC = (2, 35)
_LOAD_SECONDS = 120
_OWN_BUILD = "build llama.cpp yourself and pass --engine PATH"
_CURES = {
    "libcuda.so": "Install NVIDIA's driver (in a container, start it with --gpus all)",
    "libvulkan": "Install the Vulkan loader (libvulkan1 or vulkan-loader) and your card's driver",
    "libgomp": "Install OpenMP's runtime (libgomp1 or libgomp)",
}


def fetch(version: str, build: Build, folder: Path, progress: Progress) -> dict[str, int]:
    if build.name in RUNTIMES:
        _check_glibc()
    wheel = find_wheel(WHEEL_INDEX, "xllamacpp", version, CHANNELS[build.name])
    runtime = [find_wheel(PYPI_INDEX, *pin) for pin in RUNTIMES.get(build.name, {}).items()]
    engine, *libraries = [download(archive, folder, progress) for archive in (wheel, *runtime)]
    files = unpack(engine, folder, progress)
    if "xllamacpp/__init__.py" not in files:  # or the embedded one would be imported in its place
        raise TightfitError(f"{wheel.name} holds no xllamacpp. Check {WHEEL_INDEX.variable}.")
    for archive in libraries:
        files |= _unpack_runtime(archive, folder, progress)
    failure = _load_failure(folder)
    if failure and "libnccl" in failure and build.name in NCCL:
        archive = download(find_wheel(PYPI_INDEX, *NCCL[build.name]), folder, progress)
        files |= _unpack_runtime(archive, folder, progress)
        failure = _load_failure(folder)
    if failure:
        cures = (cure for library, cure in _CURES.items() if library in failure)
        raise TightfitError(
            f"The {build.name} engine does not load here, so it was not installed: {failure}. "
            f"{next(cures, 'Choose another --backend')}, or {_OWN_BUILD}."
        )
    return files


def _check_glibc() -> None:
    """Before a gigabyte is downloaded."""
    library, version = platform.libc_ver()
    if library == "glibc" and tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_GLIBC:
        raise TightfitError(
            f"The CUDA wheels need glibc 2.35 (as in Ubuntu 22.04), and this system has {version}. "
            f"Upgrade it, or {_OWN_BUILD}."
        )


def _unpack_runtime(archive: Path, folder: Path, progress: Progress) -> dict[str, int]:
    files = unpack(archive, folder / CUDA_RUNTIME, progress)
    return {f"{CUDA_RUNTIME}/{name}": size for name, size in files.items() if ".so" in name}


def _load_failure(folder: Path) -> str | None:
    """Import the wheel as the engine's process will."""
    script = "import sys; sys.path.insert(0, sys.argv[1]); import xllamacpp"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", script, str(folder)],
            env={**os.environ, **environment_for(folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOAD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it was still loading after {_LOAD_SECONDS} seconds"
    if child.returncode == 0:
        return None
    said = child.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2]
    return said.rstrip(".") or f"it ended with status {child.returncode}"

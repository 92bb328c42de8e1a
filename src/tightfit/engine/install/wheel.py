"""xllamacpp's GPU wheels for Linux, with the libraries that they expect to find."""

import sys
from pathlib import Path

from tightfit.engine.install.choose import Build
from tightfit.engine.install.cuda import dotted
from tightfit.engine.install.index import find_wheel
from tightfit.engine.install.loading import OWN_BUILD, does_not_load, glibc_version, load_failure
from tightfit.engine.install.store import CUDA_RUNTIME, environment_for
from tightfit.engine.install.unpack import unpack
from tightfit.errors import TightfitError
from tightfit.files.progress import Progress
from tightfit.files.web import PYPI_INDEX, WHEEL_INDEX

CHANNELS = {"cuda12": "cu128", "cuda13": "cu132", "vulkan": "vulkan"}
# The CUDA wheels bundle no runtime. These are NVIDIA's packages of the toolkits that built them.
RUNTIMES = {
    "cuda12": {"nvidia-cuda-runtime-cu12": "12.8.90", "nvidia-cublas-cu12": "12.8.4.1"},
    "cuda13": {"nvidia-cuda-runtime": "13.2.86", "nvidia-cublas": "13.4.1.3"},
}
# Large, and linked only if the machine that built the wheel had it: fetched when the loader asks.
NCCL = {"cuda12": ("nvidia-nccl-cu12", "2.27.5"), "cuda13": ("nvidia-nccl-cu13", "2.29.7")}
_OLDEST_GLIBC = (2, 35)


def fetch(version: str, build: Build, folder: Path, progress: Progress) -> dict[str, int]:
    if build.name in RUNTIMES:
        _check_glibc()
    wheel = find_wheel(WHEEL_INDEX, "xllamacpp", version, CHANNELS[build.name])
    runtime = [find_wheel(PYPI_INDEX, *pin) for pin in RUNTIMES.get(build.name, {}).items()]
    engine, *libraries = [archive.save(folder, progress) for archive in (wheel, *runtime)]
    files = unpack(engine, folder, progress)
    if "xllamacpp/__init__.py" not in files:  # or the embedded one would be imported in its place
        raise TightfitError(f"{wheel.name} holds no xllamacpp. Check {WHEEL_INDEX.variable}.")
    for archive in libraries:
        files |= _unpack_runtime(archive, folder, progress)
    failure = _load_failure(folder)
    if failure and "libnccl" in failure and build.name in NCCL:
        archive = find_wheel(PYPI_INDEX, *NCCL[build.name]).save(folder, progress)
        files |= _unpack_runtime(archive, folder, progress)
        failure = _load_failure(folder)
    if failure:
        raise does_not_load(build.name, failure)
    return files


def _check_glibc() -> None:
    """Before a gigabyte is downloaded."""
    if (glibc := glibc_version()) and glibc < _OLDEST_GLIBC:
        raise TightfitError(
            "The CUDA wheels need glibc 2.35 (as in Ubuntu 22.04), and this system has "
            f"{dotted(glibc)}. Upgrade it, or {OWN_BUILD}."
        )


def _unpack_runtime(archive: Path, folder: Path, progress: Progress) -> dict[str, int]:
    files = unpack(archive, folder / CUDA_RUNTIME, progress)
    return {f"{CUDA_RUNTIME}/{name}": size for name, size in files.items() if ".so" in name}


def _load_failure(folder: Path) -> str | None:
    """Import the wheel as the engine's process will."""
    script = "import sys; sys.path.insert(0, sys.argv[1]); import xllamacpp"
    return load_failure([sys.executable, "-P", "-c", script, str(folder)], environment_for(folder))

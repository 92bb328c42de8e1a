"""Compile the native library as part of the build, with Zig's compiler where there is no other."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path("src", "tightfit", "native")
SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
FLAGS = ["-std=c++17", "-O2", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS += {"win32": [], "darwin": ["-fPIC", "-mmacosx-version-min=11.0"]}.get(
    sys.platform, ["-fPIC"]
)
# Static on Windows, so that the engine needs none of the compiler's DLLs.
LINKING = ["-shared", *{"win32": ["-static"], "darwin": []}.get(sys.platform, ["-ldl"])]
# GCC for Windows spills AVX registers to a stack that it has not aligned for them (its bug 54412).
UNALIGNED_SPILLS = "-Wa,-muse-unaligned-vector-move"
# Zig would otherwise compile for this very CPU, and keep debugging information.
ZIG = [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline", "-s"]
PROBE = b"""
#include <filesystem>
#include <mutex>
std::mutex lock;
#ifdef __x86_64__
__attribute__((target("avxvnni"))) void kernel() {}  // from GCC 11 and Clang 12 on
#endif
"""


@cache
def own_compiler() -> list[str] | None:
    if chosen := os.environ.get("CXX"):
        return [chosen] if shutil.which(chosen) else shlex.split(chosen)
    found = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
    return next(([compiler] for compiler in found if is_usable(compiler)), None)


def is_usable(compiler: str) -> bool:
    """One on the PATH may be macOS's placeholder, too old, or a MinGW without threads."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_bytes(PROBE)
        command = [compiler, source, *flags_for([compiler]), *LINKING]
        command += ["-o", Path(folder, f"probe{SUFFIX}")]
        return subprocess.run(command, capture_output=True).returncode == 0


def flags_for(compiler: list[str]) -> list[str]:
    if sys.platform != "win32" or compiler == ZIG:
        return FLAGS
    version = subprocess.run([*compiler, "--version"], capture_output=True).stdout
    return FLAGS if b"clang" in version else [*FLAGS, UNALIGNED_SPILLS]


def compile_library(native: Path, folder: Path) -> Path:
    """Compile the files side by side, since each table of kernels takes many seconds."""
    compiler = own_compiler() or ZIG
    command = [*compiler, *flags_for(compiler)]

    def compiled(source: Path) -> Path:
        target = folder / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*command, f"-I{native}", "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sorted(native.rglob("*.cpp"), reverse=True)))
    library = folder / f"libtightfit_native{SUFFIX}"
    subprocess.run([*command, *objects, *LINKING, "-o", library], check=True)
    return library


def platform_tag() -> str:
    if sys.platform == "darwin":  # Python may be universal, which the library is not
        return f"macosx_11_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


class NativeBuild(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if own_compiler() else ["ziglang>=0.15"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        relative = NATIVE / f"libtightfit_native{SUFFIX}"
        library = self.root / relative
        try:
            with tempfile.TemporaryDirectory() as folder:
                built = compile_library(library.parent, Path(folder))
                # Renamed into place, since a running engine may have the old one mapped.
                Path(shutil.copy(built, library.with_suffix(".part"))).replace(library)
        except (OSError, subprocess.CalledProcessError) as error:
            library.unlink(missing_ok=True)  # a stale library must not outlive a failed build
            self.app.display_warning(f"Building tightfit without its pager and operators: {error}")
            return
        build_data["artifacts"].append(relative.as_posix())
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag()}"  # loaded through ctypes, by any Python

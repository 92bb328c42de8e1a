"""Compile the pager as part of the package's build, with Zig's compiler where there is no other."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PAGER = Path("src", "tightfit", "pager")
SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
FLAGS = ["-std=c++17", "-O2", "-shared", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS += {
    "win32": ["-static"],  # so that the engine needs none of the compiler's DLLs
    "darwin": ["-fPIC", "-mmacosx-version-min=11.0"],
}.get(sys.platform, ["-fPIC", "-ldl"])
# Zig would otherwise compile for this very CPU, and keep debugging information.
ZIG = [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline", "-s"]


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
        source.write_bytes(b"#include <filesystem>\n#include <mutex>\nstd::mutex lock;\n")
        command = [compiler, source, *FLAGS, "-o", Path(folder, f"probe{SUFFIX}")]
        return subprocess.run(command, capture_output=True).returncode == 0


def platform_tag() -> str:
    if sys.platform == "darwin":  # Python may be universal, which the library is not
        return f"macosx_11_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


class PagerBuild(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if own_compiler() else ["ziglang>=0.15"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        relative = PAGER / f"libtightfit_pager{SUFFIX}"
        library = self.root / relative
        sources = sorted(library.parent.glob("native/*.cpp"))
        try:
            with tempfile.TemporaryDirectory() as folder:  # linkers leave other files beside it
                built = Path(folder, library.name)
                subprocess.run(
                    [*(own_compiler() or ZIG), *sources, *FLAGS, "-o", built], check=True
                )
                # Renamed into place, since a running engine may have the old one mapped.
                Path(shutil.copy(built, library.with_suffix(".part"))).replace(library)
        except (OSError, subprocess.CalledProcessError) as error:
            library.unlink(missing_ok=True)  # a stale library must not outlive a failed build
            self.app.display_warning(f"Building tightfit without its pager: {error}")
            return
        build_data["artifacts"].append(relative.as_posix())
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag()}"  # loaded through ctypes, by any Python

"""Compile the pager as part of the package's build. Without a compiler, build the rest."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PAGER = Path("src", "tightfit", "pager")
SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
FLAGS = ["-std=c++17", "-O2", "-shared", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS += ["-static"] if sys.platform == "win32" else ["-fPIC"]
LIBRARIES = ["-ldl"] if sys.platform == "linux" else []


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CXX"):
        return [chosen] if shutil.which(chosen) else shlex.split(chosen)
    if found := next(filter(shutil.which, ("c++", "g++", "clang++")), None):
        return [found]
    raise FileNotFoundError("found no C++ compiler")


class PagerBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        relative = PAGER / f"libtightfit_pager{SUFFIX}"
        library = self.root / relative
        sources = sorted(library.parent.glob("native/*.cpp"))
        library.unlink(missing_ok=True)  # a stale library must not outlive a failed build
        try:
            subprocess.run(
                [*find_compiler(), *FLAGS, *sources, *LIBRARIES, "-o", library], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building tightfit without its pager: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(relative.as_posix())
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"  # loaded through ctypes, so any Python will do

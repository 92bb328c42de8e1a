"""Compile the native library as part of the build, with Zig's compiler where there is no other."""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path("src", "tightfit", "native")
# Takes the library's place when the build fails, so that tightfit can tell its user why.
BUILD_ERROR = NATIVE / "build-error.txt"
FLAGS = ["-std=c++17", "-O2", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
# GCC for Windows spills AVX registers to a stack that it has not aligned for them (its bug 54412).
UNALIGNED_SPILLS = "-Wa,-muse-unaligned-vector-move"
# Zig would otherwise compile for this very CPU, and keep debugging information.
ZIG = [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline", "-s"]
LOAD = """
import ctypes, sys
if sys.platform == "win32":
    ctypes.windll.kernel32.SetErrorMode(1)  # an error in place of a dialog
library = ctypes.CDLL(sys.argv[1])
for name in sys.argv[2:]:
    library[name]
"""
ENTRY_POINTS = runpy.run_path(str(Path(__file__).parent / NATIVE / "__init__.py"))["ENTRY_POINTS"]
PROBE = b"""
#include <filesystem>
#include <mutex>
std::mutex lock;
#ifdef __x86_64__
__attribute__((target("avxvnni"))) void kernel() {}  // from GCC 11 and Clang 12 on
#endif
"""


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Compiler:
    program: list[str]
    system: str = sys.platform  # that the library is for

    @property
    def library_name(self) -> str:
        return "libtightfit_native" + {"win32": ".dll", "darwin": ".dylib"}.get(self.system, ".so")

    @property
    def is_zig(self) -> bool:
        return any(Path(word).stem in ("zig", "ziglang", "python-zig") for word in self.program)

    def command(self) -> list[str]:
        if self.system == "darwin":
            return [*self.program, *FLAGS, "-fPIC", "-mmacosx-version-min=11.0"]
        if self.system != "win32":
            return [*self.program, *FLAGS, "-fPIC"]
        version = subprocess.run([*self.program, "--version"], capture_output=True).stdout
        return [*self.program, *FLAGS, *([] if b"clang" in version else [UNALIGNED_SPILLS])]

    def linking(self) -> list[str]:
        if self.system != "win32":
            return ["-shared"] if self.system == "darwin" else ["-shared", "-ldl"]
        # The engine must need none of the compiler's DLLs. Zig links its runtime in unasked, and
        # answers -static with an archive in place of a DLL.
        return ["-shared"] if self.is_zig else ["-shared", "-static"]


@cache
def own_compiler() -> Compiler | None:
    if chosen := os.environ.get("CXX"):
        return Compiler([chosen] if shutil.which(chosen) else shlex.split(chosen))
    found = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
    return next(filter(is_usable, (Compiler([program]) for program in found)), None)


def is_usable(compiler: Compiler) -> bool:
    """One on the PATH may be macOS's placeholder, too old, 32-bit, or a MinGW without threads."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "probe.cpp"), Path(folder, compiler.library_name)
        source.write_bytes(PROBE)
        try:
            command = [*compiler.command(), source, *compiler.linking(), "-o", library]
            subprocess.run(command, capture_output=True, check=True)
            check_loads(library)
        except (OSError, subprocess.CalledProcessError, BuildError):
            return False
        return True


def compile_library(compiler: Compiler, native: Path, folder: Path) -> Path:
    """Compile the files side by side, since each table of kernels takes many seconds."""
    command = compiler.command()

    def make(target: Path, *arguments: str | Path) -> Path:
        if status := subprocess.run([*command, *arguments, "-o", target]).returncode:
            program = " ".join(compiler.program)
            raise BuildError(f"`{program}` ended with status {status} while making {target.name}")
        return target

    def compiled(source: Path) -> Path:
        return make(folder / f"{source.parent.name}-{source.stem}.o", f"-I{native}", "-c", source)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sorted(native.rglob("*.cpp"), reverse=True)))
    return make(folder / compiler.library_name, *objects, *compiler.linking())


def check_loads(library: Path, *functions: str) -> None:
    """Load the library in another process, since Windows cannot delete a loaded one."""
    command = [sys.executable, "-I", "-X", "utf8", "-c", LOAD, library, *functions]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise BuildError(f"the compiled library does not load ({cause})")


def put_in_place(built: Path, library: Path) -> None:
    """Copy it under its final name, since a virus scanner may block the rename of a new DLL."""
    set_aside(library)
    shutil.copy(built, library)


def set_aside(library: Path) -> None:
    """Free the name. A running engine keeps its file, which Windows can rename but not remove."""
    for earlier in library.parent.glob(f"{library.name}.*.old"):
        with suppress(OSError):
            earlier.unlink()
    with suppress(OSError):
        library.rename(f"{library}.{os.getpid()}.old").unlink()


def tell_terminal(message: str) -> None:
    """Write straight to the user's terminal, since pip and uv hide what a build prints."""
    terminal = Path("CONOUT$" if sys.platform == "win32" else "/dev/tty")
    with suppress(OSError):  # there may be none
        terminal.write_text(f"\n{message}\n", encoding="utf-8")


def platform_tag() -> str:
    if sys.platform == "darwin":  # Python may be universal, which the library is not
        return f"macosx_11_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


class NativeBuild(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if own_compiler() else ["ziglang>=0.15"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = own_compiler() or Compiler(ZIG)
        relative = NATIVE / compiler.library_name
        library, build_error = self.root / relative, self.root / BUILD_ERROR
        try:
            # A virus scanner may still hold a file that was just loaded.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                built = compile_library(compiler, library.parent, Path(folder))
                check_loads(built, *ENTRY_POINTS)
                put_in_place(built, library)
        except (OSError, BuildError) as error:
            set_aside(library)  # a stale library must not outlive a failed build
            build_error.write_text(str(error), encoding="utf-8")
            build_data["artifacts"].append(BUILD_ERROR.as_posix())
            message = f"Building tightfit without its pager and operators: {error}"
            self.app.display_warning(message)
            if not sys.stderr.isatty():
                tell_terminal(message)
            return
        build_error.unlink(missing_ok=True)
        build_data["artifacts"].append(relative.as_posix())
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag()}"  # loaded through ctypes, by any Python

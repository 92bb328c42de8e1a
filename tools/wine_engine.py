"""Make a Windows llama-server usable as an --engine on Linux, under Wine, with our library.

    uv run python tools/wine_engine.py FOLDER

FOLDER holds llama-server.exe and its DLLs. This adds the library, compiled with $CXX or else
MinGW, and a launcher, whose path it prints.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "src/tightfit/native"
LAUNCHER = """#!/bin/sh
[ -z "$GGML_BACKEND_PATH" ] || export GGML_BACKEND_PATH={library}
exec wine {server} "$@"
"""


def main(folder: Path) -> None:
    library, launcher = folder / "libtightfit_native.dll", folder / "llama-server"
    compiler = shlex.split(os.environ.get("CXX", "x86_64-w64-mingw32-g++-posix"))
    flags = ["-std=c++17", "-O2", "-shared", "-static", "-pthread", "-Wall", "-Wextra"]
    if b"clang" not in subprocess.check_output([*compiler, "--version"]):
        flags.append("-Wa,-muse-unaligned-vector-move")  # for the reason in hatch_build.py
    sources = sorted(NATIVE.rglob("*.cpp"))
    subprocess.run([*compiler, *flags, f"-I{NATIVE}", *sources, "-o", library], check=True)
    paths = {"library": library, "server": folder / "llama-server.exe"}
    quoted = {name: shlex.quote(f"Z:{path}") for name, path in paths.items()}
    launcher.write_text(LAUNCHER.format(**quoted), encoding="utf-8")
    launcher.chmod(0o755)
    print(launcher)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())

"""llama.cpp's official builds for Windows and Linux."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tightfit.engine.install.archive import Archive, listed_archive
from tightfit.engine.install.choose import Build
from tightfit.engine.install.cuda import Version, dotted
from tightfit.engine.install.loading import does_not_load, load_failure
from tightfit.engine.install.store import LINUX_SERVER, WINDOWS_SERVER
from tightfit.engine.install.unpack import unpack
from tightfit.errors import BadInput, TightfitError
from tightfit.files.progress import Progress
from tightfit.files.web import GITHUB_API, NotFound

_TAG_VARIABLE = "TIGHTFIT_LLAMA_CPP_TAG"
_POINTER = "nightly-tag.txt"
_OTHER_RELEASE = f"set {_TAG_VARIABLE} to the tag of another release"
_GPU_LIBRARIES = ("libggml-cuda.so", "libggml-vulkan.so", "libggml-hip.so")


@dataclass(frozen=True)
class Release:
    tag: str
    assets: dict[str, tuple[str, str]]  # address and digest, by name

    def archive(self, name: str) -> Archive:
        if name not in self.assets:
            raise TightfitError(
                f"llama.cpp's release {self.tag} has no {name}. It may still be uploading: try "
                f"again in an hour, or {_OTHER_RELEASE}."
            )
        return listed_archive(name, *self.assets[name], GITHUB_API)


def find_release() -> Release:
    """The latest, or the one asked for. A versioned release only names a nightly's tag."""
    release = _ask_for(os.environ.get(_TAG_VARIABLE))
    if _POINTER not in release.assets:
        return release
    pointer = release.archive(_POINTER)
    tag = pointer.site.read(pointer.url)[0].strip()
    if not re.fullmatch(r"[\w.-]{1,64}", tag):
        raise pointer.site.nonsense(pointer.url)
    return _ask_for(tag)


def fetch(release: Release, build: Build, folder: Path, progress: Progress) -> dict[str, int]:
    ending, server = _ending(release, build), LINUX_SERVER if build.for_linux else WINDOWS_SERVER
    archives = [release.archive(f"llama-{release.tag}-{ending}")]
    if build.name.startswith("cuda"):  # the program looks for these libraries beside itself
        tag = f"{release.tag}-" if build.for_linux else ""
        archives.append(release.archive(f"cudart-llama-{tag}{ending}"))
    files: dict[str, int] = {}
    for path in [archive.save(folder, progress) for archive in archives]:
        files |= unpack(path, folder, progress)
    if server not in files:
        raise TightfitError(
            f"{archives[0].name} holds no {server}. Upgrade tightfit, or {_OTHER_RELEASE}."
        )
    if build.for_linux:
        _check_loading(build, folder)
    return files


def _check_loading(build: Build, folder: Path) -> None:
    """Loads the GPU's library too, since the engine would pass over a broken one in silence."""
    script = [sys.executable, "-P", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])"]
    commands = [[str(folder / LINUX_SERVER), "--version"]]
    commands += [
        [*script, str(folder / name)] for name in _GPU_LIBRARIES if (folder / name).exists()
    ]
    for command in commands:
        if failure := load_failure(command, {}):
            raise does_not_load(build.name, failure.replace(f"{folder}/", ""))


def _ending(release: Release, build: Build) -> str:
    """Returns the end of the archive's name, such as `bin-win-cuda-12.4-x64.zip`."""
    form = "bin-ubuntu-{}-x64.tar.gz" if build.for_linux else "bin-win-{}-x64.zip"
    if build.name == "cpu" and build.for_linux:
        return "bin-ubuntu-x64.tar.gz"
    if build.name == "rocm":
        versions = _versions(release, form.format("rocm-*"))
        return form.format(f"rocm-{dotted(max(versions)) if versions else 'x.x'}")
    return form.format(_cuda_flavour(release, build, form) if "cuda" in build.name else build.name)


def _versions(release: Release, ending: str) -> list[Version]:
    """Returns what stands for the star in `ending`, among the release's archives."""
    pattern = re.compile("llama-.+-" + r"(\d+)\.(\d+)".join(map(re.escape, ending.split("*"))))
    matches = map(pattern.fullmatch, release.assets)
    return [(int(match[1]), int(match[2])) for match in matches if match]


def _cuda_flavour(release: Release, build: Build, form: str) -> str:
    """Such as `cuda-12.4`. The minor version moves between releases, perhaps past the driver's."""
    major = int(build.name.removeprefix("cuda"))
    toolkits = [each for each in _versions(release, form.format("cuda-*")) if each[0] == major]
    if not toolkits:
        return f"cuda-{major}.x"  # to be reported as missing
    if build.newest_toolkit and min(toolkits) > build.newest_toolkit:
        raise TightfitError(
            f"llama.cpp's release {release.tag} needs a driver for CUDA {dotted(min(toolkits))} on "
            f"this card, and this one stops at {dotted(build.newest_toolkit)}. Update NVIDIA's "
            f"driver, choose another --backend, or {_OTHER_RELEASE}."
        )
    return f"cuda-{dotted(min(toolkits))}"


def _ask_for(tag: str | None) -> Release:
    which = f"tags/{quote(tag, safe='')}" if tag else "latest"
    url = f"{GITHUB_API.url}/repos/ggml-org/llama.cpp/releases/{which}"
    headers = {"accept": "application/vnd.github+json"}
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
    # A malformed token would be quoted in httpx2's complaint about the header.
    if GITHUB_API.is_official and re.fullmatch(r"[!-~]+", token):
        headers["authorization"] = f"Bearer {token}"
    try:
        text, _ = GITHUB_API.read(url, headers)
    except NotFound as error:
        if not os.environ.get(_TAG_VARIABLE):
            raise
        raise BadInput(
            f"llama.cpp has no release {tag}. Correct or unset {_TAG_VARIABLE}."
        ) from error
    try:
        release = json.loads(text)
        assets = {
            str(asset["name"]): (str(asset["browser_download_url"]), str(asset.get("digest")))
            for asset in release["assets"]
        }
        return Release(str(release["tag_name"]), assets)
    except (ValueError, KeyError, TypeError) as error:
        raise GITHUB_API.nonsense(url) from error

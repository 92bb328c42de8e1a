"""llama.cpp's official builds for Windows."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tightfit.engine.install.choose import Build
from tightfit.engine.install.cuda import dotted
from tightfit.engine.install.download import Archive, download, listed_archive
from tightfit.engine.install.store import SERVER
from tightfit.engine.install.unpack import unpack
from tightfit.engine.install.web import GITHUB_API, NotFound
from tightfit.errors import BadInput, TightfitError
from tightfit.model.progress import Progress

_TAG_VARIABLE = "TIGHTFIT_LLAMA_CPP_TAG"
_POINTER = "nightly-tag.txt"
_OTHER_RELEASE = f"set {_TAG_VARIABLE} to the tag of another release"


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
    is_cuda = build.name.startswith("cuda")
    flavour = _cuda_flavour(release, build) if is_cuda else build.name
    archives = [release.archive(f"llama-{release.tag}-bin-win-{flavour}-x64.zip")]
    if is_cuda:  # Windows looks for DLLs beside the program
        archives.append(release.archive(f"cudart-llama-bin-win-{flavour}-x64.zip"))
    files: dict[str, int] = {}
    for path in [download(archive, folder, progress) for archive in archives]:
        files |= unpack(path, folder, progress)
    if SERVER not in files:
        raise TightfitError(
            f"{archives[0].name} holds no {SERVER}. Upgrade tightfit, or {_OTHER_RELEASE}."
        )
    return files


def _cuda_flavour(release: Release, build: Build) -> str:
    """Such as `cuda-12.4`. The minor version moves between releases, perhaps past the driver's."""
    major = int(build.name.removeprefix("cuda"))
    pattern = re.compile(rf"llama-.+-bin-win-cuda-{major}\.(\d+)-x64\.zip")
    toolkits = [(major, int(match[1])) for match in map(pattern.fullmatch, release.assets) if match]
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

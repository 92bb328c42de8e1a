"""GitHub, xllamacpp's index and PyPI on loopback, with small engines, and able to misbehave."""

import hashlib
import io
import json
import random
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from support.loopback import QuietHandler
from tightfit.engine.install import store, wheel
from tightfit.files import download, web

RELEASES = "/api/repos/ggml-org/llama.cpp/releases"
_SITES = {
    "TIGHTFIT_GITHUB_API": "/api",
    "TIGHTFIT_GITHUB": "/github",
    "TIGHTFIT_WHEEL_INDEX": "/whl",
    "TIGHTFIT_PYPI_INDEX": "/simple",
}
# Fails as the dynamic loader does, but is blind to the CUDA libraries of the machine under test.
_PACKAGE = """
import os
folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
for name in {needs!r}:
    if not any("cuda-runtime" in f and os.path.exists(os.path.join(f, name)) for f in folders):
        raise ImportError(name + ": cannot open shared object file: No such file or directory")
CHANNEL = {channel!r}
"""


def zipped(files: dict[str | zipfile.ZipInfo, bytes]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in files.items():
            undated = zipfile.ZipInfo(name) if isinstance(name, str) else name
            writer.writestr(undated, content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def tarred(top: str, files: dict[str, bytes | str]) -> bytes:
    """Packs programs under one folder, as llama.cpp does for Linux. A string is a link's target."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as writer:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{top}/{name}")
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                writer.addfile(member)
            else:
                member.size, member.mode = len(content), 0o755
                writer.addfile(member, io.BytesIO(content))
    return archive.getvalue()


@dataclass
class Publisher:
    url: str = ""
    cdn_url: str = ""  # another origin, to which every download is redirected
    pages: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # by name
    moved: dict[str, str] = field(default_factory=dict)
    list_checksums: bool = True
    outage: tuple[int, dict[str, str]] | None = None  # a status and headers that answer everything
    cut_after: list[int] = field(default_factory=list)  # bytes of each of the next downloads
    ignore_range: bool = False
    released: threading.Event = field(default_factory=threading.Event)  # files wait while clear
    requests: list[str] = field(default_factory=list)
    tokens: dict[str, str] = field(default_factory=dict)  # Authorization headers, by path
    sent: int = 0  # bytes of files

    @property
    def downloads(self) -> list[str]:
        return [path.rpartition("/")[2] for path in self.requests if path.startswith("/cdn/")]

    def release(self, tag: str, assets: dict[str, bytes]) -> None:
        """Publish it as the latest."""
        self.files |= assets
        listed = [
            {"name": name, "browser_download_url": self._link(name), "digest": self._digest(name)}
            for name in assets
        ]
        page = json.dumps({"tag_name": tag, "assets": listed}).encode()
        self.pages[f"{RELEASES}/tags/{tag}"] = self.pages[f"{RELEASES}/latest"] = page

    def nightly(self, tag: str, toolkits: tuple[str, ...] = ("12.4", "13.5")) -> dict[str, bytes]:
        assets = {}
        for flavour in ("cpu", "vulkan", *(f"cuda-{toolkit}" for toolkit in toolkits)):
            for processor in ("arm64", "x64"):
                label = f"{tag} {flavour} {processor}".encode()
                content = {"llama-server.exe": label, "ggml.dll": random.Random(0).randbytes(2**18)}
                assets[f"llama-{tag}-bin-win-{flavour}-{processor}.zip"] = zipped(content)
                if "cuda" in flavour:
                    runtime = zipped({f"cudart64_{flavour[5:7]}.dll": flavour.encode()})
                    assets[f"cudart-llama-bin-win-{flavour}-{processor}.zip"] = runtime
        self.release(tag, assets)
        return assets

    def index(self, path: str, wheels: dict[str, bytes]) -> None:
        """PyPI's mirrors use relative links; xllamacpp's index points to GitHub."""
        self.files |= wheels
        links = []
        for name in wheels:
            link = f"../../github/{name}" if path.startswith("/simple") else self._link(name)
            fragment = f"#{self._digest(name).replace(':', '=')}" if self.list_checksums else ""
            links.append(f'<a href="{link}{fragment}">{name}</a><br>')
        self.pages[path] = "\n".join(links).encode()

    def wheels(self, backend: str, needs: tuple[str, ...] = (), version: str = "") -> None:
        """The wheel whose import `needs` these libraries, after others that must not be chosen."""
        channel, version = wheel.CHANNELS[backend], version or store.wheel_version()
        package = _PACKAGE.format(needs=needs, channel=channel).encode()
        unsuitable = (
            f"xllamacpp-{version}1-cp310-abi3-linux_x86_64.whl",
            f"xllamacpp-{version}-cp310-abi3-linux_aarch64.whl",
            f"xllamacpp-{version}-cp310-abi3-musllinux_1_2_x86_64.whl",
            f"xllamacpp-{version}-cp310-abi3-win_amd64.whl",
            f"xllamacpp-{version}-cp39-cp39-linux_x86_64.whl",
        )
        platform = "manylinux_2_35_x86_64" if backend == "vulkan" else "linux_x86_64"
        name = f"xllamacpp-{version}-cp310-abi3-{platform}.whl"
        self.index(
            f"/whl/{channel}/xllamacpp/",
            dict.fromkeys(unsuitable, b"") | {name: zipped({"xllamacpp/__init__.py": package})},
        )
        if backend in wheel.RUNTIMES:
            major = backend.removeprefix("cuda")
            pins = [*wheel.RUNTIMES[backend].items(), wheel.NCCL[backend]]
            libraries = (f"libcudart.so.{major}", f"libcublas.so.{major}", "libnccl.so.2")
            for (project, pin), library in zip(pins, libraries, strict=True):
                name = f"{project.replace('-', '_')}-{pin}-py3-none-manylinux_2_27_x86_64.whl"
                content = {"nvidia/__init__.py": b"", f"nvidia/{project}/lib/{library}": b"code"}
                self.index(f"/simple/{project}/", {name: zipped(content)})

    def _link(self, name: str) -> str:
        return f"{web.OFFICIAL['TIGHTFIT_GITHUB']}/releases/download/{name}"

    def _digest(self, name: str) -> str | None:
        sha256 = hashlib.sha256(self.files[name]).hexdigest()
        return f"sha256:{sha256}" if self.list_checksums else None


class _Handler(QuietHandler):
    publisher: Publisher

    def do_GET(self) -> None:
        publisher, path = self.publisher, self.path
        name = path.rpartition("/")[2]
        publisher.requests.append(path)
        if token := self.headers["Authorization"]:
            publisher.tokens[path] = token
        if publisher.outage:
            return self._answer(publisher.outage[0], b"Out of order", publisher.outage[1])
        if path in publisher.moved:
            return self._answer(301, headers={"Location": publisher.moved[path]})
        if path in publisher.pages:
            return self._answer(200, publisher.pages[path])
        if path.startswith("/github/") and name in publisher.files:
            return self._answer(302, headers={"Location": f"{publisher.cdn_url}/cdn/{name}"})
        if path.startswith("/cdn/"):
            return self._send_file(publisher.files[name])
        return self._answer(404)

    def _send_file(self, content: bytes) -> None:
        publisher = self.publisher
        publisher.released.wait(30)
        span = None if publisher.ignore_range else self.headers["Range"]
        if span:
            content = content[int(span.removeprefix("bytes=").removesuffix("-")) :]
        body = content[: publisher.cut_after.pop(0)] if publisher.cut_after else content
        publisher.sent += len(body)
        self._answer(206 if span else 200, body, {"Content-Length": str(len(content))})


@contextmanager
def _serving(publisher: Publisher) -> Iterator[str]:
    handler = type("Handler", (_Handler,), {"publisher": publisher})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            publisher.released.set()
            server.shutdown()


@contextmanager
def running_publisher(monkeypatch: pytest.MonkeyPatch, home: Path) -> Iterator[Publisher]:
    """Point tightfit at a new publisher, as a mirror, and at `home`."""
    publisher = Publisher()
    publisher.released.set()
    with _serving(publisher) as publisher.url, _serving(publisher) as publisher.cdn_url:
        for variable, path in _SITES.items():
            monkeypatch.setenv(variable, publisher.url + path)
            # Even code that ignored a variable would stay on loopback.
            monkeypatch.setitem(web.OFFICIAL, variable, f"{publisher.url}/official{path}")
        for variable in ("GITHUB_TOKEN", "GH_TOKEN", "TIGHTFIT_LLAMA_CPP_TAG"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("TIGHTFIT_HOME", str(home))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))
        monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.35"))
        yield publisher

"""Hugging Face and ModelScope on loopback, able to misbehave, and small files to put on them."""

import hashlib
import json
import random
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import gguf
import numpy as np
import pytest

from support.loopback import QuietHandler
from tightfit.files import download

# Imported before HF_ENDPOINT is set: huggingface_hub would keep that value for later tests.
from tightfit.model.hub import hugging_face  # noqa: F401

TOKEN, MODELSCOPE_TOKEN = "hf_loopback", "ms-loopback"
_ROUTE = re.compile(
    r"/api/models/(?P<api>[^/]+/[^/]+)(?P<tree>/tree/\w+)?"
    r"|(?P<cdn>/cdn)?/(?P<repo>[^/]+/[^/]+)/resolve/\w+/(?P<name>.+)"
)


def gguf_bytes(
    seed: str = "", *, architecture: str = "llama", shard: int = 0, of: int = 1, size: int = 2**16
) -> bytes:
    """A GGUF file with one tensor of `size` bytes, which differ from seed to seed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "file.gguf"
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_name(f"seed {seed}")
        if of > 1:
            writer.add_uint16("split.no", shard)
            writer.add_uint16("split.count", of)
        weights = np.frombuffer(random.Random(f"{seed}{shard}").randbytes(size), np.float32)
        writer.add_tensor(f"blk.{shard}.attn_norm.weight", weights)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def split_gguf(stem: str, count: int, seed: str = "") -> dict[str, bytes]:
    return {
        f"{stem}-{index + 1:05}-of-{count:05}.gguf": gguf_bytes(seed, shard=index, of=count)
        for index in range(count)
    }


def checkpoint(architecture: str = "LlamaForCausalLM") -> dict[str, bytes]:
    """Enough of a safetensors model for `fake_converter`."""
    sizes = ("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers")
    config = {"architectures": [architecture], "num_attention_heads": 2} | dict.fromkeys(sizes, 64)
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": b"{}",
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "model.safetensors": b"weights",
        "pytorch_model.bin": b"the same weights again",
    }


def fake_converter(monkeypatch: pytest.MonkeyPatch) -> list[set[str]]:
    """Replace the slow step of a conversion. The result lists the files that each call saw."""
    calls = []

    def convert(folder: Path, target: Path, advance) -> None:
        calls.append({p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()})
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gguf_bytes((folder / "model.safetensors").read_text(encoding="utf-8")))
        advance(1, 1)

    monkeypatch.setattr("tightfit.model.convert.convert", convert)
    return calls


@dataclass(frozen=True)
class Hollow:
    """A large file of which only the start is kept. Slicing gives its bytes."""

    parts: tuple[bytes, ...]
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, end, _ = span.indices(self.size)
        assert end - start < 2**27, "the weights were asked for"
        offsets = accumulate(map(len, self.parts), initial=0)
        pieces = (
            part[max(start - at, 0) : max(end - at, 0)]
            for part, at in zip(self.parts, offsets, strict=False)
        )
        return b"".join(pieces).ljust(end - start, b"\0")

    def write(self, path: Path) -> Path:
        with path.open("wb") as file:
            file.writelines(self.parts)
            file.truncate(self.size)
        return path


@dataclass
class Hub:
    repos: dict[str, dict[str, bytes]] = field(default_factory=dict)
    gated: set[str] = field(default_factory=set)
    private: set[str] = field(default_factory=set)
    corrupt: set[str] = field(default_factory=set)  # file names that arrive with a flipped bit
    cut_after: int | None = None  # bytes of each response, before the connection drops
    allowance: int | None = None  # bytes of files in all, before every connection drops
    ignore_range: bool = False
    outage: int | None = None  # a status that answers everything
    released: threading.Event = field(default_factory=threading.Event)  # files wait while clear
    requests: list[str] = field(default_factory=list)
    sent: int = 0  # bytes of files
    credentials: set[str] = field(default_factory=set)  # each Authorization and Cookie header
    cdn: "Hub | None" = None  # another origin, to which ModelScope redirects for large files
    url: str = ""
    lists_checksums: bool = True


class _Handler(QuietHandler):
    hub: Hub

    def do_GET(self) -> None:
        hub, path = self.hub, unquote(urlsplit(self.path).path)
        self._note(path)
        route = _ROUTE.fullmatch(path)
        if hub.outage or not route:
            return self._answer(hub.outage or 404, b"<html>Out of order</html>")
        repo = (route["api"] or route["repo"]).lower()
        known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if repo not in hub.repos or (repo in hub.private and not known):
            return self._answer(401, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        if route["api"]:
            tree = [_listed(name, content) for name, content in files.items()]
            info = {"id": repo, "sha": hashlib.sha1(json.dumps(tree).encode()).hexdigest()}
            return self._answer(200, json.dumps(tree if route["tree"] else info).encode())
        if repo in hub.gated and not known:
            return self._answer(401, headers={"X-Error-Code": "GatedRepo"})
        if not route["cdn"]:
            return self._answer(302, headers={"Location": f"/cdn{self.path}"})
        return self._send_file(route["name"], files[route["name"]])

    def do_HEAD(self) -> None:
        """Answer huggingface_hub's own downloader, which fills its cache."""
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if (content := self.hub.repos[route["repo"].lower()].get(route["name"])) is None:
            return self._answer(404)
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": "c" * 40}
        return self._answer(200, headers=headers | {"Content-Length": str(len(content))})

    def _note(self, path: str) -> None:
        self.hub.requests.append(path)
        self.hub.credentials |= {self.headers[key] for key in ("Authorization", "Cookie")} - {None}

    def _send_file(self, name: str, content: bytes) -> None:
        hub = self.hub
        hub.released.wait(30)
        if name in hub.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        span = None if hub.ignore_range else self.headers["Range"]
        headers = {}
        if span:
            first, last, *_ = *map(int, re.findall(r"\d+", span)), len(content) - 1
            headers["Content-Range"] = f"bytes {first}-{min(last, len(content) - 1)}/{len(content)}"
            content = content[first : last + 1]
        body = content[: hub.cut_after]
        if hub.allowance is not None:
            body = body[: hub.allowance - hub.sent]
        hub.sent += len(body)
        self._answer(206 if span else 200, body, headers | {"Content-Length": str(len(content))})


class _ModelScopeHandler(_Handler):
    """`tools/check_modelscope.py` shows that ModelScope's own client downloads from this."""

    def do_GET(self) -> None:
        hub, address = self.hub, urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        self._note(address.path)
        route = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)(/repo(?:/files)?)?", address.path)
        if hub.outage or not route:
            return self._answer(hub.outage or 404, b"<html>Out of order</html>")
        repo = route[1].lower()
        known = self.headers["Cookie"] == f"m_session_id={MODELSCOPE_TOKEN}"
        if repo not in hub.repos or (repo in hub.private and not known):
            return self._reply(404, None)
        files = hub.repos[repo]
        if not route[2]:
            return self._reply(200, {"Name": repo})
        if query.get("Revision") != "master":
            return self._reply(404, None)
        if route[2] == "/repo/files":
            rows = self._rows(files)
            is_deep = query.get("Recursive") == "True"
            return self._reply(200, {"Files": [r for r in rows if is_deep or "/" not in r["Path"]]})
        name = query["FilePath"]
        if hub.cdn and name.endswith((".gguf", ".safetensors")):
            hub.cdn.repos[repo] = files
            return self._answer(302, headers={"Location": hub.cdn.url + self.path})
        return self._send_file(name, files[name])

    def _rows(self, files: dict[str, bytes]) -> list[dict]:
        folders = {name.rpartition("/")[0] for name in files} - {""}
        return [
            {
                "CommittedDate": 1_700_000_000 + number,
                "IsLFS": name.endswith((".gguf", ".safetensors")),
                "Name": name.rpartition("/")[2],
                "Path": name,
                "Revision": f"{number:040x}",
                "Sha256": hashlib.sha256(files[name]).hexdigest()
                if name in files and self.hub.lists_checksums
                else "",
                "Size": len(files.get(name, b"")),
                "Type": "blob" if name in files else "tree",
            }
            for number, name in enumerate([*folders, *files])
        ]

    def _reply(self, status: int, data: dict | None) -> None:
        code, message = (200, "success") if data else (10010205001, "获取模型信息失败")
        body = {"Code": code, "Data": data, "Message": message, "Success": bool(data)}
        self._answer(status, json.dumps(body).encode(), {"Content-Type": "application/json"})


def _listed(name: str, content: bytes | Hollow) -> dict:
    if isinstance(content, Hollow):
        entry = _listed(name, content.parts[0]) | {"size": content.size}
        return entry | {"lfs": entry["lfs"] | {"size": content.size}}
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
    if name.endswith((".gguf", ".safetensors")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry |= {"oid": "0" * 40, "lfs": {"oid": sha256, "size": len(content), "pointerSize": 134}}
    return entry


@contextmanager
def _serving(handler: type[_Handler]) -> Iterator[Hub]:
    hub = Hub()
    hub.released.set()
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (handler,), {"hub": hub})) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.released.set()
            server.shutdown()


@contextmanager
def running_hub(
    monkeypatch: pytest.MonkeyPatch, home: Path, *, modelscope: bool = False
) -> Iterator[Hub]:
    """Start a hub, and point tightfit at it and at `home` until `monkeypatch` is undone."""
    with _serving(_ModelScopeHandler if modelscope else _Handler) as hub:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT" if modelscope else "HF_ENDPOINT", hub.url)
        monkeypatch.setenv("TIGHTFIT_HOME", str(home))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("MODELSCOPE_API_TOKEN" if modelscope else "HF_TOKEN", raising=False)
        monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))
        yield hub


def modelscope_server() -> AbstractContextManager[Hub]:
    """Start a ModelScope that nothing points at yet."""
    return _serving(_ModelScopeHandler)

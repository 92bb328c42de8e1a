"""A Hugging Face hub on loopback that can misbehave, and small files to put on it."""

import hashlib
import json
import random
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import gguf
import numpy as np
import pytest

from support.loopback import QuietHandler
from tightfit.model import download

# Imported before HF_ENDPOINT is set: huggingface_hub would keep that value for later tests.
from tightfit.model.hub import repository  # noqa: F401

TOKEN = "hf_loopback"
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


class _Handler(QuietHandler):
    hub: Hub

    def do_GET(self) -> None:
        hub, path = self.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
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

    def _send_file(self, name: str, content: bytes) -> None:
        hub = self.hub
        hub.released.wait(30)
        if name in hub.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        span = None if hub.ignore_range else self.headers["Range"]
        if span:
            first, last = map(int, re.findall(r"\d+", span))
            content = content[first : last + 1]
        body = content[: hub.cut_after]
        if hub.allowance is not None:
            body = body[: hub.allowance - hub.sent]
        hub.sent += len(body)
        self._answer(206 if span else 200, body, {"Content-Length": str(len(content))})


def _listed(name: str, content: bytes) -> dict:
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
    if name.endswith((".gguf", ".safetensors")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry |= {"oid": "0" * 40, "lfs": {"oid": sha256, "size": len(content), "pointerSize": 134}}
    return entry


@contextmanager
def running_hub(monkeypatch: pytest.MonkeyPatch, home: Path) -> Iterator[Hub]:
    """Start a hub, and point tightfit at it and at `home` until `monkeypatch` is undone."""
    hub = Hub()
    hub.released.set()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": hub})
    ) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TIGHTFIT_HOME", str(home))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.released.set()
            server.shutdown()

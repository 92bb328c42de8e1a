"""Models laid out as Hugging Face, llama.cpp, LM Studio and Ollama keep them, in a user's home."""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tightfit.model.other_tools import OWN_MODELS_ONLY, ollama

LAYER = "application/vnd.ollama.image."


def write(path: Path, content: bytes | str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@dataclass
class User:
    home: Path

    @property
    def hub_cache(self) -> Path:
        return self.home / ".cache/huggingface/hub"

    @property
    def llama_cache(self) -> Path:
        return (
            self.home / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "llama.cpp"
        )

    @property
    def ollama_folder(self) -> Path:
        return self.home / ".ollama/models"

    def hugging_face(self, repo, files, commit="a" * 40, cache=None, links=True) -> Path:
        folder = (cache or self.hub_cache) / f"models--{repo.replace('/', '--')}"
        write(folder / "refs/main", commit)
        for name, content in files.items():
            path = write(folder / "snapshots" / commit / name, content)
            if links and sys.platform != "win32":
                blob = write(folder / "blobs" / hashlib.sha256(content).hexdigest(), content)
                path.unlink()
                path.symlink_to(Path("../" * (2 + name.count("/")), "blobs", blob.name))
        return folder / "snapshots" / commit

    def llama_cpp(self, repo, files, manifest="manifest={org}={repo}=latest.json") -> None:
        for name, content in files.items():
            flat = write(self.llama_cache / f"{repo}/{name}".replace("/", "_"), content)
            write(flat.with_name(f"{flat.name}.etag"), "etag")
        if manifest:
            org, name = repo.split("/")
            listed = {"ggufFile": {"rfilename": next(iter(files))}}
            write(self.llama_cache / manifest.format(org=org, repo=name), json.dumps(listed))

    def lm_studio(self, repo, files, root=None) -> None:
        for name, content in files.items():
            write((root or self.home / ".lmstudio/models") / repo / name, content)

    def ollama(self, path, folder=None, tree="manifests", **layers) -> Path:
        """`path` is model/tag, or host/namespace/model/tag."""
        path = path if path.count("/") == 3 else f"registry.ollama.ai/library/{path}"
        manifest = json.dumps(self.manifest(folder, **layers))
        return write((folder or self.ollama_folder) / tree / path, manifest)

    def manifest(self, folder=None, **layers) -> dict:
        listed = [
            {"mediaType": LAYER + kind, "digest": self.blob(content, folder), "size": len(content)}
            for kind, content in layers.items()
        ]
        return {"schemaVersion": 2, "config": {"digest": ""}, "layers": listed or None}

    def blob(self, content: bytes, folder=None) -> str:
        digest = hashlib.sha256(content).hexdigest()
        write((folder or self.ollama_folder) / "blobs" / f"sha256-{digest}", content)
        return f"sha256:{digest}"

    def everything(self) -> dict[Path, tuple]:
        """Return all that a write, a new file or a passing lock file would change."""
        statuses = {path: path.lstat() for path in (self.home, *self.home.rglob("*"))}
        return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()}


def new_user(monkeypatch: pytest.MonkeyPatch, folder: Path) -> User:
    """Let tightfit look in other tools' folders, and move all of those under `folder`."""
    user = User(folder / "用户 José")
    user.home.mkdir()
    for variable in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    monkeypatch.delenv(OWN_MODELS_ONLY)
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.setenv("USERPROFILE", str(user.home))
    if sys.platform == "win32":
        monkeypatch.setenv("LLAMA_CACHE", str(user.llama_cache))
    monkeypatch.setenv("OLLAMA_MODELS", str(user.ollama_folder))  # which hides the service's
    monkeypatch.setattr(ollama, "SERVICE_FOLDERS", ())
    monkeypatch.setattr(ollama, "SERVICE_UNITS", folder / "units")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(user.hub_cache))
    return user

"""Ollama's models: a manifest for each name, whose layers are files named by their SHA-256."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tightfit.errors import BadInput
from tightfit.files.progress import Progress
from tightfit.model.local import Say, files_below
from tightfit.model.model import Model
from tightfit.model.other_tools.foreign import ForeignModel
from tightfit.units import MiB

SERVICE_UNITS = Path("/etc/systemd/system")
# Those of its install script, and of the packages for Arch, NixOS and snap.
SERVICE_FOLDERS = (
    *("/usr/share/ollama/.ollama/models", "/var/lib/ollama", "/var/lib/ollama/models"),
    "/var/snap/ollama/common/models",
)
_SETTING = re.compile(
    r'^Environment=.*?(?:(?:"OLLAMA_MODELS=|OLLAMA_MODELS=")([^"]+)|OLLAMA_MODELS=(\S+))', re.M
)
_OWN_HOST = re.compile(r"^(?:registry\.ollama\.ai|ollama\.com)/(?:library/)?", re.I)
_FROM_THE_HUB = re.compile(r"(?:hf|huggingface)\.co/([^/]+/[^/]+):(.+)", re.I)
_LARGEST_MANIFEST = 4 * MiB
_UNUSED = {"template": "template", "system": "system prompt", "params": "parameters"}
_UNUSED |= {"messages": "messages"}


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None
    manifests: list["_Manifest"] = []  # alternatives for each runner, in place of layers
    runner: str = ""
    digest: str = ""  # of an alternative that is a file of its own


@dataclass(frozen=True, kw_only=True)
class _OllamaModel(ForeignModel):
    def open(self, progress: Progress) -> Model:
        model = super().open(progress)
        has_encoder = any(name.startswith(("v.", "a.", "mm.")) for name in model.tensors)
        if has_encoder or model.architecture == "gptoss":
            raise BadInput(
                f"{self.name} is in a form for Ollama's own engine, which llama.cpp does not load. "
                "Name a GGUF repository of this model; most end in -GGUF."
            )
        return model


def models(say: Say) -> Iterator[ForeignModel]:
    for folder in _folders():
        manifests: dict[str, Path] = {}
        for tree in ("manifests", "manifests-v2"):  # the second wins, as in Ollama
            for relative, path in files_below(folder / tree, 4, say).items():
                if relative.count("/") == 3 and os.path.exists(path):  # noqa: PTH110
                    name = ":".join(_OWN_HOST.sub("", relative).rsplit("/", 1))
                    manifests[name.replace("%3A", ":")] = path
        for name, path in sorted(manifests.items()):
            yield _described(name, path, folder / "blobs")


def _folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).absolute()]
    folders = [os.path.expanduser("~/.ollama/models")]  # noqa: PTH111 (which never raises)
    if sys.platform == "linux":
        units = [SERVICE_UNITS / "ollama.service", *SERVICE_UNITS.glob("ollama.service.d/*.conf")]
        for unit in units:
            with suppress(OSError, ValueError):
                folders += map("".join, _SETTING.findall(unit.read_text(encoding="utf-8")))
        folders += SERVICE_FOLDERS
    return list({os.path.realpath(each): Path(each) for each in folders}.values())


def _described(name: str, manifest: Path, blobs: Path) -> ForeignModel:
    model = _OllamaModel(name=name, tool="Ollama", removal=f"run `ollama rm {name}`")
    try:
        layers = _layers(manifest, blobs)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        return replace(model, problem=f"Cannot read {manifest}: {cause}. Pull it again in Ollama.")
    weights, problem = layers.get("model", []), None
    if len(weights) != 1:
        held = f"{len(weights)} GGUF files" if weights else "no GGUF file"
        problem = f"{name} has {held}, so it runs only in Ollama. Name a GGUF repository of it."
    elif adapters := layers.get("adapter"):
        flags = "".join(f' --lora "{path}"' for path in adapters)
        problem = f'{name} is a model with a LoRA. Name both: "{weights[0]}"{flags}'
    unused = ", ".join(words for kind, words in _UNUSED.items() if kind in layers)
    hub = _FROM_THE_HUB.fullmatch(name)
    repo, quant = (hub[1], hub[2].removesuffix("latest")) if hub else ("", "")
    return replace(
        model,
        shards=tuple(weights),
        projector=next(iter(layers.get("projector", ())), None),
        draft=next(iter(layers.get("draft", ())), None),
        repo=repo,
        quant=quant,
        hub_name=f"{quant.removesuffix('.gguf') or 'latest'}.gguf",
        problem=problem,
        remark=unused and f"These parts of its Modelfile are not used: {unused}.",
    )


def _layers(path: Path, blobs: Path) -> dict[str, list[Path]]:
    """Return the files by their kind. Of several alternatives, take the one for llama.cpp."""
    manifest = _read(path)
    for each in sorted(manifest.manifests, key=lambda each: each.runner != "llamacpp"):
        if each.runner != "mlx" and (each.layers or _blob(blobs, each.digest).exists()):
            manifest = each if each.layers else _read(_blob(blobs, each.digest))
            break
    layers: dict[str, list[Path]] = {}
    for layer in manifest.layers or ():
        kind = layer.media_type.removeprefix("application/vnd.ollama.image.")
        layers.setdefault(kind, []).append(_blob(blobs, layer.digest))
    return layers


def _read(path: Path) -> _Manifest:
    if not path.is_file() or path.stat().st_size > _LARGEST_MANIFEST:
        raise ValueError("it is no manifest")
    return msgspec.json.decode(path.read_bytes(), type=_Manifest)


def _blob(blobs: Path, digest: str) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        raise ValueError(f"{digest[:80]!r} is no digest")
    return blobs / digest.replace(":", "-")

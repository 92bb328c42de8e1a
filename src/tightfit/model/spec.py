"""Tell what the MODEL argument names: something on disk, or a repository on the hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.families import model_endings

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPOSITORY = re.compile(
    rf"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>{_NAME}/{_NAME})(?::(?P<quant>.*))?", re.A
)
_NO_REPOSITORY = re.compile(r"--|\.\.|\.git$")
_WEIGHTS_ENDINGS = (".safetensors", ".bin")
_WAYS = (
    "Name a .gguf or .ninfer file, a folder that holds one, or org/repo[:QUANT] on Hugging Face."
)


@dataclass(frozen=True)
class HubSpec:
    repo: str
    quant: str = ""  # empty for the repository's default

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_spec(text: str) -> Path | HubSpec:
    """A path that exists wins over a repository of the same name."""
    if not text.strip():
        raise BadInput(f"MODEL is empty. {_WAYS}")
    try:
        path = Path(text).expanduser()
        exists = path.exists()
    except (OSError, RuntimeError):  # too long or illegal as a path, or an unknown ~user
        path, exists = Path(text), False
    if exists:
        return path
    match = _REPOSITORY.fullmatch(text)
    if match and not _NO_REPOSITORY.search(match["repo"]):
        endings = (*model_endings(), *_WEIGHTS_ENDINGS)
        looks_like_file = match["quant"] is None and text.lower().endswith(endings)
        if not looks_like_file:
            return HubSpec(match["repo"], match["quant"] or "")
    raise BadInput(f"{text} is missing: no such file or folder was found. {_WAYS}")

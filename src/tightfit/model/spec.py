"""Tell what the MODEL argument names: a path, a repository on a hub, or a known model."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from tightfit.errors import BadInput
from tightfit.families import model_endings
from tightfit.home import expand_user

ON_MODELSCOPE = "ms://"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_HOST = r"(?:https?://)?(?:www\.)?"
_ADDRESS = re.compile(
    rf"(?:(?P<hugging_face>{_HOST}(?:hf|huggingface)\.co/)"
    rf"|(?P<modelscope>(?:ms|modelscope)://|{_HOST}modelscope\.cn/(?:(?:api/v1/)?models/)?))?"
    rf"(?P<repo>{_NAME}/{_NAME})(?::(?P<quant>.*)|(?P<page>[/?#].*))?",
    re.A | re.I,
)
# The pages of a repository that name a branch, and perhaps a file or a folder in it.
_BROWSING = re.compile(r"/(?:resolve|blob|tree|file/view)/(?P<branch>[^/]+)/?(?P<path>.*)")
_OVERVIEWS = ("", "/summary", "/files", "/repo")
_NO_NAME = re.compile(r"^[./~]|^[A-Za-z]:/|\\|://")
_NO_REPOSITORY = re.compile(r"--|\.\.|\.git$")
_WEIGHTS_ENDINGS = (".safetensors", ".bin")
_WAYS = (
    "Name a .gguf or .ninfer file, a folder that holds one, org/repo[:QUANT] on Hugging Face, "
    "ms://org/repo[:QUANT] on ModelScope, or a model that `tightfit models` lists."
)


@dataclass(frozen=True)
class HubSpec:
    repo: str  # org/repo, after ON_MODELSCOPE if it is there
    quant: str = ""  # or a file's name; empty for the repository's default

    @property
    def is_on_modelscope(self) -> bool:
        return self.repo.startswith(ON_MODELSCOPE)

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_spec(text: str) -> Path | HubSpec | str:
    """Return the path if it exists, else the repository, else the text as a name to look up."""
    if source := existing_path(text) or hub_spec(text):
        return source
    is_file = text.lower().endswith((*model_endings(), *_WEIGHTS_ENDINGS)) and ":" not in text
    if is_file or not text.strip() or _NO_NAME.search(text):  # a mistyped path finds no other model
        raise missing(text)
    return text


def missing(text: str) -> BadInput:
    if not text.strip():
        return BadInput(f"MODEL is empty. {_WAYS}")
    if re.match(rf"{_HOST}modelscope\.ai/", text, re.I):
        return BadInput(
            f"{text} is on ModelScope's international site. Set MODELSCOPE_ENDPOINT to "
            "https://www.modelscope.ai, and name it as ms://org/repo[:QUANT]."
        )
    return BadInput(f"{text} is missing: no such file or folder was found. {_WAYS}")


def existing_path(text: str) -> Path | None:
    try:
        path = expand_user(text)
        return path if text.strip() and path.exists() else None
    except OSError:  # too long or illegal as a path
        return None


def hub_spec(text: str) -> HubSpec | None:
    """Read `org/repo[:QUANT]`, or the address of a repository's page or of one of its files."""
    match = _ADDRESS.fullmatch(text)
    if not match or _NO_REPOSITORY.search(match["repo"]):
        return None
    repo = (ON_MODELSCOPE if match["modelscope"] else "") + match["repo"]
    if match["page"]:
        is_address = match["modelscope"] or match["hugging_face"]
        return _page_spec(text, HubSpec(repo), match["page"]) if is_address else None
    endings = (*model_endings(), *_WEIGHTS_ENDINGS)
    looks_like_file = match["quant"] is None and text.lower().endswith(endings)
    return None if looks_like_file else HubSpec(repo, match["quant"] or "")


def _page_spec(text: str, whole: HubSpec, page: str) -> HubSpec:
    route, _, query = page.partition("#")[0].partition("?")
    route, fields = unquote(route).rstrip("/"), dict(parse_qsl(query))
    usual = "master" if whole.is_on_modelscope else "main"
    if browsing := _BROWSING.fullmatch(route):
        branch, path = browsing["branch"], browsing["path"]
    elif route in _OVERVIEWS:
        branch = fields.get("Revision", usual)
        path = fields.get("FilePath") or fields.get("show_file_info", "")
    elif route.lower().endswith(model_endings()):
        branch, path = usual, route[1:]
    else:
        raise BadInput(f"{text} is no page of a model or of its files. Write {whole}[:QUANT].")
    if branch != usual:
        raise BadInput(
            f"{text} names the revision {branch}, and tightfit fetches only {usual}. "
            f"Write {whole}[:QUANT] for that, or download the file yourself and name its path."
        )
    if route.startswith("/tree/"):  # publishers name a folder after the quantisation in it
        return HubSpec(whole.repo, path.rpartition("/")[2])
    return HubSpec(whole.repo, path) if path.lower().endswith(model_endings()) else whole

"""Files from Hugging Face, as its own library, llama.cpp and LM Studio lay them out."""

import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import platformdirs

from tightfit.model.choose import first_offer
from tightfit.model.local import Say, entries_of, files_below
from tightfit.model.other_tools.foreign import ForeignModel

_DEPTH = 4  # of folders within a repository
# Until 2026 llama.cpp joined org, repo and file with "_", which all three may hold themselves.
_MANIFEST = re.compile(r"manifest=(?P<org>[^=]+(?==.*=)|[^_=]+)[=_](?P<repo>[^=]+)=[^=]*\.json")
_FLAT_NAME = re.compile(r"(?P<org>[^_]+)_(?P<repo>.+?-gguf)_.+", re.I)


def of_hugging_face(say: Say) -> Iterator[ForeignModel]:
    """Yield what is in the hub's cache, which current builds of llama.cpp fill too."""
    yield from _snapshots(_hub_cache(), "Hugging Face", say)


def of_llama_cpp(say: Say) -> Iterator[ForeignModel]:
    """Yield what is in its own folder: flat files, or with LLAMA_CACHE the hub's layout."""
    usual = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    if sys.platform == "darwin":  # where llama.cpp ignores XDG_CACHE_HOME
        usual = Path("~/Library/Caches/llama.cpp").expanduser()
    folder = Path(os.environ.get("LLAMA_CACHE") or usual).absolute()
    if folder != _hub_cache():
        yield from _snapshots(folder, "llama.cpp", say)
    files = files_below(folder, 1, say)
    listed = {"{org}/{repo}".format_map(m) for m in map(_MANIFEST.fullmatch, files) if m}
    by_repo: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, path in files.items():
        guessed = ["{org}/{repo}".format_map(m)] if (m := _FLAT_NAME.fullmatch(name)) else []
        fitting = [repo for repo in listed if name.startswith(f"{repo.replace('/', '_')}_")]
        repo = max(fitting or guessed, key=len, default="")
        by_repo[repo][name[len(repo) + 1 :] if repo else name] = path
    for repo, its_files in by_repo.items():
        for model in _models(repo, its_files, "llama.cpp", ""):
            yield replace(model, removal=f"delete {', '.join(map(str, model.shards))}")


def of_lm_studio(say: Say) -> Iterator[ForeignModel]:
    """Yield what is in its folders publisher/model. A model alone in one is named after it."""
    for root in _lm_studio_folders():
        for publisher in entries_of(root, say):
            for folder in entries_of(publisher, say):
                repo, files = f"{publisher.name}/{folder.name}", files_below(folder, _DEPTH, say)
                models = list(_models(repo, files, "LM Studio", "delete it under My Models there"))
                yield from [replace(models[0], name=repo)] if len(models) == 1 else models


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).absolute()


def _snapshots(cache: Path, tool: str, say: Say) -> Iterator[ForeignModel]:
    """Yield each repository's models, each from the main branch or else its newest snapshot.

    `scan_cache_dir` would leave out a whole repository for one broken link, or for a branch
    whose download was interrupted, and would walk through all data sets.
    """
    for folder in entries_of(cache, say):
        if not folder.name.startswith("models--"):
            continue
        repo, main = folder.name.removeprefix("models--").replace("--", "/"), ""
        with suppress(OSError, ValueError):
            main = (folder / "refs" / "main").read_text(encoding="ascii").strip()
        files: dict[str, Path] = {}
        snapshots = entries_of(folder / "snapshots", say)
        for snapshot in sorted(snapshots, key=lambda path: (path.name == main, _modified(path))):
            files |= files_below(snapshot, _DEPTH, say)
        where = "" if cache == _hub_cache() else f' --cache-dir "{cache}"'
        removal = f"run `hf cache rm model/{repo}{where}`, which removes all of that repository"
        yield from _models(repo, files, tool, removal)


def _models(
    repo: str, files: Mapping[str, Path], tool: str, removal: str
) -> Iterator[ForeignModel]:
    """Sort a repository's files into models. With no `repo`, the files are unrelated."""
    offer = first_offer(files)
    for model in offer.models:
        quant, projector = offer.selector(model), offer.projector(model, related=bool(repo))
        drafts = offer.drafts(model.name, related=bool(repo))
        yield ForeignModel(
            name=f"{repo}:{quant}" if repo else model.name,
            tool=tool,
            shards=tuple(files[name] for name in model.files),
            projector=files[projector.files[0]] if projector else None,
            draft=files[drafts[0]] if drafts else None,
            repo=repo,
            quant=quant,
            removal=removal,
            hub_name=model.files[0],
        )


def _lm_studio_folders() -> list[Path]:
    homes, folders = [], []
    with suppress(RuntimeError):  # a user without a home
        user = Path.home()
        homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
        with suppress(OSError, ValueError):
            pointed = (user / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip()
            homes = [Path(pointed)] if pointed else homes
    for home in homes:
        with suppress(OSError, ValueError, KeyError, TypeError):
            folders.append(
                Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
            )
        folders.append(home / "models")
    return list({os.path.realpath(each): each for each in folders if each.is_absolute()}.values())


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0

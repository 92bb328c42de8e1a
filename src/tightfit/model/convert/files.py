"""The files of a checkpoint, and what to tell the user when they are of no use."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

from tightfit.errors import BadInput

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = {CONFIG, TOKENIZER, TOKENIZER_CONFIG, "chat_template.jinja", "chat_template.json"}
_OTHER_WEIGHTS = ("consolidated", "adapter")  # a copy for another runtime; a LoRA


def source_files(names: Iterable[str]) -> list[str]:
    """Which of a repository's files the conversion needs."""
    names = set(names)
    needed = {
        name
        for name in names
        if name in _DESCRIPTIONS or Path(name).parent == Path("additional_chat_templates")
    }
    if WEIGHTS in names:
        needed.add(WEIGHTS)
    elif SHARD_INDEX in names:
        needed.add(SHARD_INDEX)
        needed.update(
            name
            for name in names
            if name.endswith(".safetensors")
            and "/" not in name
            and not name.startswith(_OTHER_WEIGHTS)
        )
    return sorted(needed)


def unconvertible(source: str, reason: str) -> BadInput:
    name = quote_plus(Path(source).name, errors="replace")
    return BadInput(
        f"Cannot convert {source}: {reason}. Name a GGUF repository of this model instead; "
        f"https://huggingface.co/models?search={name}+GGUF lists them."
    )


def damaged(path: Path | str, detail: str) -> BadInput:
    return BadInput(f"{path} is damaged: {detail}. Download it again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for a failed read, or for content that lacks the expected structure."""
    try:
        yield
    except FileNotFoundError as error:
        raise BadInput(f"{path} is missing. Download it into that folder.") from error
    except OSError as error:
        raise BadInput(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON in UTF-8 ({error})") from error
    except KeyError as error:
        raise damaged(path, f"it lacks the entry {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise damaged(path, f"an entry has the wrong form ({error})") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content

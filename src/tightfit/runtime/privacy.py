"""Take out of a text what would tell a forum who its writer is."""

import getpass
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tightfit.home import home

# Folders may have spaces in their names, as a Windows user's does.
_FOLDERS = re.compile(
    r"""(?<![\w/.:])(?:[A-Za-z]:|~|\\)?[\\/]+(?:[^\s\\/'":](?:[^\\/'":\n]*[^\s\\/'":])?[\\/]+)+"""
)
_ADDRESS = re.compile(r"\b[a-z]+://\S+|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?", re.I)
_SHORTEST_NAME = 3


def anonymous(text: str, secrets: Iterable[str] = ()) -> str:
    """Paths keep their last part. `secrets` are further words to hide, such as hosts and keys."""
    for secret in filter(None, secrets):
        text = text.replace(secret, "…")
    text = _ADDRESS.sub("…", text)
    with suppress(RuntimeError):
        for folder in (home(), Path.home()):
            text = re.sub(rf"{re.escape(str(folder))}(?![\w-])", "~", text)
    text = _FOLDERS.sub("", text)
    with suppress(OSError, KeyError, ImportError):
        if len(user := getpass.getuser()) >= _SHORTEST_NAME:
            text = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "…", text, flags=re.I)
    return text

"""Where tightfit keeps its files, and what `~` means in a path."""

import os
import sys
from pathlib import Path

import platformdirs


def home() -> Path:
    """`TIGHTFIT_HOME`, or the platform's data folder for this user. It may not exist yet."""
    if chosen := os.environ.get("TIGHTFIT_HOME"):
        return expand_user(chosen).absolute()
    return platformdirs.user_data_path("tightfit", appauthor=False)


def expand_user(path: str | Path) -> Path:
    """Expand a leading `~`, but not in a file's own name, such as `~draft.txt`."""
    # Path.expanduser raises for an unknown user, and Windows takes any name for a user's.
    if sys.platform == "win32" and Path(path).parts[:1] != ("~",):
        return Path(path)
    return Path(os.path.expanduser(path))  # noqa: PTH111

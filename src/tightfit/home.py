"""Where tightfit keeps its files."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """`TIGHTFIT_HOME`, or the platform's data folder for this user. It may not exist yet."""
    if chosen := os.environ.get("TIGHTFIT_HOME"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_data_path("tightfit", appauthor=False)

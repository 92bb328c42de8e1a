"""The memory cap of WSL2, which is set on the Windows side."""

import re
from contextlib import suppress
from pathlib import Path

from tightfit.errors import BadInput
from tightfit.text import read_text

_MEMORY = re.compile(r"^\[wsl2\][^[]*?^[ \t]*memory[ \t]*=[ \t]*(\w+)", re.I | re.M)


def configured_memory(users: Path = Path("/mnt/c/Users")) -> str | None:
    """As a .wslconfig writes it. Without one, WSL2 gets half of the computer's RAM."""
    with suppress(OSError):
        for user in sorted(users.iterdir()):
            with suppress(BadInput):  # another user's, or none
                if match := _MEMORY.search(read_text(user / ".wslconfig")):
                    return match[1]
    return None

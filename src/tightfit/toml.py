"""Read a TOML file that a user wrote."""

import tomllib
from pathlib import Path
from typing import Any

from tightfit.errors import BadInput
from tightfit.text import read_text

# The parser's memory grows with the square of the parts of a dotted key.
_LONGEST, _MOST_DOTS = 131_072, 500


def read_toml(path: Path, hint: str) -> dict[str, Any]:
    """Return a file's tables. `hint` says how to write it, if it is not valid."""
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # from text copied off a web page
    if len(text) > _LONGEST:
        raise BadInput(f"{path} has more than {_LONGEST:,} characters. Check the path.")
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MOST_DOTS:
            raise BadInput(f"{path} has more than {_MOST_DOTS} dots in line {number}. {hint}")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        mistake = str(error)[-200:]
    except RecursionError:
        mistake = "its brackets are nested too deeply"
    except ValueError:
        mistake = "a number has too many digits"
    raise BadInput(f"{path} is not valid TOML: {mistake}. {hint}")

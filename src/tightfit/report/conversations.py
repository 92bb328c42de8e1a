"""The list of saved conversations."""

import time
from collections.abc import Iterator
from typing import Any

from tightfit.units import format_size


def conversation_lines(listing: dict[str, Any]) -> Iterator[str]:
    if not listing["saved"]:
        yield f"No conversations are saved in {listing['folder']}."
        return
    width = max(len("Model"), *(len(each["model"]) for each in listing["saved"]))
    yield f"{'ID':<14}{'Last used':<16}{'Tokens':>9}{'Size':>13}  {'Model':<{width}}  Last said"
    for each in listing["saved"]:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each["used"]))
        size = format_size(each["bytes"]) if each["has_state"] else "tokens only"
        yield (
            f"{each['id']:<14}{used:<16}{each['length']:>9,}{size:>13}  "
            f"{each['model']:<{width}}  {each['title'][:50]}"
        ).rstrip()
    yield f"{format_size(listing['bytes'])} in {listing['folder']}"

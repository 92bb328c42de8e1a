"""Sizes, token counts and times, as people type and read them. Sizes are binary."""

import re
from decimal import Decimal

from tightfit.errors import BadInput

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b?)|b?)", re.I | re.A)
_TOKENS = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,15}(?:\.\d+)?)\s*([km]?)", re.I | re.A)
# A lower-case b after a capital would be bits.
_BANDWIDTH = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([KMGT](?!b)|[kmgt])(i?)[Bb](?:/[Ss]|ps)", re.A)
_DURATION = re.compile(
    r"(\d{1,9}(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?)?", re.I | re.A
)
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_SCALES = {"": 1, "k": KiB, "m": MiB, "g": GiB, "t": TiB}
_MOST_TOKENS = 2**31 - 256  # the engine counts tokens in 32 bits, padded to 256


def parse_size(text: str) -> int:
    """Bytes in `6G`, `1.5GiB`, `512 MB` or a plain byte count."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{text!r} is not a size. Write it like 6G, 1.5G or 512M.")
    size = int(Decimal(match[1]) * _SCALES[(match[2] or "").lower()])
    if size == 0:
        raise BadInput(f"A size of {text!r} holds nothing. Write it like 6G, 1.5G or 512M.")
    if size < MiB and not match[2]:
        raise BadInput(f"{text!r} would mean {size:,} bytes. Add a unit, as in {match[1]}G.")
    return size


def parse_tokens(text: str) -> int:
    """Tokens in `100k` (k is 1,024), `4096` or `200,000`."""
    if match := _TOKENS.fullmatch(text.strip()):
        count = Decimal(re.sub("[,_]", "", match[1])) * _SCALES[match[2].lower()]
        if count <= _MOST_TOKENS and (match[2] or "." not in match[1]):
            return int(count)
    raise BadInput(f"{text!r} is not a usable number of tokens. Write it like 100k or 4096.")


def parse_bandwidth(text: str) -> float:
    """Bytes per second in `192GB/s`. Makers quote these in decimal units; `GiB/s` is binary."""
    match = _BANDWIDTH.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise BadInput(f"{text!r} is not a bandwidth. Write it like 192GB/s or 550MB/s.")
    power = "kmgt".index(match[2].lower()) + 1
    return float(match[1]) * float((1024 if match[3] else 1000) ** power)


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `10m`, `1.5h` or a plain number of seconds."""
    match = _DURATION.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise BadInput(f"{text!r} is not a length of time. Write it like 90s, 10m or 2h.")
    return float(match[1]) * _SECONDS[(match[2] or "s")[0].lower()]


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def format_size(size: float) -> str:
    if size >= GiB:
        return f"{size / GiB:,.2f} GiB"
    if size >= MiB:
        return f"{size / MiB:,.{0 if size >= 10 * MiB else 1}f} MiB"
    return f"{size / KiB:,.0f} KiB" if size >= KiB else f"{size:,.0f} bytes"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step

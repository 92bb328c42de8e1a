"""Checked numbers from a JSON object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tightfit.model.convert.files import damaged

_MOST = 2**31 - 1  # GGUF stores these counts in 32 bits
_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class Fields:
    values: Mapping[str, Any]
    origin: str

    def count(self, key: str, default: int | None = None, most: int = _MOST) -> int:
        value = self._value(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise damaged(self.origin, f"{key} is {value!r}, not a count from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 < value < _LARGEST_FLOAT32:
            raise damaged(self.origin, f"{key} is {value!r}, not a positive number")
        return float(value)

    def _value(self, key: str, default: float | None) -> Any:
        if (value := self.values.get(key)) is not None:
            return value
        if default is None:
            raise damaged(self.origin, f"it lacks the entry {key!r}")
        return default

"""The trials of a run that has not finished, so that the same command can go on from there."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict

import msgspec

from tightfit.cache_file import CacheFile
from tightfit.tune.trial import TrialOutcome
from tightfit.tune.trial_size import TrialSize

FORMAT = 1
_KEPT_SECONDS = 24 * 3600  # after which the machine is too likely to be in another state


class Journal:
    def __init__(self, subject: object) -> None:
        self._file = CacheFile("tuning", subject, FORMAT)
        self._given: Counter[str] = Counter()
        self.trial_size: TrialSize | None = None
        self._outcomes: dict[str, list[TrialOutcome]] = {}
        with suppress(KeyError, TypeError, ValueError):
            stored = self._file.read()
            if time.time() - stored["time"] < _KEPT_SECONDS:
                outcomes = msgspec.convert(stored["outcomes"], dict[str, list[TrialOutcome]])
                self.trial_size, self._outcomes = (
                    msgspec.convert(stored["pace"], TrialSize),
                    outcomes,
                )

    def __len__(self) -> int:
        return sum(map(len, self._outcomes.values()))

    def replay(self, key: str) -> TrialOutcome | None:
        """Each stored outcome is given once."""
        if self._given[key] == len(outcomes := self._outcomes.get(key, [])):
            return None
        self._given[key] += 1
        return outcomes[self._given[key] - 1]

    def add(self, key: str, outcome: TrialOutcome) -> None:
        assert self.trial_size
        self._outcomes.setdefault(key, []).append(outcome)
        self._given[key] += 1
        outcomes = {key: list(map(asdict, each)) for key, each in self._outcomes.items()}
        self._file.write(
            {"time": time.time(), "pace": asdict(self.trial_size), "outcomes": outcomes}
        )

    def clear(self) -> None:
        self._file.remove()
        self.trial_size, self._outcomes = None, {}

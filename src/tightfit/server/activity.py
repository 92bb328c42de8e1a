"""What the server is doing and has done, for the page, the metrics and the terminal."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any

from tightfit.server.metrics import Metrics
from tightfit.server.refusal import Refusal, refusal_for
from tightfit.units import format_duration

_RECENT = 50
_QUIET_SECONDS = 5  # before a prompt's progress is worth a line, and between lines
_REPEAT_SECONDS = 600
_MOST_KINDS = 200  # of warnings that are given once


@dataclass
class RequestRecord:
    """One request. Its public fields are those of the status."""

    id: int
    route: str
    model: str
    title: str
    _say: Callable[[str], None]
    started: float = field(default_factory=time.time)
    # waiting, restoring, reading, answering; then done, failed or cancelled
    state: str = "waiting"
    error: str | None = None
    restored: bool = False
    prompt_tokens: int | None = None
    prompt_tokens_read: int | None = None
    seconds_left: float | None = None  # of the prompt
    reused_tokens: int | None = None
    first_token_seconds: float | None = None
    prefill_tps: float | None = None
    decode_tps: float | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    draft_acceptance: float | None = None
    timings: dict[str, Any] = field(default_factory=dict)  # the engine's own
    _arrived: float = field(default_factory=time.monotonic)
    _said: float = field(default_factory=time.monotonic)
    _sent: float = 0.0
    _beside: set[str] = field(default_factory=set)  # the models of the requests that it overlapped
    _first_position: tuple[int, float] | None = None

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name[0] != "_"}

    def note_sent(self) -> None:
        self.state, self._sent = "reading", time.monotonic()

    def ran_alone(self, slots: int) -> bool:
        """With one slot, the model's other requests only waited."""
        return self._beside <= ({self.model} if slots == 1 else set())

    def overlap(self, other: "RequestRecord") -> None:
        self._beside.add(other.model)
        other._beside.add(self.model)

    def note_position(self, position: int | None, reused: int | None) -> None:
        """The engine tells it once for each batch, and the first few may pass unseen."""
        if self.state != "reading" or position is None or not self.prompt_tokens:
            return
        now, position = time.monotonic(), min(position, self.prompt_tokens)
        if self._first_position is None:
            self._first_position, self.reused_tokens = (position, now), reused
        first, since = self._first_position
        if position != self.prompt_tokens_read and position > first:
            self.prefill_tps = (position - first) / (now - since)
            self.seconds_left = (self.prompt_tokens - position) / self.prefill_tps
        is_news = position != self.prompt_tokens_read or self._said <= since
        self.prompt_tokens_read = position
        if is_news and now - max(self._said, since) >= _QUIET_SECONDS:
            self._said = now
            self._say(self._progress(position, self.prompt_tokens))

    def note_answer(self, timings: dict[str, Any], reasoning_tokens: int | None) -> None:
        now = time.monotonic()
        self.state, self.seconds_left, self.reasoning_tokens = "answering", None, reasoning_tokens
        if self.first_token_seconds is None:
            # A whole answer arrives at once, after all of its tokens.
            first = max(now - timings.get("predicted_ms", 0) / 1000, self._sent)
            self.first_token_seconds = first - self._arrived
        if not timings:
            return
        self.timings, self.reused_tokens = timings, timings["cache_n"]
        self.prompt_tokens = self.prompt_tokens_read = timings["cache_n"] + timings["prompt_n"]
        self.prefill_tps, self.output_tokens = timings["prompt_per_second"], timings["predicted_n"]
        if timings["predicted_n"] > 1 and timings["predicted_ms"] > 0:
            self.decode_tps = 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
        if drafted := timings.get("draft_n"):
            self.draft_acceptance = timings["draft_n_accepted"] / drafted

    def _progress(self, position: int, total: int) -> str:
        line = f"Request {self.id}: read {position:,} of {total:,} prompt tokens"
        if self.prefill_tps and self.seconds_left is not None:
            left = format_duration(self.seconds_left)
            return f"{line}, {self.prefill_tps:,.0f} a second, about {left} left"
        return line


def _is_news(message: str, earlier: deque[tuple[float, str]]) -> bool:
    """Add it to the earlier ones, unless it is among the recent."""
    now = time.time()
    if any(text == message and now - at < _REPEAT_SECONDS for at, text in earlier):
        return False
    earlier.append((now, message))
    return True


class Activity:
    def __init__(self) -> None:
        self.metrics = Metrics()
        self.open: dict[int, RequestRecord] = {}
        self.ended: deque[RequestRecord] = deque(maxlen=_RECENT)
        self.warnings: deque[tuple[float, str]] = deque(maxlen=10)
        # Another thread prints these, since a terminal can block, as Windows's does on a click.
        self.unprinted: deque[str] = deque(maxlen=1000)
        self._ids = count(1)
        self._polled: deque[tuple[float, str]] = deque(maxlen=100)
        self._given: set[str] = set()

    def say(self, message: str) -> None:
        self.unprinted.append(message)

    def warn(self, message: str) -> None:
        if _is_news(message, self.warnings):
            self.say(message)

    def warn_once(self, message: str) -> None:
        """Warn of something that an agent sends again with every turn."""
        if message not in self._given and len(self._given) < _MOST_KINDS:
            self._given.add(message)
            self.warn(message)

    def note_failure(self, method: str, path: str, refusal: Refusal) -> None:
        """Print one line. A page that polls would repeat its own every second."""
        words = f"{method} {path[:100]} failed with {refusal.status}. {refusal.cause[:500]}"
        line = "".join(each if each.isprintable() else " " for each in words)
        if method == "POST" or _is_news(line, self._polled):
            self.say(line)

    @contextmanager
    def request(self, route: str, model: str, title: str) -> Iterator[RequestRecord]:
        entry = RequestRecord(next(self._ids), route, model, title, self.say)
        for other in self.open.values():
            entry.overlap(other)
        self.open[entry.id] = entry
        outcome = "cancelled"
        try:
            yield entry
            outcome = "done"
        except Exception as error:
            outcome, entry.error = "failed", refusal_for(error).message
            raise
        finally:
            entry.state, entry.seconds_left = outcome, None
            self.ended.appendleft(self.open.pop(entry.id))
            self.metrics.count(entry.as_json())

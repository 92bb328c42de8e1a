"""NInfer's request log, which has the timings that its answers lack."""

import json
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tightfit import file_ops
from tightfit.errors import EngineError

Timings = dict[str, Any]
_POLL_SECONDS = 0.005
_MOST_UNCLAIMED = 1024


class RequestLog:
    """Each finished request is handed out once. Failed and cancelled ones are passed over."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tightfit-")) / "requests.jsonl"
        self._finished: deque[Timings] = deque(maxlen=_MOST_UNCLAIMED)
        self._position, self._lock = 0, threading.Lock()

    def close(self) -> None:
        file_ops.discard_folder(self.path.parent)

    def next_timings(self, timeout: float) -> Timings:
        """Of the next finished request, under llama.cpp's names. It blocks."""
        if found := self._claim(lambda: next(iter(self._finished), None), timeout):
            return found
        raise EngineError(
            f"NInfer logged no finished request in {timeout:g} seconds. "
            "Run again with --verbose for its log."
        )

    def timings_of(self, prompt: int, completion: int, timeout: float) -> Timings | None:
        """By its counts of tokens: an answer has no id of the log's, and requests can overlap."""

        def matches(timings: Timings) -> bool:
            counts = timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]
            return counts == (prompt, completion)

        return self._claim(lambda: next(filter(matches, reversed(self._finished)), None), timeout)

    def _claim(self, find: Callable[[], Timings | None], timeout: float) -> Timings | None:
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                self._read_on()
                if found := find():
                    self._finished.remove(found)
                    return found
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)

    def _read_on(self) -> None:
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if not line.endswith(b"\n"):  # the engine is still writing it
                    return
                self._position += len(line)
                with suppress(ValueError, KeyError, TypeError):
                    event = json.loads(line)
                    if event["event"] == "request_done" and not _was_cancelled(event):
                        self._finished.append(_timings(event))


def timings_from(
    reused: int, computed: int, prefill_seconds: float, generated: int, decode_seconds: float
) -> Timings:
    """The prefill yields the first token, so decoding spans one less, as in llama.cpp."""
    return {
        "cache_n": reused,
        "prompt_n": computed,
        "prompt_ms": 1000 * prefill_seconds,
        "prompt_per_second": computed / prefill_seconds if prefill_seconds else 0,
        "predicted_n": generated,
        "predicted_ms": 1000 * decode_seconds,
        "predicted_per_second": max(generated - 1, 0) / decode_seconds if decode_seconds else 0,
    }


def _was_cancelled(event: dict[str, Any]) -> bool:
    return bool(event["result"]["finish_reason"] == "cancelled")


def _timings(event: dict[str, Any]) -> Timings:
    result, seconds, drafts = event["result"], event["timings_seconds"], event["speculative"]
    computed, generated = result["computed_prefill_tokens"], result["completion_tokens"]
    reused = result["prompt_tokens"] - computed
    return timings_from(reused, computed, seconds["prefill"], generated, seconds["decode"]) | {
        "draft_n": drafts["drafted_tokens"],
        "draft_n_accepted": drafts["accepted_tokens"],
        "reasoning_n": result["reasoning_tokens"],
    }

"""The state of a partly filled context, so that the next deep trial need not compute it again."""

import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import httpx2
import msgspec

from tightfit import file_ops
from tightfit.cache_file import CacheFile
from tightfit.conversations.costs import state_size
from tightfit.conversations.origin import model_fingerprint
from tightfit.conversations.state_file import checksum
from tightfit.home import home
from tightfit.measure import corpus
from tightfit.model.shape import shape_of
from tightfit.runtime.launch import Running
from tightfit.tune.trial import Point

FORMAT = 1
_NAME = "fill.state"


def state_folder() -> Path:
    return home() / "tuning"


class SavedFill:
    """There is one at a time, for whichever model was tuned last."""

    def __init__(self, running: Running, http: httpx2.Client) -> None:
        self._running, self._http, self._path = running, http, state_folder() / _NAME
        context = running.plan.settings.context
        model = model_fingerprint(running.model, running.engine.files.digest)
        subject = model, running.origin, context, corpus.NAME
        self._subject, self._file = repr(subject), _file()

    def restore(self, shallow_tps: float) -> list[Point]:
        """The prompt speeds that led there, as these settings would have had them; or none."""
        with suppress(OSError, KeyError, TypeError, ValueError):
            stored = self._file.read()
            if stored["subject"] == self._subject and stored["checksum"] == checksum(self._path):
                shares = msgspec.convert(stored["curve"], list[Point])
                curve = [Point(each.depth, each.prefill_tps * shallow_tps) for each in shares]
                self._ask("erase")  # the draft model's cache too
                return curve if self._ask("restore") else []
        return []

    def save(self, curve: list[Point], shallow_tps: float) -> None:
        shape, settings = shape_of(self._running.model), self._running.plan.settings
        with suppress(OSError):
            self.forget()
            room = shutil.disk_usage(self._path.parent).free
            if room > 2 * state_size(shape, settings, curve[-1].depth) and self._ask("save"):
                digest = checksum(self._path)
                points = [asdict(Point(p.depth, p.prefill_tps / shallow_tps)) for p in curve]
                self._file.write({"subject": self._subject, "checksum": digest, "curve": points})

    @staticmethod
    def forget() -> None:
        _file().remove()
        file_ops.discard(state_folder() / _NAME)

    def _ask(self, action: str) -> bool:
        try:
            return self._http.post(f"/slots/0?action={action}", json={"filename": _NAME}).is_success
        except httpx2.TransportError as error:
            raise self._running.engine.failure() from error


def _file() -> CacheFile:
    return CacheFile(state_folder().name, _NAME, FORMAT)

"""Remember which experts a model used, so that its next start can load them before they are due."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import add

from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.native.counters import LayerUses
from tightfit.native.job import HotExpert, Job
from tightfit.native.weights import PagedLayer
from tightfit.stash import Stash

FORMAT = 1
# Earlier runs count for no more tokens than this, so that a change of habits comes through.
_REMEMBERED_TOKENS = 20_000
_SAVE_SECONDS = 300


class HotSet:
    def __init__(self, model: Model) -> None:
        self._stash = Stash("hot-sets", model.identity, FORMAT)
        self._experts_used = max(shape_of(model).experts_used, 1)
        self._earlier: dict[int, list[float]] = {}
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            stored = self._stash.read()["uses"].items()
            self._earlier = {int(block): self._faded(uses) for block, uses in stored}

    def hottest_first(self, layers: Sequence[PagedLayer]) -> list[HotExpert]:
        hot = []
        for index, layer in enumerate(layers):
            uses = self._earlier_uses(layer.block, layer.experts)
            tokens = sum(uses) / self._experts_used
            shares = ((expert, round(1e6 * n / tokens)) for expert, n in enumerate(uses) if n)
            hot += [HotExpert(index, expert, share) for expert, share in shares if share]
        return sorted(hot, key=lambda each: -each.per_million_tokens)

    @contextmanager
    def kept_up_to_date(self, job: Job) -> Iterator[None]:
        """Saved now and then too, since a server often ends with its terminal."""
        ended = threading.Event()

        def save_until_ended() -> None:
            saved: list[LayerUses] = []
            while not ended.wait(_SAVE_SECONDS):
                if (layers := job.read().layers) != saved:
                    self.save(saved := layers)

        saver = threading.Thread(target=save_until_ended, name="hot set", daemon=True)
        saver.start()
        try:
            yield
        finally:
            ended.set()
            saver.join()
            self.save(job.read().layers)

    def save(self, layers: Sequence[LayerUses]) -> None:
        used = {
            each.layer: list(map(add, self._earlier_uses(each.layer, len(each.uses)), each.uses))
            for each in layers
            if any(each.uses)
        }
        if used:
            self._stash.write({"uses": self._earlier | used})

    def _earlier_uses(self, block: int, experts: int) -> list[float]:
        uses = self._earlier.get(block, [])
        return uses if len(uses) == experts else [0] * experts

    def _faded(self, uses: list[float]) -> list[float]:
        if not all(0 <= count < 2**63 for count in uses):
            raise ValueError("not a count")
        kept = min(_REMEMBERED_TOKENS * self._experts_used / (sum(uses) or 1), 1)
        return [round(count * kept, 2) for count in uses]

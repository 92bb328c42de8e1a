"""Put an engine that we started at any depth in seconds, with a stretched state."""

from functools import cached_property
from itertools import islice
from pathlib import Path

from tightfit.errors import EngineError
from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.sample import Sample
from tightfit.measure.scratch import Scratch
from tightfit.measure.stretch import CannotStretch, stretch
from tightfit.measure.target import Refused
from tightfit.model.shape import shape_of
from tightfit.runtime.launch import Running

# At a short prompt's speed. Prompts slow down with depth, so the real time is minutes.
_LONGEST_FILL_SECONDS = 60
_SEED = 3000  # of no other text, so that a real fill never finds stretched tokens cached
_SLOT = 0
_BEYOND_THE_WINDOW = 32


def takes_minutes(depth: int, prefill_tps: float) -> bool:
    """Says whether really filling that depth would, from the speed of a short prompt."""
    return depth > _LONGEST_FILL_SECONDS * prefill_tps


class Stretcher:
    """Call `save_short`, `try_out` and `write` in turn, then `restore` before each `complete`.

    All but `write` wait for the engine. Each raises CannotStretch where a real fill is needed.
    """

    def __init__(self, running: Running, runner: WorkloadRunner, scratch: Scratch | None) -> None:
        self._runner, self._target, self._scratch = runner, runner.target, scratch
        self._settings, self._model = running.plan.settings, running.model
        self._short: list[int] = []
        self._tokens: list[int] = []

    @property
    def drafts(self) -> bool:
        """Whether answers are drafted. On a repeated text, their speed then says nothing."""
        return self._settings.spec_type != "none"

    @property
    def least_depth(self) -> int:
        """The engine reuses no restored state that lies within a sliding window."""
        return self._window + _BEYOND_THE_WINDOW

    def save_short(self, length: int) -> Sample:
        """Has the engine read the prompt that is to be repeated, and saves its state."""
        path = self._files.short
        self._short = [*islice(self._runner.tokens(_SEED), length)]
        sample = self._target.complete(self._short, 0, 0, reuse=False, slot=_SLOT)
        self._ask("save", path)
        return sample

    def try_out(self) -> None:
        """Tries a small stretch, since an engine that does not reuse it computes all its tokens."""
        self.write(self.least_depth)
        try:
            self.restore()
            self.complete(self._short[:1], 0, 0)
        except EngineError as error:
            cause = str(error).splitlines()[0]
            raise CannotStretch(f"The engine failed on a stretched state: {cause}") from error

    def write(self, depth: int) -> None:
        """Stretches the saved state to that depth."""
        if depth != len(self._tokens):
            self._tokens = []
            self._tokens = stretch(self._files.short, self._files.deep, depth, self._window)

    def restore(self) -> None:
        """Gives the engine the stretched state, in place of all that it holds."""
        for slot in range(self._settings.slots):  # they may share one cache
            self._ask("erase", slot=slot)  # the draft model's cache too
        self._ask("restore", self._files.deep)

    def complete(self, more: list[int], generate: int, seed: int) -> Sample:
        """Sends the stretched tokens and `more`, which must have at least one."""
        sample = self._target.complete(self._tokens + more, generate, seed, reuse=True, slot=_SLOT)
        if sample.prompt_tokens > len(more):
            raise CannotStretch("The engine computed the stretched state's tokens again.")
        return sample

    @cached_property
    def _window(self) -> int:
        return max(layer.window for layer in shape_of(self._model).layers)

    @property
    def _files(self) -> Scratch:
        if not self._scratch:
            raise CannotStretch("No folder for the state can be made in TIGHTFIT_HOME.")
        return self._scratch

    def _ask(self, action: str, path: Path | None = None, slot: int = _SLOT) -> None:
        try:
            self._target.act_on_slot(slot, action, path.name if path else None)
        except Refused as refusal:
            raise CannotStretch(f"The engine did not {action} the state. {refusal}") from refusal

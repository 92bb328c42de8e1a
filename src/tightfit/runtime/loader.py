"""The policy for starting one model's engine: the first time, and each time after that."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tightfit.conversations.store import Store
from tightfit.engine.failures import EngineFailure
from tightfit.errors import BadInput, DoesNotFit
from tightfit.families import open_file
from tightfit.goal import Goal, Memory
from tightfit.model.companions import with_companions
from tightfit.model.model import Model, Role, role_of
from tightfit.plan.plan import Plan
from tightfit.runtime.advice import Planner, advice
from tightfit.runtime.continuity import keeping, keeping_cache_types
from tightfit.runtime.launch import Listener, Running, launch
from tightfit.runtime.profiles.apply import tuned_goal
from tightfit.runtime.shortage import after_running_out
from tightfit.runtime.survey import Setup, Survey, survey
from tightfit.settings import Settings

SHORTAGE_SECONDS = 600


@dataclass(eq=False)
class Loader:
    """Its methods block."""

    model: Model
    goal: Goal
    setup: Setup = field(default_factory=Setup)
    listener: Listener = field(default_factory=Listener)
    uses_profile: bool = True
    alias: str | None = None
    store: Store | None = None
    state_folder: Path | None = None  # for saved slots, where there is no store
    last: Running | None = field(default=None, init=False)
    expected: Plan | None = field(
        default=None, init=False
    )  # beside other models, at its next start
    _usual: Settings | None = field(default=None, init=False)  # those of a start with no shortage
    _has_advised: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._stamps, self._short_until = _stamps(self.model), 0.0

    @property
    def name(self) -> str:
        return self.alias or self.model.name

    @property
    def role(self) -> Role:
        return role_of(self.goal.pinned.get("pooling", self.model.pooling))

    @property
    def stays(self) -> bool:
        """Whether it keeps its memory when other models want some."""
        return self.role != "chat"

    def reopen(self) -> Model:
        """Read the model's headers again. Raises BadInput unless its files are whole."""
        projector = self.model.projector.path if self.model.projector else None
        draft = self.model.draft.path if self.model.draft else None
        draft = draft if draft and draft.exists() else None  # the model runs without it too
        model = replace(open_file(self.model.path, projector, draft), name=self.model.name)
        if role_of(model.pooling) != role_of(self.model.pooling):
            raise BadInput(f"{model.path} is another kind of model now. Start tightfit again.")
        return with_companions(model, self.goal.pinned, download=False)

    @property
    def is_stale(self) -> bool:
        """Whether the model's files have changed since their headers were read."""
        return _stamps(self.model) != self._stamps

    def refresh(self) -> Model:
        """Return the model as it is now, since a server may outlast the file that it opened."""
        if (stamps := _stamps(self.model)) != self._stamps:
            self.model, self._stamps = self.reopen(), stamps
        return self.model

    def survey(self) -> Survey:
        return survey(self.refresh(), self.goal, self.setup)

    def plan(self, found: Survey, room: Memory, spare: Memory, as_before: bool = True) -> Plan:
        """Return the plan that a start beside other models would have."""
        goal, _ = self._goals(found, replace(self.goal, room=room, spare=spare), _say_nothing)
        return found.plan(self._as_before(found, goal) if as_before else goal)

    def start(self, found: Survey, cancelled: Callable[[], bool] | None = None) -> Running:
        """Start with the tuned profile if there is one, and without it if that fails."""
        say = _say_nothing if self.last else self.listener.notice
        tuned, plain = self._goals(found, self._after_last_engine(found), say)
        if tuned != plain:
            try:
                return self._launch(found, tuned, cancelled)
            except (EngineFailure, DoesNotFit) as error:
                cause = str(error).splitlines()[0]
                self.listener.notice(f"{cause}\nStarting again without the tuned profile.")
        return self._launch(found, plain, cancelled)

    def _goals(self, found: Survey, goal: Goal, say: Callable[[str], None]) -> tuple[Goal, Goal]:
        """Return the goal with the tuned profile, and without it."""
        if self.store and not self._usual:
            goal = keeping_cache_types(self.store, found, goal, say)
        is_tuned = self.uses_profile and not goal.ceilings
        tuned = tuned_goal(found, goal, say) if is_tuned else goal
        saves = self.store is not None  # only now, since a profile was measured without that
        return replace(tuned, saves_conversations=saves), replace(goal, saves_conversations=saves)

    def _after_last_engine(self, found: Survey) -> Goal:
        """Ask for less memory while a shortage is recent. An older one may be over."""
        if not (last := self.last):
            return self.goal
        has_run_out = last.engine.failure().code.startswith("out-of-")
        if not has_run_out and time.monotonic() > self._short_until:
            return self.goal
        goal = replace(self.goal, ceilings=last.ceilings)
        smaller = after_running_out(goal, last.plan, last.engine.failure(), list(last.engine.log))
        return smaller if found.plan(smaller.without_suggestions()).fits else goal

    def _launch(self, found: Survey, goal: Goal, cancelled: Callable[[], bool] | None) -> Running:
        listener = replace(self.listener, planned=partial(self._announce, found))
        folder = self.store.ready_folder() if self.store else self.state_folder
        goal = self._as_before(found, goal)
        self.last = launch(found, goal, listener, self.name, folder, cancelled=cancelled)
        if self.last.ceilings != goal.ceilings:  # a start failed, as the next one would
            self._short_until = time.monotonic() + SHORTAGE_SECONDS
        settings = self.last.plan.settings
        if not (self.last.ceilings or (self._usual and settings.context < self._usual.context)):
            self._usual = settings
        return self.last

    def _as_before(self, found: Survey, goal: Goal) -> Goal:
        """Keep the context and the KV cache's type while they fit, for the conversations' sake."""
        if not (settings := self._usual):
            return goal
        earlier: dict[str, Any] = {"kv_k": settings.kv_k, "kv_v": settings.kv_v}
        if goal.total_context is None:
            earlier["context"] = settings.context
        return keeping(found, goal, earlier) or goal

    def _announce(self, found: Survey, plan: Plan) -> None:
        if not self.last or plan.settings != self.last.plan.settings:
            self.listener.planned(plan)
        if not self._has_advised:
            self._has_advised = True
            for line in advice(found.model, plan, Planner(self.setup, found=found), self.goal):
                self.listener.notice(line)


def _stamps(model: Model) -> list[tuple[int, ...]]:
    with suppress(OSError):
        stats = [file.path.stat() for file in model.files]
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
    return []


def _say_nothing(message: str) -> None:
    pass

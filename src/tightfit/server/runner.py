"""One model and all that belongs to it: its engine, its slots, its users and its state."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import StrEnum, auto

from tightfit.conversations.keeper import Keeper
from tightfit.conversations.transfer import Transfer
from tightfit.engine.api import Json
from tightfit.engine.client import EngineClient
from tightfit.engine.failures import EngineFailure
from tightfit.errors import TightfitError
from tightfit.runtime.launch import Running
from tightfit.runtime.loader import Loader
from tightfit.runtime.survey import Survey
from tightfit.server.activity import Activity, Entry
from tightfit.server.chat_page import ChatPage
from tightfit.server.cliff import CliffWatch
from tightfit.server.refusal import Refusal
from tightfit.server.slots import SlotPool
from tightfit.settings import Settings
from tightfit.units import format_duration

TICK_SECONDS = 0.05
_SAVING_SECONDS = 600  # after which an unload or a shutdown goes on without its saves
_FIRST_DELAY, _LONGEST_DELAY, _STABLE_SECONDS = 0.25, 30.0, 60.0
Ticket = asyncio.Future[Refusal | None]


class State(StrEnum):
    UNLOADED = auto()
    LOADING = auto()
    RELOADING = auto()
    READY = auto()
    STALLED = auto()  # its engine has work, and makes no progress
    RESTARTING = auto()  # its engine ended, or the next did not start
    STOPPED = auto()


class Runner:
    """It lives on the event loop. An engine is replaced only when it has no users."""

    engine: EngineClient  # these two are those of the latest engine
    slots: SlotPool

    def __init__(
        self, loader: Loader, activity: Activity, chat_page: ChatPage, idle_seconds: float | None
    ) -> None:
        self.loader, self.name, self.activity = loader, loader.name, activity
        self.state = State.UNLOADED
        self.running: Running | None = None  # the latest engine, even if it has ended
        self.problem: str | None = None  # why the last engine ended, or the next did not start
        self.restarts = 0
        self.idle_seconds, self.last_used = idle_seconds, time.monotonic()
        self.users: set[Ticket] = set()
        self.waiting: list[Ticket] = []  # for an engine, in order
        self.cliff = CliffWatch()
        self.listing: Json = {}  # the engine's /v1/models and /props, which outlast it
        self.props: Json = {}
        self._asked = asyncio.Event()
        self._unloading: asyncio.Task[None] | None = None
        self._chat_page, self._delay, self._earlier_failures = chat_page, 0.0, 0

    @property
    def settings(self) -> Settings:
        assert self.running
        return self.running.plan.settings

    @property
    def is_loaded(self) -> bool:
        return self.running is not None and not self.running.engine.stopped

    @property
    def is_up(self) -> bool:
        return self.state in (State.READY, State.STALLED)

    @property
    def is_damaged(self) -> bool:
        """Whether the engine's file has changed, or has failed and then been replaced."""
        if not self.is_up:
            return False
        files = (process := self.engine.process).files
        return bool(files.changed() or (process.failures and files.any_replaced()))

    @property
    def failures(self) -> int:
        """How often our library has failed a call, in all of the model's engines."""
        return self._earlier_failures + (self.running.engine.failures if self.running else 0)

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiting) or self.state is State.RESTARTING

    @property
    def why_nothing_is_saved(self) -> str | None:
        if not self.running:
            return None
        if not self.engine.has("/slots"):
            name = self.running.engine.api.name
            return f"{name} cannot write its state to a file, so conversations are not saved."
        return self.slots.keeper.saver.given_up if self.slots.keeper else None

    @property
    def parses_tool_calls(self) -> bool:
        return bool(self.props.get("chat_template_caps", {}).get("supports_tool_calls", True))

    def require_route(self, method: str, path: str) -> None:
        if not self.engine.has(path):
            raise Refusal(
                404,
                f"{self.engine.process.api.name} has no {method} {path}. Use /v1/chat/completions, "
                "/v1/messages or /v1/responses, or serve a GGUF file. "
                "The live page is at /tightfit.",
            )

    def note_speed(self, entry: Entry) -> None:
        alone = entry.ran_alone(self.settings.slots)
        if entry.timings and (warning := self.cliff.note(entry.timings, alone)):
            self.activity.warn(warning)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        """Wait until the model is ready, and keep its engine for as long as the context lasts."""
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self.waiting.append(ticket)
        self._asked.set()
        self._admit()
        try:
            if refusal := await ticket:
                raise refusal
            yield
        finally:
            if ticket in self.waiting:
                self.waiting.remove(ticket)
            self.users.discard(ticket)
            self.last_used = time.monotonic()

    async def until_wanted(self) -> None:
        while not self.is_wanted:
            self._asked.clear()
            await self._asked.wait()

    async def load(self, found: Survey) -> None:
        is_first = self.running is None
        if self.state is State.UNLOADED:
            self.state = State.LOADING if is_first else State.RELOADING
        running = await asyncio.to_thread(self.loader.start, found, self._is_stopped)
        try:
            await self._connect(running)
        except BaseException:
            running.engine.stop()
            raise
        if not is_first:
            self.activity.say("The engine is ready again.")
        elif self.loader.store and (reason := self.why_nothing_is_saved):
            self.activity.say(reason)
        self.state, self.problem, self.last_used = State.READY, None, time.monotonic()
        self._admit()

    async def load_failed(self, problem: str) -> None:
        self.state, self.problem = State.RESTARTING, problem
        message = f"The engine could not be started again, and tightfit keeps trying. {problem}"
        self._answer_waiting(Refusal(503, message))
        await self._back_off(problem)

    async def watch(self) -> None:
        """Return once the engine has gone, because it ended, hung or was idle."""
        process, started = self.engine.process, time.monotonic()
        while process.alive:
            if self._is_idle():
                self.state = State.UNLOADED
                await self._chat_page.keep(self.engine)
                await self._unload()
                self.activity.say("Unloaded the idle model. The next request loads it again.")
                return
            self.state = State.STALLED if self.engine.watchdog.is_stalled else State.READY
            if self.is_damaged:
                await self._restart_once_whole()
            self._admit()
            await asyncio.sleep(TICK_SECONDS)
        self.state, self.restarts = State.RESTARTING, self.restarts + 1
        self.problem = problem = str(await asyncio.to_thread(process.failure))
        await self._unload()
        if time.monotonic() - started > _STABLE_SECONDS:
            self._delay = 0
        await self._back_off(problem)

    async def stop(self) -> None:
        self.state = State.STOPPED
        if self.running:
            await self._unload()

    async def _connect(self, running: Running) -> None:
        engine, settings, keeper = (
            EngineClient(running.engine, running.plan),
            running.plan.settings,
            None,
        )
        listing, props = await engine.describe("/v1/models"), await engine.describe("/props")
        if (store := self.loader.store) and engine.has("/slots"):
            transfer = await asyncio.to_thread(
                lambda: Transfer(engine, store, running.model, self.name, settings, running.origin)
            )
            keeper = Keeper(transfer, self.activity.warn)
        self._earlier_failures = self.failures
        self.running, self.listing, self.props = running, listing, props
        self.engine, self.slots, self._unloading = engine, SlotPool(engine, settings, keeper), None

    async def _restart_once_whole(self) -> None:
        """Until then a copy may be under way, and requests get the error of the failing read."""
        path, waiting = (
            self.engine.process.files.changed() or self.loader.model.path,
            [*self.waiting],
        )
        self.problem = problem = f"{path} was changed or replaced while the engine read it."
        try:
            await asyncio.to_thread(self.loader.reopen)
        except (TightfitError, OSError):
            self.activity.warn(f"{problem} It is loaded again once it is whole.")
            if waiting == self.waiting:  # a later request may have come after the repair
                self._let_in()
            await asyncio.sleep(4 * TICK_SECONDS)
        else:
            self.engine.abort(EngineFailure("model-file-changed", problem))

    def _admit(self) -> None:
        is_ready = self.state is State.READY and self.engine.process.alive
        if self.waiting and is_ready and not self.is_damaged:
            self._let_in()

    def _let_in(self) -> None:
        """All who wait become users at once, so the model cannot go before it has served them."""
        self.users.update(self.waiting)
        self._answer_waiting(None)

    def _answer_waiting(self, refusal: Refusal | None) -> None:
        while self.waiting:
            if not (ticket := self.waiting.pop(0)).done():
                ticket.set_result(refusal)

    def _is_stopped(self) -> bool:
        return self.state is State.STOPPED

    def _is_idle(self) -> bool:
        if self.users or self.idle_seconds is None:
            return False
        return time.monotonic() - self.last_used >= self.idle_seconds

    async def _unload(self) -> None:
        """A shutdown that comes during the saves joins them, and does not cut them off."""
        self._unloading = self._unloading or asyncio.create_task(self._save_and_stop())
        await asyncio.shield(self._unloading)

    async def _save_and_stop(self) -> None:
        engine, late = self.engine, EngineFailure("hung", "The engine took too long to save.")
        deadline = asyncio.get_running_loop().call_later(_SAVING_SECONDS, engine.abort, late)
        try:
            while self.users:
                await asyncio.sleep(TICK_SECONDS)
            if not await self.slots.close(saving=engine.process.alive):
                self.activity.warn(f"{engine.process.failure()}\nThe last turns were not saved.")
        finally:
            deadline.cancel()
            await asyncio.to_thread(engine.process.stop)

    async def _back_off(self, cause: str) -> None:
        self._delay = min(max(2 * self._delay, _FIRST_DELAY), _LONGEST_DELAY)
        later = f" in {format_duration(self._delay)}" if self._delay >= 1 else ""
        self.activity.warn(f"{cause}\nStarting the engine again{later}.")
        await asyncio.sleep(self._delay)

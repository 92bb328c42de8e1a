"""One model and all that belongs to it: its engine, its slots, its users and its state."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum, auto

from tightfit.conversations.slot_cache import SlotCache
from tightfit.conversations.transfer import StateTransfer
from tightfit.engine.api import Json
from tightfit.engine.client import EngineClient, EngineRefusal
from tightfit.engine.failures import EngineFailure
from tightfit.errors import EngineError, TightfitError
from tightfit.runtime.launch import Running
from tightfit.runtime.loader import Loader
from tightfit.runtime.survey import Survey
from tightfit.server.activity import Activity, RequestRecord
from tightfit.server.chat_page import ChatPage
from tightfit.server.cliff import CliffWatch
from tightfit.server.refusal import Refusal
from tightfit.server.slots import SlotPool
from tightfit.settings import Settings
from tightfit.templates.probe import probe
from tightfit.templates.rules import Rules
from tightfit.units import format_duration

TICK_SECONDS = 0.05
_SAVING_SECONDS = 600  # after which an unload or a shutdown goes on without its saves
_FIRST_DELAY, _LONGEST_DELAY, _STABLE_SECONDS = 0.25, 30.0, 60.0
_SHAPE_THE_RULES = ("chat_template", "chat_template_tool_use", "modalities", "build_info")
Ticket = asyncio.Future[Refusal | None]


class RunnerState(StrEnum):
    UNLOADED = auto()
    LOADING = auto()
    RELOADING = auto()
    READY = auto()
    DRAINING = auto()  # it finishes its requests, and then makes room for another model
    STALLED = auto()  # its engine has work, and makes no progress
    RESTARTING = auto()  # its engine ended, or the next did not start
    STOPPED = auto()


@dataclass(frozen=True)
class OfferedModel:
    """A model that the server is to offer."""

    loader: Loader
    aliases: tuple[str, ...] = ()
    idle_seconds: float | None = None
    optional: bool = False  # the server goes on without it if it cannot run


async def _rules_of(engine: EngineClient, props: Json) -> Rules:
    async def render(chat: Json) -> str | None:
        with suppress(EngineRefusal):
            return await engine.apply_template(chat)
        return None

    return engine.process.api.rules or await probe(render, props)


class Runner:
    """It lives on the event loop. An engine is replaced only when it has no users."""

    engine: EngineClient  # these two are those of the latest engine
    slots: SlotPool

    def __init__(
        self, offer: OfferedModel, activity: Activity, chat_page: ChatPage, alone: bool
    ) -> None:
        self.offer, self.loader = offer, offer.loader
        self.name, self.role = offer.loader.name, offer.loader.role
        self.aliases = {each.lower() for each in offer.aliases}
        self._activity, self.prefix = activity, "" if alone else f"{self.name}: "
        self.state = RunnerState.UNLOADED
        self.running: Running | None = None  # the latest engine, even if it has ended
        self.problem: str | None = None  # why the last engine ended, or the next did not start
        self.loads = self.restarts = 0
        self.idle_seconds = offer.idle_seconds
        self.last_used = time.monotonic()
        self.users: set[Ticket] = set()
        self.waiting: list[Ticket] = []  # for an engine, in order
        self.cliff = CliffWatch()
        self.listing: Json = {}  # the engine's /v1/models and /props, which outlast it
        self.props: Json = {}
        self.rules = Rules()  # what its chat template accepts
        self._asked = asyncio.Event()
        self._unloading: asyncio.Task[None] | None = None
        self._chat_page, self._delay = chat_page, 0.0

    @property
    def settings(self) -> Settings:
        assert self.running
        return self.running.plan.settings

    @property
    def context(self) -> int | None:
        """The tokens that a request gets, if that has been planned yet."""
        plan = self.running.plan if self.running else self.loader.expected
        return plan.settings.context if plan else None

    @property
    def is_loaded(self) -> bool:
        return self.running is not None and not self.running.engine.stopped

    @property
    def is_up(self) -> bool:
        return self.state in (RunnerState.READY, RunnerState.DRAINING, RunnerState.STALLED)

    @property
    def is_ready(self) -> bool:
        return self.state is RunnerState.READY

    @property
    def is_damaged(self) -> bool:
        """Whether the engine's file has changed, or has failed and then been replaced."""
        if not self.is_up:
            return False
        files = (process := self.engine.process).files
        return bool(files.changed() or (process.failures and files.any_replaced()))

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiting) or self.state in (RunnerState.LOADING, RunnerState.RESTARTING)

    @property
    def why_nothing_is_saved(self) -> str | None:
        if not (self.running and self.loader.store):
            return None
        if not self.engine.has("/slots"):
            name = self.running.engine.api.name
            return f"{name} cannot write its state to a file, so conversations are not saved."
        return self.slots.slot_cache.saver.given_up if self.slots.slot_cache else None

    @property
    def parses_tool_calls(self) -> bool:
        return self.rules.parses_calls

    def require_route(self, method: str, path: str) -> None:
        if not self.engine.has(path):
            raise Refusal(
                404,
                f"{self.engine.process.api.name} has no {method} {path}. Use /v1/chat/completions, "
                "/v1/messages or /v1/responses, or serve a GGUF file. "
                "The live page is at /tightfit.",
            )

    def warn(self, message: str) -> None:
        self._activity.warn(self.prefix + message)

    def warn_once(self, message: str) -> None:
        self._activity.warn_once(self.prefix + message)

    def keep_for(self, seconds: float | None) -> None:
        """Let a client say how long the model may be idle, until it is next unloaded."""
        self.idle_seconds = self.idle_seconds if seconds is None else seconds

    def drain(self, wanted_gone: bool) -> None:
        """A draining model takes no new requests, and is unloaded after its last."""
        if self.state in (RunnerState.READY, RunnerState.DRAINING):
            self.state = RunnerState.DRAINING if wanted_gone else RunnerState.READY

    def note_speed(self, entry: RequestRecord) -> None:
        alone = entry.ran_alone(self.settings.slots)
        if entry.timings and (warning := self.cliff.note(entry.timings, alone)):
            self.warn(warning)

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
        if self.state is RunnerState.UNLOADED:
            self.state = RunnerState.LOADING if is_first else RunnerState.RELOADING
        running = await asyncio.to_thread(self.loader.start, found, self._is_stopped)
        try:
            await self._connect(running)
        except BaseException:
            running.engine.stop()
            raise
        self.loads += 1
        if not is_first:
            self._say("The engine is ready again." if self.problem else "Loaded the model again.")
        elif reason := self.why_nothing_is_saved:
            self._say(reason)
        self.state, self.problem, self.last_used = RunnerState.READY, None, time.monotonic()
        self._admit()

    async def load_failed(self, problem: str, keeps_trying: bool) -> None:
        self.state, self.problem = (
            RunnerState.RESTARTING if keeps_trying else RunnerState.UNLOADED,
            problem,
        )
        if self.is_loaded:
            await self.engine.close()
        if keeps_trying:
            message = f"The engine could not be started again, and tightfit keeps trying. {problem}"
            self._answer_waiting(Refusal(503, message))
            await self._back_off(problem)
        else:
            self._answer_waiting(Refusal(503, f"{self.name} could not be loaded. {problem}"))
            self.warn(problem)

    async def watch(self) -> None:
        """Return once the engine has gone, because it ended, hung, was idle or was in the way."""
        process, started = self.engine.process, time.monotonic()
        while process.alive:
            if not self.users and (reason := self._reason_to_go()):
                self.state, self.idle_seconds = RunnerState.UNLOADED, self.offer.idle_seconds
                await self._chat_page.keep(self.engine)
                await self._unload()
                self._say(f"Unloaded {reason}. The next request loads it again.")
                return
            if self.engine.watchdog.is_stalled:
                self.state = RunnerState.STALLED
            elif self.state is RunnerState.STALLED:
                self.state = RunnerState.READY
            if self.is_damaged:
                await self._restart_once_whole()
            self._admit()
            await asyncio.sleep(TICK_SECONDS)
        self.state, self.restarts = RunnerState.RESTARTING, self.restarts + 1
        self.problem = problem = str(await asyncio.to_thread(process.failure))
        await self._unload()
        if time.monotonic() - started > _STABLE_SECONDS:
            self._delay = 0
        await self._back_off(problem)

    async def stop(self) -> None:
        self.state = RunnerState.STOPPED
        if self.running:
            await self._unload()

    async def _connect(self, running: Running) -> None:
        engine, settings = EngineClient(running.engine, running.plan), running.plan.settings
        listing, props = await engine.describe("/v1/models"), await engine.describe("/props")
        # A model that is loaded again, as happens when several take turns, is not probed again.
        is_known = bool(props) and all(props.get(n) == self.props.get(n) for n in _SHAPE_THE_RULES)
        rules = self.rules if is_known or self.role != "chat" else await _rules_of(engine, props)
        slot_cache = None
        if (store := self.loader.store) and engine.has("/slots"):
            transfer = await asyncio.to_thread(
                lambda: StateTransfer(
                    engine, store, running.model, self.name, settings, running.origin
                )
            )
            slot_cache = SlotCache(transfer, self.warn)
        if self.loader.is_stale:  # so neither the plan nor the fingerprint may be the engine's
            raise EngineError(f"{running.model.path} changed while it was loaded. Try again.")
        self.running, self.listing, self.props, self.rules = running, listing, props, rules
        self.engine, self.slots, self._unloading = (
            engine,
            SlotPool(engine, settings, slot_cache),
            None,
        )

    async def _restart_once_whole(self) -> None:
        """Until then a copy may be under way, and requests get the error of the failing read."""
        process = self.engine.process
        path = process.files.changed() or self.loader.model.path
        waiting = [*self.waiting]
        self.problem = problem = f"{path} was changed or replaced while the engine read it."
        try:
            await asyncio.to_thread(self.loader.reopen)
            # A failed read asks the user to repair the file. Samples prove less than a new load,
            # so no other change is judged by them.
            is_repaired = process.failures and await asyncio.to_thread(process.files.accept_repair)
        except (TightfitError, OSError):
            self.warn(f"{problem} It is loaded again once it is whole.")
            if self.is_ready and waiting == self.waiting:  # a later one may be after the repair
                self._let_in()
            await asyncio.sleep(4 * TICK_SECONDS)
            return
        if is_repaired:
            self.problem = None
            self.warn(f"{path} has its old size and samples again, so the engine goes on with it.")
        else:
            self.engine.abort(EngineFailure("model-file-changed", problem))

    def _admit(self) -> None:
        if self.waiting and self.is_ready and self.engine.process.alive and not self.is_damaged:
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
        return self.state is RunnerState.STOPPED

    def _reason_to_go(self) -> str | None:
        if self.state is RunnerState.DRAINING:
            return "to make room for another model"
        idle = 0 if self.waiting else time.monotonic() - self.last_used
        if self.idle_seconds is None or idle <= self.idle_seconds:
            return None
        return "the idle model" if self.idle_seconds else "as a client asked"

    def _say(self, message: str) -> None:
        self._activity.say(self.prefix + message)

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
                self.warn(f"{engine.process.failure()}\nThe last turns were not saved.")
        finally:
            deadline.cancel()
            await engine.close()

    async def _back_off(self, cause: str) -> None:
        self._delay = min(max(2 * self._delay, _FIRST_DELAY), _LONGEST_DELAY)
        later = f" in {format_duration(self._delay)}" if self._delay >= 1 else ""
        self.warn(f"{cause}\nStarting the engine again{later}.")
        await asyncio.sleep(self._delay)

"""Which model answers a request, and which models are loaded."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import wraps
from itertools import chain
from typing import Any, ParamSpec

from tightfit.engine.client import EngineLost, EngineRefusal
from tightfit.errors import TightfitError
from tightfit.goal import Memory
from tightfit.model.model import Role
from tightfit.runtime.sharing import NOTHING, SharedMemory, size_of, to_evict
from tightfit.runtime.survey import Survey
from tightfit.server.refusal import Refusal, describe_bug
from tightfit.server.runner import TICK_SECONDS, Runner, RunnerState

_MOST_ENGINES = 3  # that one request may see end before it reaches one
_KINDS = {"chat": "a chat model", "embedding": "an embedding model", "rerank": "a reranker"}
P = ParamSpec("P")


class Scheduler:
    """It loads one model at a time, in the order that they were asked for."""

    _memory: SharedMemory

    def __init__(self) -> None:
        self.runners: list[Runner] = []  # the chat models first
        self.is_started = False
        self.stopping = asyncio.Event()
        self._making_room, self._loading = asyncio.Lock(), asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, runners: list[Runner], memory: SharedMemory) -> None:
        """Load the embedding models, and a chat model if there is only one. Raises if one fails."""
        self.runners, self._memory = sorted(runners, key=lambda each: each.role != "chat"), memory
        self._tasks = [starting] if (starting := asyncio.current_task()) else []
        for runner in [each for each in reversed(self.runners) if self._is_resident(each)]:
            runner.state = RunnerState.LOADING
            try:
                await self._load(runner)
            except TightfitError as error:
                if not runner.offer.optional or len(self.runners) == 1:
                    error.args = (f"{runner.prefix}{error}",)
                    raise
                runner.warn(f"It is not served. {error}")
                self.runners.remove(runner)
                memory.remove(runner.loader)
        self._tasks = [asyncio.create_task(self._keep(runner)) for runner in self.runners]
        self.is_started = True

    async def stop(self) -> None:
        """Fail the open requests, save the conversations, and end the engines."""
        self.stopping.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(runner.stop() for runner in self.runners))

    @property
    def current(self) -> Runner:
        """The chat model that was used last, for what can describe only one."""
        chats = self.of_role("chat") or self.runners
        return max(chats, key=lambda each: (each.is_up, each.last_used if each.running else 0))

    def of_role(self, role: Role | None) -> list[Runner]:
        return [runner for runner in self.runners if role in (None, runner.role)]

    def require_open(self) -> None:
        if self.stopping.is_set():
            raise Refusal(503, "tightfit is shutting down.")
        if not self.is_started:
            raise Refusal(503, "Loading model")

    def named(self, name: str) -> Runner | None:
        """Ollama's clients add `:latest`, and ignore case."""
        loose = name.lower().removesuffix(":latest")
        exact = (each for each in self.runners if name == each.name)
        near = (r for r in self.runners if loose == r.name.lower().removesuffix(":latest"))
        aliased = (each for each in self.runners if {name.lower(), loose} & each.aliases)
        return next(chain(exact, near, aliased), None)

    def find(self, name: str | None, role: Role | None = "chat") -> Runner:
        """The only model of a role answers to any name, and the first answers to none."""
        self.require_open()
        if name and (runner := self.named(name)):
            if role in (None, runner.role):
                return runner
            wanted = ", ".join(each.name for each in self.of_role(role)) or "there is none here"
            raise Refusal(
                400,
                f"{runner.name} is {_KINDS[runner.role]}. Name {_KINDS[role or 'chat']}: {wanted}.",
            )
        if not (suited := self.of_role(role or self.runners[0].role)):
            raise Refusal(
                404, f"This server lacks {_KINDS[role or 'chat']}. Add one to `tightfit serve`."
            )
        if name and len(suited) > 1:
            names = ", ".join(each.name for each in self.of_role(role))
            message = f"There is no model {name[:200]!r} here, only {names}."
            raise Refusal(404, message, {"param": "model"})
        return suited[0]

    @asynccontextmanager
    async def acquire(self, name: str | None, role: Role | None = "chat") -> AsyncIterator[Runner]:
        """Yield the model of that name once it is loaded. It stays so while the context lasts."""
        async with (runner := self.find(name, role)).use():
            yield runner

    def _is_resident(self, runner: Runner) -> bool:
        """Whether no other model ever needs its memory."""
        return runner.loader.stays or len(self.of_role("chat")) == 1

    async def _keep(self, runner: Runner) -> None:
        """Run a model's whole life: load it when it is wanted, and watch it until it has gone."""
        while True:
            try:
                if runner.is_loaded:
                    await runner.watch()
                await runner.until_wanted()
                await self._load(runner)
            except (TightfitError, OSError, EngineLost, EngineRefusal) as error:
                await runner.load_failed(str(error), keeps_trying=self._is_resident(runner))
            except Exception as error:  # or its requests would wait for ever
                await runner.load_failed(describe_bug(error), keeps_trying=False)

    async def _load(self, runner: Runner) -> None:
        memory, loader = self._memory, runner.loader
        if len(memory.loaders) == 1 and not (runner.running or loader.expected):
            return await runner.load(memory.first_survey(loader))
        if self._is_resident(runner):  # so it need not wait for another model's last answer
            async with self._loading:
                if loader.expected:
                    await asyncio.to_thread(memory.allot, loader)
                return await runner.load(await self._survey(runner))
        async with self._making_room:
            try:
                found = await self._make_room(runner)
            finally:
                for other in self.runners:
                    other.drain(False)
            if not found:
                runner.state = RunnerState.UNLOADED
                return None
            async with self._loading:
                return await runner.load(found)

    async def _survey(self, runner: Runner) -> Survey:
        return await asyncio.to_thread(self._memory.survey, runner.loader, self.stopping.is_set)

    async def _make_room(self, runner: Runner) -> Survey | None:
        """Wait until the models in its way have gone. None if it is no longer worth that."""
        memory, loader = self._memory, runner.loader
        need = await asyncio.to_thread(memory.allot, loader)
        free: Memory | None = None  # as measured, since other programs take memory too
        while runner.is_wanted:
            loaded, model = self._evictable(), loader.model
            unpromised = memory.room_for(loader) - sum(loaded.values(), NOTHING)
            victims = to_evict(need, unpromised, loaded) or to_evict(need, free or need, loaded)
            if victims and not runner.waiting:  # a restart that nobody waits for
                break
            for other in loaded:
                other.drain(other in victims)
            if victims:
                await asyncio.sleep(TICK_SECONDS)
                free = free if self._evictable().keys() == loaded.keys() else None
            elif (found := await self._survey(runner)).model is not model:  # its file is another
                need = await asyncio.to_thread(memory.allot, loader)
            elif not to_evict(need, free := memory.free(found), self._evictable()):
                return found
        return None

    def _evictable(self) -> dict[Runner, Memory]:
        """The idle ones first, and of those the one that was used longest ago."""
        loaded = [each for each in self.runners if each.is_loaded and not each.loader.stays]
        loaded.sort(key=lambda each: (bool(each.users), each.is_ready, each.last_used))
        return {each: size_of(each.running.plan) for each in loaded if each.running}


def replayed(
    work: Callable[P, Coroutine[Any, Any, None]],
) -> Callable[P, Coroutine[Any, Any, None]]:
    """Send a request to the next engine if one ended before the request had reached it."""

    @wraps(work)
    async def attempt(*arguments: P.args, **options: P.kwargs) -> None:
        for _ in range(_MOST_ENGINES - 1):
            try:
                return await work(*arguments, **options)
            except EngineLost as lost:
                if not lost.replayable:
                    raise
        return await work(*arguments, **options)

    return attempt

"""Which model answers a request, and when a model is loaded."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import wraps
from typing import Any, ParamSpec

from tightfit.engine.client import EngineLost, EngineRefusal
from tightfit.errors import TightfitError
from tightfit.server.refusal import Refusal
from tightfit.server.runner import Runner

_MOST_ENGINES = 3  # that one request may see end before it reaches one
P = ParamSpec("P")


class Scheduler:
    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self.is_started = False
        self.stopping = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, runners: list[Runner]) -> None:
        """Raises what keeps a model from loading."""
        self.runners = runners
        for runner in runners:
            await self._load(runner)
        self._tasks = [asyncio.create_task(self._keep(runner)) for runner in runners]
        self.is_started = True

    async def stop(self) -> None:
        """Fail the open requests, save the conversations, and end the engines."""
        self.stopping.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(runner.stop() for runner in self.runners))

    def require_open(self) -> None:
        if self.stopping.is_set():
            raise Refusal(503, "tightfit is shutting down.")
        if not self.is_started:
            raise Refusal(503, "Loading model")

    def find(self, name: str | None) -> Runner:
        self.require_open()
        return self.runners[0]

    @asynccontextmanager
    async def acquire(self, name: str | None) -> AsyncIterator[Runner]:
        """Yield the model of that name once it is loaded. It stays so while the context lasts."""
        async with (runner := self.find(name)).use():
            yield runner

    async def _keep(self, runner: Runner) -> None:
        """Run a model's whole life: load it when it is wanted, and watch it until it has gone."""
        while True:
            if runner.is_loaded:
                await runner.watch()
            await runner.until_wanted()
            try:
                await self._load(runner)
            except (TightfitError, OSError, EngineLost, EngineRefusal) as error:
                await runner.load_failed(str(error))

    async def _load(self, runner: Runner) -> None:
        await runner.load(await asyncio.to_thread(runner.loader.survey))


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

"""The engine of the moment, and the requests that wait for one."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import httpx2

from tightfit.runtime.launch import Running
from tightfit.server.responses import Refusal
from tightfit.server.session import Session

_MOST_ENGINES = 3  # that one request may see end before it reaches one


class Interrupted(Exception):
    """The connection to the engine broke while it worked on the request."""


class Host:
    """Its coroutines belong to the gateway's loop. The supervisor's thread reads its fields."""

    def __init__(self) -> None:
        self.session: Session | None = None
        self.last: Running | None = None
        self.stopping = asyncio.Event()
        self.problem: str | None = None  # why the last engine ended, or the next did not start
        self.users = self.restarts = 0
        self.idle_since = time.monotonic()
        self.descriptions: dict[str, bytes] = {}  # the engine's, for while there is none
        self._absence = "loading"
        self._next: asyncio.Future[str | None] | None = None
        self._ending: asyncio.Future[None] | None = None

    @property
    def state(self) -> str:
        if self.stopping.is_set():
            return "stopped"
        if self.session:
            return "ready" if self.session.engine.alive else "restarting"
        return self._absence

    async def use(self, work: Callable[[Session], Awaitable[None]]) -> None:
        """A request that an engine's end caught while it waited goes to the next engine."""
        self.users += 1
        try:
            for _ in range(_MOST_ENGINES):
                session = await self._live_session()
                try:
                    return await work(session)
                except (httpx2.TransportError, Interrupted) as error:
                    failure = await asyncio.to_thread(session.engine.failure)
                    if session.engine.alive:
                        raise Refusal(502, "The engine dropped the request. Try again.") from None
                    if isinstance(error, Interrupted):
                        break
            raise Refusal(502, f"{failure}\nIt is being restarted. Send the request again.")
        finally:
            self.users -= 1
            self.idle_since = time.monotonic()

    async def connect(self, session: Session) -> None:
        session.start()
        self.session, self.last, self.problem = session, session.running, None
        self.descriptions, self.idle_since = session.descriptions, time.monotonic()
        self._wake(None)

    async def lose(self, problem: str) -> None:
        self.restarts += 1
        self.problem = problem
        await self._disconnect("restarting")

    async def unload(self) -> bool:
        """False if a request came first."""
        if self.users:
            return False
        await self._disconnect("unloaded")
        return True

    async def expect(self) -> None:
        self._absence = "reloading" if self._absence == "unloaded" else self._absence

    async def disappoint(self, problem: str) -> None:
        self.problem, self._absence = problem, "restarting"
        self._wake(f"The engine could not be started again, and tightfit keeps trying. {problem}")

    async def shut_down(self) -> None:
        self.stopping.set()
        await self._disconnect("stopped")

    async def _disconnect(self, absence: str) -> None:
        session, self.session, self._absence = self.session, None, absence
        if session:
            self._ending = asyncio.ensure_future(session.end())
        if self._ending:  # Ctrl-C may come during an unload's saves
            await self._ending

    async def _live_session(self) -> Session:
        while not (self.session and self.session.engine.alive):
            self._next = self._next or asyncio.get_running_loop().create_future()
            if problem := await asyncio.shield(self._next):
                raise Refusal(503, problem)
        return self.session

    def _wake(self, problem: str | None) -> None:
        if self._next:
            self._next.set_result(problem)
        self._next = None

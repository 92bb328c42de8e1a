"""One engine's life, as the gateway sees it."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import httpx2

from tightfit.conversations.keeper import Keeper
from tightfit.conversations.slots import Slot, Slots
from tightfit.conversations.store import Store
from tightfit.conversations.transfer import Transfer
from tightfit.runtime.launch import Running
from tightfit.server.routes import DESCRIPTIONS


def why_nothing_is_saved(running: Running) -> str | None:
    api = running.engine.api
    if api.route("/slots"):
        return None
    return f"{api.name} cannot write its state to a file, so conversations are not saved."


class Session:
    def __init__(self, running: Running, store: Store | None, warn: Callable[[str], None]) -> None:
        """It blocks, and may be made in any thread."""
        self.running, self.engine, self.settings = running, running.engine, running.plan.settings
        self.client = self.engine.async_client()
        with self.engine.client() as client:
            routes = {path: self.engine.api.route(path) for path in DESCRIPTIONS}
            self.descriptions = {
                k: client.get(route).content for k, route in routes.items() if route
            }
        abilities = json.loads(self.descriptions.get("/props", "{}")).get("chat_template_caps", {})
        self.parses_tool_calls = abilities.get("supports_tool_calls", True)
        self.warn = warn
        self.slots = Slots(self.settings.slots)
        self.keeper: Keeper | None = None
        if store and not why_nothing_is_saved(running):
            self.keeper = Keeper(
                Transfer(
                    self.client,
                    self.engine,
                    store,
                    running.model,
                    running.alias,
                    self.settings,
                    running.origin,
                ),
                warn,
            )
        self._idle_saves: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self.keeper:
            self._idle_saves = asyncio.create_task(self.keeper.saver.save_idle_slots(self.slots))

    @asynccontextmanager
    async def every_slot(self) -> AsyncIterator[None]:
        """For a request whose slots the engine chooses."""
        async with self.slots.take(self.slots.every) as slots:
            await self._give_up(slots)
            yield

    async def save_idle_neighbours(self) -> None:
        """With one context for all slots, the engine empties idle ones as it sees fit."""
        if self.settings.kv_unified:
            idle = [slot for slot in self.slots.all if not slot.busy]
            with self.slots.holding(idle, briefly=True):
                await self._give_up(idle)

    async def end(self) -> None:
        """Save what the engine still holds."""
        if self.keeper and self._idle_saves:
            with suppress(httpx2.TransportError):
                if self.engine.alive:
                    async with self.every_slot():
                        pass
            self._idle_saves.cancel()
            await self.keeper.saver.finish_filing()

    async def _give_up(self, slots: list[Slot]) -> None:
        """Save them, and no longer count on what they hold."""
        for slot in slots:
            if self.keeper:
                await self.keeper.saver.save(slot)
        for slot in slots:
            slot.held = None

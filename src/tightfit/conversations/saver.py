"""When a slot is saved."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightfit.conversations import files
from tightfit.conversations.conversation import Saved
from tightfit.conversations.costs import WRITE_BYTES_PER_SECOND
from tightfit.conversations.prompt import FEWEST_TOKENS, Prompt
from tightfit.conversations.slots import Slot, Slots, Unsaved
from tightfit.conversations.state_file import UnknownFormat
from tightfit.conversations.transfer import Transfer, uninterrupted
from tightfit.engine.client import EngineLost

_IDLE_SECONDS = 0.75
_OVERDUE_SECONDS = 60  # of unsaved work, for clients that never pause
_SECONDS_TO_RISK = 10
_MOST_FILINGS = 2


class Saver:
    """The caller holds the slot that it passes in."""

    def __init__(self, transfer: Transfer, warn: Callable[[str], None]) -> None:
        self._transfer, self._store, self._warn = transfer, transfer.store, warn
        self._filer = ThreadPoolExecutor(1, "filer")  # in order, so that the later save wins
        self.filings: dict[asyncio.Future[None], Saved] = {}
        self.given_up: str | None = None

    async def save(self, slot: Slot, shared: bool = False) -> None:
        if unsaved := self._unsaved(slot):
            await uninterrupted(self._save(slot, unsaved, shared))

    async def save_if_overdue(self, slot: Slot, next_turn: Prompt) -> None:
        seconds = unsaved.seconds if (unsaved := self._unsaved(slot)) else 0
        overdue = seconds > _OVERDUE_SECONDS and time.monotonic() >= slot.rest_until
        # A prompt with pictures cannot be saved if it is cancelled half-way.
        if overdue or (next_turn.has_media and seconds > _SECONDS_TO_RISK):
            await self.save(slot)

    async def save_idle_slots(self, slots: Slots) -> None:
        """Save each slot soon after its turn, until cancelled."""
        while True:
            await asyncio.sleep(_IDLE_SECONDS / 3)
            for slot in slots.all:
                due = max(slot.idle_since + _IDLE_SECONDS, slot.rest_until)
                if self._unsaved(slot) and not slot.busy and time.monotonic() >= due:
                    with suppress(EngineLost), slots.holding([slot], briefly=True):
                        await self.save(slot)

    async def finish_filing(self, leaving: int = 0) -> None:
        while len(self.filings) > leaving:
            await asyncio.wait(self.filings, return_when=asyncio.FIRST_COMPLETED)

    def give_up(self, cause: str) -> None:
        self.given_up = (
            f"{cause}, so conversations are no longer saved. The embedded engine keeps them."
        )
        self._warn(self.given_up)

    def _unsaved(self, slot: Slot) -> Unsaved | None:
        held = slot.held
        if self.given_up or not isinstance(held, Unsaved):
            return None
        return held if held.prompt.keep and held.length >= FEWEST_TOKENS else None

    async def _save(self, slot: Slot, unsaved: Unsaved, shared: bool) -> None:
        await self.finish_filing(leaving=_MOST_FILINGS - 1)
        slot.held = replace(unsaved, prompt=replace(unsaved.prompt, keep=False))  # one try a turn
        partial = None
        try:
            if obstacle := self._store.obstacle(self._transfer.size_of(unsaved.length)):
                self._warn(f"A conversation was not saved: {obstacle}.")
                return
            partial = files.new_partial(self._store.folder)
            if saved := await self._transfer.write(slot.id, unsaved, partial, shared):
                slot.held = saved
                slot.rest_until = time.monotonic() + saved.size / WRITE_BYTES_PER_SECOND
                self._file(saved, partial)
                partial = None
        except UnknownFormat:
            self.give_up("This engine writes its states in a format that tightfit does not know")
        except OSError as error:
            self._warn(self._store.explain(error))
        except EngineLost:
            raise
        except Exception as error:  # it must end neither the idle saves nor another's request
            self._warn(_unexpected(error))
        finally:
            if partial:
                files.discard(partial)

    def _file(self, saved: Saved, partial: Path) -> None:
        def filed(filing: asyncio.Future[None]) -> None:
            del self.filings[filing]
            try:
                filing.result()
            except OSError as error:
                self._warn(self._store.explain(error))
            except Exception as error:
                self._warn(_unexpected(error))

        filing = asyncio.wrap_future(self._filer.submit(self._transfer.file, saved, partial))
        self.filings[filing] = saved
        filing.add_done_callback(filed)


def _unexpected(error: Exception) -> str:
    return f"A conversation was not saved, because of {error!r:.200}. Please report this."

"""When a slot is saved."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from tightfit import file_ops
from tightfit.conversations import files
from tightfit.conversations.checkpoints import outgrows
from tightfit.conversations.conversation import Saved
from tightfit.conversations.pace import reading_seconds
from tightfit.conversations.prompt import FEWEST_TOKENS, Prompt
from tightfit.conversations.slots import Slot, Slots, Unsaved
from tightfit.conversations.state_file import UnknownFormat
from tightfit.conversations.transfer import StateTransfer, uninterrupted
from tightfit.engine.client import EngineLost

_IDLE_SECONDS = 0.75
_OVERDUE_SECONDS = 60  # of unsaved work, for clients that never pause
_SECONDS_TO_RISK = 10
_MOST_FILINGS = 2
_EDITS = 2


class SlotSaver:
    """The caller holds the slot that it passes in."""

    def __init__(self, transfer: StateTransfer, warn: Callable[[str], None]) -> None:
        self._transfer, self._store, self._warn = transfer, transfer.store, warn
        self._writer = ThreadPoolExecutor(1, "filer")  # in order, so that the later save wins
        self.filings: dict[asyncio.Future[None], Saved] = {}
        self.given_up: str | None = None

    async def save(self, slot: Slot, shared: bool = False, even_passing: bool = False) -> bool:
        """Return whether a state was written."""
        unsaved = self._unsaved(slot, even_passing)
        return unsaved is not None and await uninterrupted(self._save(slot, unsaved, shared))

    async def save_if_due(self, slot: Slot, next_turn: Prompt) -> None:
        if not (unsaved := self._unsaved(slot)):
            return
        # An edit keeps its old branch, but not where a client asks aside after every turn.
        is_reworded = not slot.leads_to(next_turn)
        slot.pace.rewordings += is_reworded
        is_edited = is_reworded and slot.pace.rewordings <= _EDITS
        # The engine will soon forget the checkpoint that an old edit would need.
        has_grown = outgrows(slot.pace.saved_length, len(next_turn.tokens or ()))
        # A prompt with pictures cannot be saved if it is cancelled half-way.
        is_at_risk = next_turn.has_media and unsaved.seconds > _SECONDS_TO_RISK
        if is_edited or (has_grown and self._transfer.has_checkpoints):
            await self.save(slot)
        elif slot.pace.is_rested and (is_at_risk or _is_overdue(unsaved)):
            await self._save_at_leisure(slot)

    async def save_before_waiting(self, slot: Slot) -> None:
        """No save can be made while a side request runs, and that may be long."""
        unsaved, pace = self._unsaved(slot), slot.pace
        if unsaved and pace.is_rested and (not pace.saved_length or _is_overdue(unsaved)):
            await self._save_at_leisure(slot)

    async def save_idle_slots(self, slots: Slots) -> None:
        """Save each slot soon after its turn, until cancelled."""
        while True:
            await asyncio.sleep(_IDLE_SECONDS / 3)
            for slot, held in zip(slots.with_side, cycle(slots.all)):
                is_idle = not held.busy and time.monotonic() >= held.idle_since + _IDLE_SECONDS
                if is_idle and self._unsaved(slot) and slot.pace.is_rested:
                    with suppress(EngineLost), slots.holding([held], briefly=True):
                        await self._save_at_leisure(slot)

    def can_save_part(self, prompt: Prompt) -> bool:
        return bool(prompt.tokens and prompt.keep and not (prompt.has_media or self.given_up))

    def is_part_due(self, position: int | None, length: int, seconds: float) -> bool:
        """Whether to save a prompt that has been read for this long, after the batch under way."""
        if position is None or (end := position + self._transfer.settings.batch) >= length:
            return False
        return seconds >= reading_seconds(self._transfer.size_of(end))

    async def finish_filing(self, leaving: int = 0) -> None:
        while len(self.filings) > leaving:
            await asyncio.wait(self.filings, return_when=asyncio.FIRST_COMPLETED)

    def give_up(self, cause: str) -> None:
        self.given_up = (
            f"{cause}, so conversations are no longer saved. The embedded engine keeps them."
        )
        self._warn(self.given_up)

    def _unsaved(self, slot: Slot, even_passing: bool = False) -> Unsaved | None:
        held = slot.held
        if self.given_up or not isinstance(held, Unsaved) or (held.passing and not even_passing):
            return None
        return held if held.prompt.keep and held.length >= FEWEST_TOKENS else None

    async def _save_at_leisure(self, slot: Slot) -> None:
        slot.pace.slow_down()
        await self.save(slot)

    async def _save(self, slot: Slot, unsaved: Unsaved, shared: bool) -> bool:
        await self.finish_filing(leaving=_MOST_FILINGS - 1)
        slot.held = unsaved.unwanted()  # one try a turn
        partial = None
        try:
            if obstacle := self._store.obstacle(self._transfer.size_of(unsaved.length)):
                self._warn(f"A conversation was not saved: {obstacle}.")
                return False
            partial = files.new_partial(self._store.folder)
            if saved := await self._transfer.write(slot.id, unsaved, partial, shared):
                slot.held = saved
                slot.pace.note_on_disk(saved.length, 0 if shared else saved.size)
                self._file(
                    saved if shared else replace(saved, earlier_ids=slot.stored_ids), partial
                )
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
                await asyncio.to_thread(file_ops.discard, partial)
        return isinstance(slot.held, Saved)

    def _file(self, saved: Saved, partial: Path) -> None:
        def filed(filing: asyncio.Future[None]) -> None:
            del self.filings[filing]
            try:
                filing.result()
            except OSError as error:
                self._warn(self._store.explain(error))
            except Exception as error:
                self._warn(_unexpected(error))

        filing = asyncio.wrap_future(self._writer.submit(self._transfer.file, saved, partial))
        self.filings[filing] = saved
        filing.add_done_callback(filed)


def _is_overdue(unsaved: Unsaved) -> bool:
    return unsaved.seconds > _OVERDUE_SECONDS


def _unexpected(error: Exception) -> str:
    return f"A conversation was not saved, because of {error!r:.200}. Please report this."

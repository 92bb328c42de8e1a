"""Move a slot's state between the engine and a file."""

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tightfit import file_ops
from tightfit.conversations import files
from tightfit.conversations.checkpoints import worth_keeping
from tightfit.conversations.conversation import Conversation, Saved, SavedState
from tightfit.conversations.costs import checkpoint_room, state_size
from tightfit.conversations.origin import Origin, model_fingerprint
from tightfit.conversations.prompt import FEWEST_TOKENS
from tightfit.conversations.slots import Unsaved
from tightfit.conversations.state_file import (
    MEDIA,
    UnknownFormat,
    checksum,
    keep_checkpoints,
    read_contents,
    show_checkpoints,
)
from tightfit.conversations.store import Store
from tightfit.conversations.tokens import Tokens, common_prefix
from tightfit.engine.client import EngineClient, EngineRefusal
from tightfit.files.disk import sync
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.plan.caches import checkpoint_bytes
from tightfit.settings import Settings
from tightfit.units import MiB

T = TypeVar("T")


class StateTransfer:
    def __init__(
        self,
        engine: EngineClient,
        store: Store,
        model: Model,
        name: str,
        settings: Settings,
        origin: Origin,
    ) -> None:
        """It reads the model's files, and so blocks."""
        self.engine, self.store, self.settings = engine, store, settings
        self.model, self._name = model_fingerprint(model, engine.process.files.digest), name
        self._shape, self._origin = shape_of(model), origin
        # Our sizes may miss the state of an unknown architecture, which the engine then tells of.
        is_sized = checkpoint_bytes(self._shape, self.settings) > 0
        self.rewinds = not is_sized and (self._shape.known or engine.process.log.rewinds)
        self.has_checkpoints = not self.rewinds and settings.checkpoints > 0
        self.has_windows = any(layer.window for layer in self._shape.layers)

    def size_of(self, length: int) -> int:
        return state_size(self._shape, self.settings, length)

    def can_read(self, conversation: Conversation) -> bool:
        state, has_media = conversation.state, conversation.media_end > 0
        return state is not None and state.origin.suits(self._origin, has_media)

    async def write(self, slot: int, unsaved: Unsaved, partial: Path, shared: bool) -> Saved | None:
        """The state has no checksum yet. None if the slot turns out to hold something else."""
        try:
            count, size = await self.engine.save_slot(slot, partial.name)
        except EngineRefusal:
            count, size = 0, -1
        # The engine does not notice a write that fails as it closes the file.
        if size != partial.stat().st_size:
            raise OSError(None, "the engine could not write its state")
        if self.engine.process.files.changed():  # the state may be that of other weights
            return None
        room = 0 if self.rewinds else 2 * checkpoint_room(self._shape, self.settings) + MiB
        room = room if self._shape.known or self.rewinds else size
        contents = await asyncio.to_thread(read_contents, partial, count, room)
        checkpoints = None if self.rewinds else contents.checkpoints
        lineage = unsaved.prompt.lineage
        chat = lineage.root, lineage.answer, lineage.turn, bool(unsaved.tools)
        state = SavedState(self._origin, size, "", checkpoints, *chat)
        return self._describe(unsaved, contents.tokens, state, shared)

    def file(self, saved: Saved, partial: Path) -> None:
        """The slow half of a save, which the engine need not wait for. It blocks."""
        state = saved.conversation.state
        assert state
        try:
            kept = state.checkpoints and self._spread_checkpoints(saved, partial)
            size = partial.stat().st_size
            state = replace(state, size=size, checksum=checksum(partial), checkpoints=kept)
            with partial.open("ab") as file:
                sync(file)
            self.store.add(_with_state(saved, state), partial)
        finally:
            file_ops.discard(partial)

    def is_intact(self, conversation: Conversation) -> bool:
        """The engine aborts on a truncated state, and computes nonsense from an altered one."""
        state, path = conversation.state, self._path(conversation)
        assert state
        with suppress(FileNotFoundError, UnknownFormat):
            if checksum(path) == state.checksum:
                return True
            if state.checkpoints:  # a kill during `read` leaves some of them hidden
                show_checkpoints(path, len(state.checkpoints))
                return checksum(path) == state.checksum
        return False

    async def read(self, slot: int, saved: Saved, position: int) -> Saved | None:
        """Restore a state that is to serve up to `position`. Return what the slot then holds."""
        state, path = saved.conversation.state, self._path(saved.conversation)
        assert state
        shown, most = state.checkpoints or (), self.settings.checkpoints
        try:
            async with AsyncExitStack() as stack:
                if most and position in shown[:-most]:  # the engine would keep only later ones
                    with suppress(OSError, UnknownFormat):
                        count = shown.index(position) + 1
                        await asyncio.to_thread(show_checkpoints, path, count)
                        stack.push_async_callback(_show_again, path, len(shown))
                        shown = shown[:count]
                await self.engine.restore_slot(slot, path.name)
        except EngineRefusal:
            return None
        held = shown[-most:] if most else ()
        self.engine.process.log.slots[slot].checkpoints = frozenset(held)
        return saved if self.rewinds else _with_state(saved, replace(state, checkpoints=held))

    def _path(self, conversation: Conversation) -> Path:
        return self.store.folder / str(conversation.state_name)

    def _spread_checkpoints(self, saved: Saved, partial: Path) -> tuple[int, ...]:
        """Keep those that are worth their size, with the older ones of an earlier state."""
        own = saved.checkpoints_within(saved.tokens)
        found = self.store.states_starting_like(self.model, saved.tokens)
        lender = max(
            (each for each in found if self.can_read(each.conversation)),
            key=lambda each: len(each.checkpoints_within(saved.tokens)),
            default=saved,
        )
        wanted = worth_keeping((*own, *lender.checkpoints_within(saved.tokens)))
        with ExitStack() as stack:
            lent = None
            with suppress(OSError):  # it was removed since, or a virus scanner has it open
                if not set(wanted) <= set(own) and self.is_intact(lender.conversation):
                    lent = stack.enter_context(self._path(lender.conversation).open("rb"))
            kept = wanted if lent else worth_keeping(own)
            keep_checkpoints(partial, kept, lent)
        return kept

    def _describe(
        self, unsaved: Unsaved, tokens: Tokens, state: SavedState, shared: bool
    ) -> Saved | None:
        prompt, media_end, extra = unsaved.prompt, 0, 0
        asked = min(unsaved.prompt_length or len(prompt.tokens or tokens), len(tokens))
        if len(tokens) < FEWEST_TOKENS // 2:
            return None
        if MEDIA in tokens:
            if not (prompt.tokens and prompt.has_media and unsaved.prompt_length == asked):
                return None
            after_media = common_prefix(prompt.tokens[::-1], tokens[:asked][::-1])
            media_end, extra = len(prompt.tokens) - after_media, asked - len(prompt.tokens)
            tokens, asked = prompt.tokens + tokens[asked:], len(prompt.tokens)
        names = files.new_id(), prompt.title, self._name, self.model
        conversation = Conversation(*names, len(tokens), asked, state, shared, media_end, extra)
        return Saved(conversation, tokens, prompt.lineage, tools=prompt.tools)


def _with_state(saved: Saved, state: SavedState) -> Saved:
    return replace(saved, conversation=replace(saved.conversation, state=state))


async def _show_again(path: Path, count: int) -> None:
    with suppress(OSError, UnknownFormat):  # `is_intact` makes up for it
        await asyncio.to_thread(show_checkpoints, path, count)


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """The engine would finish it even if we left, and we would not know what its slot holds."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
        task.exception()  # which so counts as seen, if we were cancelled

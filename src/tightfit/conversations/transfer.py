"""Move a slot's state between the engine and a file."""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tightfit.conversations import files
from tightfit.conversations.conversation import Conversation, Saved, State
from tightfit.conversations.costs import checkpoint_room, state_size
from tightfit.conversations.origin import Origin, model_fingerprint
from tightfit.conversations.prompt import FEWEST_TOKENS
from tightfit.conversations.slots import Unsaved
from tightfit.conversations.state_file import MEDIA, checksum, read_contents
from tightfit.conversations.store import Store
from tightfit.conversations.tokens import Tokens, common_prefix
from tightfit.engine.client import EngineClient, EngineRefusal
from tightfit.model.disk import sync
from tightfit.model.model import Model
from tightfit.model.shape import shape_of
from tightfit.plan.caches import checkpoint_bytes
from tightfit.settings import Settings
from tightfit.units import MiB

T = TypeVar("T")


class Transfer:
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
        self.model, self._name = model_fingerprint(model), name
        self._shape, self._origin = shape_of(model), origin
        self.rewinds = not checkpoint_bytes(self._shape, self.settings)

    def size_of(self, length: int) -> int:
        return state_size(self._shape, self.settings, length)

    def can_read(self, conversation: Conversation) -> bool:
        fits = conversation.length + conversation.media_extra <= self.settings.context
        state, has_media = conversation.state, conversation.media_end > 0
        return fits and state is not None and state.origin.suits(self._origin, has_media)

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
        contents = await asyncio.to_thread(read_contents, partial, count, room)
        state = State(self._origin, size, "", None if self.rewinds else contents.checkpoints)
        return self._describe(unsaved, contents.tokens, state, shared)

    def file(self, saved: Saved, partial: Path) -> None:
        """The slow half of a save, which the engine need not wait for. It blocks."""
        assert saved.conversation.state
        try:
            state = replace(saved.conversation.state, checksum=checksum(partial))
            with partial.open("ab") as file:
                sync(file)
            self.store.add(replace(saved.conversation, state=state), saved.tokens, partial)
        finally:
            files.discard(partial)

    def is_intact(self, conversation: Conversation) -> bool:
        """The engine aborts on a truncated state, and computes nonsense from an altered one."""
        assert conversation.state
        try:
            found = checksum(self.store.folder / str(conversation.state_name))
        except FileNotFoundError:
            return False
        return found == conversation.state.checksum

    async def read(self, slot: int, conversation: Conversation) -> bool:
        """Return whether the engine accepted the state."""
        try:
            await self.engine.restore_slot(slot, str(conversation.state_name))
        except EngineRefusal:
            return False
        return True

    def _describe(
        self, unsaved: Unsaved, tokens: Tokens, state: State, shared: bool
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
        return Saved(
            Conversation(*names, len(tokens), asked, state, shared, media_end, extra), tokens
        )


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """The engine would finish it even if we left, and we would not know what its slot holds."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
        task.exception()  # which so counts as seen, if we were cancelled

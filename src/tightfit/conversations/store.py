"""The folder of saved conversations. Several servers may share one."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from tightfit.conversations import files
from tightfit.conversations.conversation import Conversation, Saved
from tightfit.conversations.index import Damaged, Index, Listed, open_index
from tightfit.conversations.reconcile import listed, reconcile
from tightfit.conversations.tokens import Tokens
from tightfit.home import home
from tightfit.units import GiB, format_size

DEFAULT_QUOTA = 20 * GiB
T = TypeVar("T")


def default_folder() -> Path:
    return home() / "conversations"


class Store:
    """Its methods block, and raise OSError when the disk fails them."""

    def __init__(self, folder: Path, quota: int = DEFAULT_QUOTA) -> None:
        self.folder, self.quota = folder.expanduser().absolute(), quota
        self._threads = threading.Lock()
        self._processes = FileLock(self.folder / "index.lock", mode=0o600)

    def ready_folder(self) -> Path:
        """An engine refuses to start with one that is missing."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.folder

    def tidy(self) -> None:
        """At a start: check the index against the records, and remove what a kill left."""

        def check(index: Index) -> None:
            index.verify()
            reconcile(self.folder, index)

        # In a container, a restarted server has the process id of the one that was killed.
        for path in list(self.ready_folder().glob(f"*.{os.getpid()}.part")):
            if files.PARTIAL.fullmatch(path.name):
                files.discard(path)
        self._indexed(check)

    def newest_first(self, limit: int = -1) -> list[Listed]:
        return self._indexed(lambda index: index.newest_first(limit))

    def totals(self) -> tuple[int, int]:
        return self._indexed(Index.totals)

    def starting_like(self, model: str, tokens: Tokens) -> list[Saved]:
        return self._indexed(lambda index: index.starting_like(model, tokens))

    def obstacle(self, size: int) -> str | None:
        """Why a state of about this size should not be written, and the way out."""
        disk = shutil.disk_usage(self.ready_folder())
        if size > self.quota:
            return (
                f"its state is larger than the store's {format_size(self.quota)}. "
                "Give a larger --conversations-size"
            )
        if size > disk.free - min(GiB, disk.total // 50):  # other programs need the last of it
            return (
                f"the disk that holds {self.folder} is full. "
                "Free some space, or choose another --conversations-dir"
            )
        return None

    def explain(self, error: OSError) -> str:
        return (
            f"Cannot keep conversations in {self.folder}: {error.strerror}. "
            "Check that disk, or choose another --conversations-dir."
        )

    def add(self, new: Conversation, tokens: Tokens, state_file: Path) -> None:
        """It takes the place and the id of the conversation that it continues."""
        self._indexed(lambda index: self._add(index, new, tokens, state_file))
        self.enforce_quota()

    def enforce_quota(self) -> None:
        def evict(index: Index) -> None:
            if index.totals()[1] > self.quota:
                room = self.quota
                for entry in index.newest_first():
                    room -= entry.bytes if entry.bytes <= self.quota else 0
                    if room < 0 or entry.bytes > self.quota:
                        self._remove(index, entry.conversation)

        self._indexed(evict)

    def mark_used(self, conversation: Conversation) -> None:
        with suppress(OSError):
            self._indexed(lambda index: self._touch(index, conversation))

    def drop_state(self, saved: Saved) -> bool:
        """The tokens stay. False if the state had been replaced or evicted anyway."""
        conversation = saved.conversation

        def drop(index: Index) -> bool:
            reconcile(self.folder, index)
            if saved not in index.starting_like(conversation.model, saved.tokens):
                return False
            files.discard(self.folder / str(conversation.state_name))
            self._write(index, replace(conversation, state=None), saved.tokens)
            return True

        with suppress(OSError):
            return self._indexed(drop)
        return True

    def remove(self, conversations: Collection[Conversation]) -> None:
        def remove_each(index: Index) -> None:
            for conversation in conversations:
                self._remove(index, conversation)
            reconcile(self.folder, index)  # a server may have saved a later state meanwhile

        self._indexed(remove_each)

    def clear(self) -> None:
        """Damaged records too, which nothing else removes."""

        def remove_all(index: Index) -> None:
            for path in list(self.folder.iterdir()):
                if files.RECORD.fullmatch(path.name):
                    path.unlink()
            reconcile(self.folder, index)

        self._indexed(remove_all)

    def _indexed(self, action: Callable[[Index], T]) -> T:
        path = self.ready_folder() / "index.sqlite"
        with self._threads, self._processes:
            with suppress(Damaged), open_index(path) as index:
                return action(index)
            with open_index(path, create=True) as index:
                reconcile(self.folder, index)
                return action(index)

    def _add(self, index: Index, new: Conversation, tokens: Tokens, state_file: Path) -> None:
        assert new.state
        replaced = []
        for saved in index.starting_like(new.model, tokens):
            old = saved.conversation
            if new.shared:
                replaced += [old] if old.shared and saved.tokens == tokens else []
            elif saved.common(tokens) == new.length and self._can_stand_in(old, new):
                self._touch(index, old)
                return
            elif saved.is_continued_by(tokens):
                replaced.append(old)
        if replaced:
            new = replace(new, id=max(replaced, key=lambda old: old.length).id)
        # In this order, a record on disk always names a whole state.
        state_file.replace(self.folder / str(new.state_name))
        try:
            self._write(index, new, tokens)
        except OSError:
            reconcile(self.folder, index)
            raise
        for old in replaced:
            if old.id != new.id:
                self._remove(index, old)
            elif old.state_name not in (None, new.state_name):
                files.discard(self.folder / str(old.state_name))

    def _can_stand_in(self, old: Conversation, new: Conversation) -> bool:
        """For one whose tokens it starts with."""
        assert new.state
        return bool(
            old.state
            and old.state.origin == new.state.origin
            and old.state.checkpoints is None
            and (self.folder / str(old.state_name)).exists()
        )

    def _write(self, index: Index, conversation: Conversation, tokens: Tokens) -> None:
        files.write_record(self.folder, conversation, tokens)
        self._stamp(conversation.id)
        index.put(listed(self.folder, conversation), tokens)

    def _touch(self, index: Index, conversation: Conversation) -> None:
        index.touch(conversation.id, self._stamp(conversation.id))

    def _stamp(self, id: str) -> int:
        """The file system's own clock can be too coarse to order two saves."""
        path, now = files.record_path(self.folder, id), time.time_ns()
        os.utime(path, ns=(now, now))
        return path.stat().st_mtime_ns

    def _remove(self, index: Index, conversation: Conversation) -> None:
        files.record_path(self.folder, conversation.id).unlink(missing_ok=True)
        if conversation.state_name:
            files.discard(self.folder / conversation.state_name)
        index.delete(conversation.id)

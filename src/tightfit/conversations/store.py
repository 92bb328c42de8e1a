"""The folder of saved conversations. Several servers may share one."""

import errno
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

from tightfit import file_ops
from tightfit.conversations import files
from tightfit.conversations.conversation import Conversation, Saved
from tightfit.conversations.eviction import evictions
from tightfit.conversations.index import Damaged, Index, Listed, open_index
from tightfit.conversations.lineage import Lineage
from tightfit.conversations.reconcile import listed, reconcile
from tightfit.conversations.tokens import Tokens
from tightfit.errors import BadInput
from tightfit.home import expand_user, home
from tightfit.units import GiB, format_size

DEFAULT_QUOTA = 20 * GiB
T = TypeVar("T")


def default_folder() -> Path:
    return home() / "conversations"


class Store:
    """Its methods block, and raise OSError when the disk fails them."""

    def __init__(self, folder: Path, quota: int = DEFAULT_QUOTA) -> None:
        self.folder, self.quota = expand_user(folder).absolute(), quota
        self._threads = threading.Lock()
        self._processes = FileLock(self.folder / "index.lock", mode=0o600)

    @property
    def chat_folder(self) -> Path:
        """The folder in which `run` keeps the text of its chats."""
        return self.folder / "chats"

    def keep_present_size(self) -> None:
        """Raise the quota to what the folder holds, which a server may have been allowed."""
        with suppress(OSError):
            self.quota = max(self.quota, self.totals()[1])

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
                file_ops.discard(path)
        self._indexed(check)

    def newest_first(self, limit: int = -1) -> list[Listed]:
        return self._indexed(lambda index: index.newest_first(limit))

    def totals(self) -> tuple[int, int]:
        return self._indexed(Index.totals)

    def states_starting_like(self, model: str, tokens: Tokens) -> list[Saved]:
        return self._indexed(lambda index: list(index.states_starting_like(model, tokens)))

    def earlier_with_tools(self, model: str, lineage: Lineage) -> Saved | None:
        """Return the saved turn that a chat goes on from, if that had tools."""
        for each in self._indexed(lambda index: list(index.of_root(lineage.root))):
            saved = each.conversation
            has_tools = saved.state and saved.state.has_tools
            if saved.model == model and has_tools and each.turn in lineage.earlier:
                return files.read_record(self.folder, saved.id)
        return None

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

    def add(self, new: Saved, state_file: Path) -> None:
        """It takes the place and the id of the conversation that it continues."""
        self._indexed(lambda index: self._add(index, new, state_file))
        self.enforce_quota()

    def enforce_quota(self) -> None:
        def evict(index: Index) -> None:
            is_over = index.totals()[1] > self.quota
            for entry, whole in evictions(index.newest_first(), self.quota) if is_over else ():
                if whole:
                    self._remove(index, entry.conversation)
                else:
                    self._remove_state(index, entry.conversation, entry.used)

        self._indexed(evict)

    def mark_used(self, conversation: Conversation) -> None:
        with suppress(OSError):
            self._indexed(lambda index: self._touch(index, conversation))

    def drop_state(self, saved: Saved) -> bool:
        """The tokens stay. False if the state had been replaced or evicted anyway."""
        conversation = saved.conversation

        def drop(index: Index) -> bool:
            reconcile(self.folder, index)
            if saved not in list(index.starting_like(conversation.model, saved.tokens)):
                return False
            self._remove_state(index, conversation)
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
                    file_ops.remove(path)
            reconcile(self.folder, index)

        self._indexed(remove_all)
        file_ops.discard_folder(self.chat_folder)

    def _indexed(self, action: Callable[[Index], T]) -> T:
        path = self.ready_folder() / "index.sqlite"
        with self._threads, self._processes:
            with suppress(Damaged), open_index(path) as index:
                return action(index)
            with open_index(path, create=True) as index:
                reconcile(self.folder, index)
                return action(index)

    def _add(self, index: Index, saved: Saved, state_file: Path) -> None:
        records = [files.record_path(self.folder, id) for id in saved.earlier_ids]
        if records and not any(path.exists() for path in records):
            return  # the user has removed the conversation since its last turn
        new, replaced, stand_ins = saved.conversation, [], []
        for each in index.starting_like(new.model, saved.tokens):
            has_it_all = not new.shared and each.common(saved.tokens) == new.length
            if has_it_all and self._can_stand_in(each.conversation, new):
                stand_ins.append(each.conversation)
            elif each.is_replaced_by(saved):
                replaced.append(each.conversation)
        if stand_ins:
            self._touch(index, stand_ins[0])
            return
        if replaced:
            new = replace(new, id=max(replaced, key=lambda old: old.length).id)
        # In this order, a record on disk always names a whole state.
        file_ops.rename(state_file, self.folder / str(new.state_name))
        try:
            self._write(index, replace(saved, conversation=new))
        except OSError:
            reconcile(self.folder, index)
            raise
        for old in replaced:
            if old.id != new.id:
                self._remove(index, old)
            elif old.state_name not in (None, new.state_name):
                file_ops.discard(self.folder / str(old.state_name))

    def _can_stand_in(self, old: Conversation, new: Conversation) -> bool:
        """For one whose tokens it starts with."""
        assert new.state
        return bool(
            old.state
            and old.state.origin == new.state.origin
            and old.state.checkpoints is None
            and (self.folder / str(old.state_name)).exists()
        )

    def _write(self, index: Index, saved: Saved, used: int | None = None) -> None:
        files.write_record(self.folder, saved)
        self._stamp(saved.conversation.id, used)
        index.put(listed(self.folder, saved.conversation), saved.tokens)

    def _touch(self, index: Index, conversation: Conversation) -> None:
        index.touch(conversation.id, self._stamp(conversation.id))

    def _stamp(self, id: str, used: int | None = None) -> int:
        """The file system's own clock can be too coarse to order two saves."""
        path, now = files.record_path(self.folder, id), used or time.time_ns()
        os.utime(path, ns=(now, now))
        return path.stat().st_mtime_ns

    def _remove_state(self, index: Index, old: Conversation, used: int | None = None) -> None:
        file_ops.discard(self.folder / str(old.state_name))
        bare = replace(old, state=None)
        self._write(index, Saved(bare, index.tokens_of(old.id)), used)

    def _remove(self, index: Index, conversation: Conversation) -> None:
        file_ops.remove(files.record_path(self.folder, conversation.id))
        if conversation.state_name:
            file_ops.discard(self.folder / conversation.state_name)
        index.delete(conversation.id)


def open_store(folder: Path | None, quota: int, say: Callable[[str], None]) -> Store | None:
    """Open and tidy a store. Only a fault of a folder that the user has named is an error."""
    store = Store(folder or default_folder(), quota)
    try:
        store.tidy()
    except OSError as error:
        if folder and error.errno != errno.ENOSPC:
            raise BadInput(store.explain(error)) from error
        say(store.explain(error))
        return store if store.folder.is_dir() else None
    return store

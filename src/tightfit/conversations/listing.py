"""Saved conversations as JSON. Its field names are part of the command-line contract."""

from typing import Any

from tightfit.conversations.index import Listed
from tightfit.conversations.store import Store


def store_json(store: Store, limit: int = -1) -> dict[str, Any]:
    count, size = store.totals()
    return {
        "folder": str(store.folder),
        "count": count,
        "bytes": size,
        "quota": store.quota,
        "saved": [conversation_json(entry) for entry in store.newest_first(limit)],
    }


def conversation_json(entry: Listed) -> dict[str, Any]:
    saved = entry.conversation
    return {
        "id": saved.id,
        "title": saved.title,
        "model": saved.model_name,
        "length": saved.length + saved.media_extra,
        "bytes": entry.bytes,
        "used": entry.used / 1e9,
        "has_state": saved.state is not None,
        "shared": saved.shared,
    }

"""The files of the store's folder. Only names of these forms are ever read or removed."""

import gzip
import json
import os
import re
import secrets
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import msgspec

from tightfit import file_ops
from tightfit.conversations.conversation import CHECKSUM, ID, Conversation, Saved
from tightfit.conversations.tokens import as_tokens

FORMAT = 1
RECORD = re.compile(rf"(?P<id>{ID})\.json\.gz")
STATE = re.compile(rf"(?P<id>{ID})\.{CHECKSUM}\.state")
PARTIAL = re.compile(rf"{ID}\.(?P<pid>\d{{1,9}})\.part")


def new_id() -> str:
    return secrets.token_hex(6)


def create_private(path: Path) -> None:
    """Whoever writes to it later, the engine or SQLite, leaves its permissions as they are."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def new_partial(folder: Path) -> Path:
    partial = folder / f"{new_id()}.{os.getpid()}.part"
    create_private(partial)
    return partial


def record_path(folder: Path, id: str) -> Path:
    return folder / f"{id}.json.gz"


def write_record(folder: Path, saved: Saved) -> None:
    """gzip brings the checksum."""
    fields = {"format": FORMAT, **asdict(saved.conversation), "tokens": saved.tokens.tolist()}
    if saved.tools:
        fields["state"]["tools"] = saved.tools
    record = record_path(folder, saved.conversation.id)
    with file_ops.replacing(record, new_partial(folder)) as partial:
        partial.write_bytes(gzip.compress(json.dumps(fields, separators=(",", ":")).encode(), 1))


def read_record(folder: Path, id: str) -> Saved | None:
    """None if it is damaged, or of a later format."""
    with suppress(OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError):
        fields = json.loads(gzip.decompress(record_path(folder, id).read_bytes()))
        if fields.pop("format") == FORMAT and fields["id"] == id:
            tokens = as_tokens(fields.pop("tokens"))
            tools = (fields["state"] or {}).get("tools")
            return Saved(msgspec.convert(fields, Conversation), tokens, tools=tools)
    return None

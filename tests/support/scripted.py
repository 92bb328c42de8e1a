"""A real engine with scripted answers."""

import json
import os
import shlex
import sys
from pathlib import Path

from support.native import missing


def real_engine():
    newest = os.environ.get("TIGHTFIT_TEST_MORE_SERVERS", "").split(os.pathsep)[0]
    return newest or missing("an engine in TIGHTFIT_TEST_MORE_SERVERS")


class ScriptedEngine:
    """Give `path` to --engine.

    Each chat that has tools gets the script's next step: a text, or a tool's name and arguments.
    A request for a summary gets one, and any other chat gets a title.
    """

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path = folder, folder / "llama-server"
        command = [sys.executable, "-m", "support.scripted_server", str(folder), real_engine()]
        tests = shlex.quote(str(Path(__file__).parents[1]))
        self.path.write_text(
            f'#!/bin/sh\nPYTHONPATH={tests} exec {shlex.join(command)} "$@"\n', encoding="utf-8"
        )
        self.path.chmod(0o755)
        self.follow()

    def follow(self, *steps):
        """Begin a script, and forget the earlier chats."""
        (self.folder / "script.json").write_text(json.dumps(steps), encoding="utf-8")
        (self.folder / "chats.jsonl").write_bytes(b"")

    def report(self, **timings):
        """Put these figures in place of the engine's own, in the timings of all later chats."""
        (self.folder / "timings.json").write_text(json.dumps(timings), encoding="utf-8")

    @property
    def chats(self):
        """Each has the `chat`, and its `kind`: turn, compaction, side or refused."""
        return list(map(json.loads, (self.folder / "chats.jsonl").read_bytes().splitlines()))

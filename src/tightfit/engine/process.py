"""An engine running in a child process, reachable on loopback by whoever has its key."""

import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Self

import httpx2

from tightfit.engine.api import Api
from tightfit.engine.command import Command
from tightfit.engine.driver import HOST
from tightfit.engine.failures import EngineFailure
from tightfit.engine.interruptible import INTERRUPTIBLE
from tightfit.engine.lifeline import spawn_tied
from tightfit.engine.log import Log
from tightfit.engine.vitals import Vitals
from tightfit.model.watch import FileWatch
from tightfit.native.job import Job

_POLL_SECONDS = 0.02
STILL_SECONDS_AT_START = 120
_OUT_OF_MEMORY = "std::bad_alloc"


class Engine:
    def __init__(self, echo: Callable[[str], None] | None = None, api: Api | None = None) -> None:
        self.api = api or Api()
        self.port = _free_port()
        self.key = secrets.token_urlsafe(32)
        self.job: Job | None = None
        self.log = Log()
        self.stopped_at: float | None = None
        self._echo = echo
        self.files = FileWatch()
        self._verdict: EngineFailure | None = None  # why we ended it
        self._cleanup, self._stopping = ExitStack(), threading.Lock()
        self.request_log = self.api.request_log
        if self.request_log:
            self._cleanup.callback(self.request_log.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"}

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._verdict is None and self._child.poll() is None

    @property
    def stopped(self) -> bool:
        return self.stopped_at is not None

    def client(self) -> httpx2.Client:
        """Without a time limit, since a long prompt takes many minutes; and past any proxy."""
        return httpx2.Client(
            base_url=self.url,
            headers=self.headers,
            timeout=None,
            trust_env=False,
            verify=False,
            event_hooks=INTERRUPTIBLE,
        )

    @property
    def failures(self) -> int:
        """How often our library has failed one of the engine's calls."""
        return self.job.failures if self.job else 0

    def take_job(self, job: Job) -> None:
        self.job = job
        self._cleanup.callback(job.close)

    def watch_files(self, paths: Iterable[Path]) -> None:
        self.files = FileWatch(paths)
        self._cleanup.callback(self.files.close)

    def start(
        self,
        command: Command,
        until: Callable[[], bool] | None = None,
        cancelled: Callable[[], bool] | None = None,
    ) -> None:
        """Return once the engine can generate, or `until` holds. Else leave no process behind."""
        try:
            self._spawn(command)
            with self.client() as client:
                self._wait(until or (lambda: _healthy(client)), cancelled)
        except BaseException:
            self.stop()
            raise
        if self.job:
            self.job.remove_file()

    def stop(self) -> None:
        with self._stopping:
            if hasattr(self, "_child") and self.alive:
                self._verdict = EngineFailure("stopped", "tightfit is shutting down.")
            self._cleanup.close()
            self.stopped_at = self.stopped_at or time.monotonic()

    def abort(self, verdict: EngineFailure) -> None:
        """End it as a crash would, with this as the cause."""
        self._verdict = verdict
        self._child.kill()

    def failure(self) -> EngineFailure:
        """Why the engine ended. Call it once it has, or when a connection to it broke."""
        if self._verdict:
            return self._verdict
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout=2)
        self._log_reader.join(timeout=2)
        return self.api.diagnose(list(self.log), self._child.returncode)

    def explain(self, message: str, failures_before: int) -> str:
        """Add what our library knows, if it has failed since the request began.

        The engine reports every failed graph with the same two words.
        """
        if not ("Compute error" in message and self.job and self.failures > failures_before):
            return self.api.explain(message)
        cause = self.job.read().last_failure
        if cause == _OUT_OF_MEMORY:
            return "The engine ran out of RAM. Close other programs, then send the request again."
        if not self.job.pager:
            return f"tightfit's CPU operators failed: {cause}. Start again with --no-kernels."
        return (
            f"The pager could not supply an expert: {cause}. "
            "Check the model's file and its disk, then send the request again."
        )

    def _spawn(self, command: Command) -> None:
        try:
            self._child = spawn_tied(
                command.arguments,
                self._cleanup,
                env=command.whole_environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise command.cannot_start(error) from error
        self._log_reader = threading.Thread(
            target=self._read_log, args=(self._child.stdout,), name="engine log", daemon=True
        )
        self._log_reader.start()
        assert self._child.stdin
        with suppress(OSError), self._child.stdin:  # its log says why it did not read
            self._child.stdin.write(command.stdin)

    def _read_log(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                line = self.log.add(raw.decode("utf-8", "replace").rstrip())
                if self._echo and line is not None:
                    self._echo(line)

    def _wait(self, ready: Callable[[], bool], cancelled: Callable[[], bool] | None) -> None:
        vitals, lines, due = Vitals(self.pid), 0, time.monotonic() + 1
        while not ready():
            if time.monotonic() >= due:
                vitals.tick(progressed=lines != self.log.count)
                lines, due = self.log.count, time.monotonic() + 1
            if vitals.still_seconds > STILL_SECONDS_AT_START:
                raise EngineFailure(
                    "hung",
                    f"The engine hung as it started: it did nothing for {STILL_SECONDS_AT_START} "
                    "seconds.\nCheck the GPU's driver, the model's disk and any RPC workers.",
                )
            if cancelled and cancelled():
                raise EngineFailure("hung", "The engine was stopped before it had started.")
            if not self.alive:
                failure = self.failure()
                if not ready():  # the rest of its log may have been all that was wanted
                    raise failure
            time.sleep(_POLL_SECONDS)


def _healthy(client: httpx2.Client) -> bool:
    try:  # NInfer accepts connections while it loads, and answers none
        return client.get("/health", timeout=1).status_code == 200
    except httpx2.TransportError:
        return False


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])

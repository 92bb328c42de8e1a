"""Start a server with only so much memory available, and time one request to it. Linux only."""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import httpx2
import psutil

ROOT = Path(__file__).parent.parent
TIGHTFIT = [sys.executable, "-m", "tightfit"]
STOCK = [sys.executable, str(ROOT / "benchmarks" / "stock.py")]


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    launched: float

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def kill(self) -> None:
        for process in self.processes():
            process.kill()

    def bytes_read(self) -> int:
        return sum(process.io_counters().read_bytes for process in self.processes())

    @contextmanager
    def stream(self, request: dict, route: str = "/completion") -> Iterator[Iterator[str]]:
        url = self.url + route
        with httpx2.stream(
            "POST", url, json=request, timeout=None, trust_env=False, verify=False
        ) as response:
            yield response.raise_for_status().iter_lines()

    def post(self, route: str, request: dict) -> None:
        with self.stream(request, route) as lines:
            list(lines)

    def status(self) -> dict:
        response = httpx2.get(f"{self.url}/tightfit/status", trust_env=False, verify=False)
        return response.json() if response.is_success else {}

    def pager(self) -> dict[str, float]:
        """Its counters; none from a bare engine, or with the pager off."""
        counters = self.status().get("pager") or {}
        return {name: value for name, value in counters.items() if type(value) in (int, float)}


@dataclass(frozen=True)
class Result:
    tokens: list[int]
    prompt_tokens: int  # those that were computed
    prefill_tps: float
    decode_tps: float  # without the first token
    first_token_seconds: float  # since the launch
    gaps: list[float]
    bytes_per_token: float
    bytes_read: int  # in the whole request
    pager: dict[str, float]  # its counters' growth for each generated token


def model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", type=Path)
    return parser


def bench(*arguments: object) -> dict:
    """The one result of a `tightfit bench`."""
    done = subprocess.run([*TIGHTFIT, "bench", *map(str, arguments), "--json"], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)["results"][0]


def squeezed(command: list[str], gib: float | None, model: Path) -> list[str]:
    """The command, run cold with `gib` available; or as it is for None."""
    if gib is None:
        return command
    squeeze = [sys.executable, str(ROOT / "tools" / "squeeze.py")]
    return [*squeeze, str(gib), "--evict", str(model), "--", *command]


@contextmanager
def started(
    command: list[str], model: Path, gib: float | None = None, environment: Mapping[str, str] = {}
) -> Iterator[Server]:
    """tightfit starts with an empty home, unless `environment` names another."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "TIGHTFIT_HOME": home, **environment}
        whole = squeezed([*command, "--port", str(port)], gib, model)
        process = psutil.Popen(whole, stdout=log, stderr=subprocess.STDOUT, env=env)
        try:
            launched = _launch_time(process, gib is not None)
            while not _healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(whole)} failed:\n{log.read().decode()[-2000:]}")
                time.sleep(0.05)
            yield Server(url, process, launched)
        finally:
            process.terminate()
            if process.wait() == 70:
                sys.exit("The run went over its memory, so its figures do not count.")


def _launch_time(process: psutil.Popen, under_squeeze: bool) -> float:
    """The clock starts once the ballast is in place and the server is squeeze's second child."""
    while under_squeeze and process.poll() is None and len(process.children()) < 2:
        time.sleep(0.01)
    return time.perf_counter()


def _healthy(url: str) -> bool:
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False, verify=False).status_code == 200
    return False


def random_prompt(length: int, vocabulary: int, seed: int | str = 0) -> list[int]:
    generator = random.Random(seed)
    return [generator.randrange(300, vocabulary) for _ in range(length)]


def complete(server: Server, prompt: list[int] | str, generate: int) -> Result:
    """Sampled with a fixed seed: greedy decoding can loop, which would flatter any cache."""
    request = {
        **{"prompt": prompt, "n_predict": generate, "ignore_eos": True},
        **{"temperature": 1, "seed": 1, "stream": True, "return_tokens": True},
    }
    tokens, times, read_before, pager_before = [], [], 0, {}
    read_at_start = server.bytes_read()
    with server.stream(request) as lines:
        for line in lines:
            if not line.startswith("data: "):
                continue
            event = json.loads(line[6:])
            if not event["stop"]:
                times.append(time.perf_counter())
                if not tokens:
                    read_before, pager_before = server.bytes_read(), server.pager()
                tokens += event["tokens"]
    steps = max(generate - 1, 1)
    return Result(
        tokens=tokens,
        prompt_tokens=event["timings"]["prompt_n"],
        prefill_tps=event["timings"]["prompt_per_second"],
        decode_tps=steps / (times[-1] - times[0]) if len(times) > 1 else 0.0,
        first_token_seconds=times[0] - server.launched,
        gaps=[later - earlier for earlier, later in pairwise(times)],
        bytes_per_token=(server.bytes_read() - read_before) / steps,
        bytes_read=server.bytes_read() - read_at_start,
        pager={
            name: (now - pager_before[name]) / steps
            for name, now in server.pager().items()
            if name in pager_before
        },
    )

"""Drive the real command, as a user would."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx2
import psutil
import pytest

TIGHTFIT = [sys.executable, "-m", "tightfit"]
posix_signals = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")


def tightfit(*arguments, **options):
    done = subprocess.run(
        [*TIGHTFIT, *map(str, arguments)], capture_output=True, encoding="utf-8", **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@dataclass
class Server:
    process: psutil.Popen
    url: str
    printed: str
    http: httpx2.Client

    def status(self):
        return self.http.get("/tightfit/status").raise_for_status().json()

    def models(self, field):
        return {each["name"]: each[field] for each in self.status()["models"]}

    def open_handles(self):
        return self.process.num_handles() if sys.platform == "win32" else self.process.num_fds()

    def complete(self, prompt, **fields):
        request = {"prompt": prompt, "n_predict": 24, "seed": 1, "temperature": 1}
        request |= {"ignore_eos": True, "return_tokens": True, "cache_prompt": False}
        return self.http.post("/completion", json=request | fields)

    @property
    def engine(self):
        return psutil.Process(self.status()["engine"]["pid"])


@contextmanager
def serving(*arguments, command=TIGHTFIT, **options):
    words = [*map(str, arguments)]
    end = words.index("--") if "--" in words else len(words)
    process = psutil.Popen(
        [*command, "serve", *words[:end], "--port", "0", *words[end:]],
        stderr=subprocess.PIPE,
        encoding="utf-8",
        **options,
    )
    try:
        printed = ""
        while not (address := re.search(r"Serving on (\S+)", printed)):
            line = process.stderr.readline()
            assert line, f"the server ended:\n{printed}"
            printed += line
        with httpx2.Client(base_url=address[1], timeout=300, trust_env=False) as http:
            yield Server(process, address[1], printed, http)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.communicate()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

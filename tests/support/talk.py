"""A chat client that keeps its history, and looks at the server's store."""

import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from support.command import eventually

# Without the engine's own cache in RAM, whatever is reused came from a slot or from disk.
FROM_DISK = ("-cram", "0", "--context", "8k")
TOOL_TEMPLATE = Path(__file__).parents[2] / "examples/templates/granite-tools.jinja"


def bitmap(seed):
    return b"P6 16 16 255 " + random.Random(seed).randbytes(16 * 16 * 3)


def words(seed, characters):
    """The stand-ins make a token of each character."""
    return "".join(random.Random(seed).choices("abcdefghij", k=characters))


@dataclass
class Talk:
    messages: list = field(default_factory=list)
    length: int = 0  # of the last prompt

    def say(self, server, content, **fields):
        """Returns the engine's timings, with the answer."""
        self.messages = [*self.messages, {"role": "user", "content": content}]
        request = {"messages": self.messages, "max_tokens": 6, "temperature": 0} | fields
        response = server.http.post("/v1/chat/completions", json=request)
        assert response.status_code == 200, response.text
        answer = response.json()
        self.messages = [*self.messages, answer["choices"][0]["message"]]
        self.length = answer["usage"]["prompt_tokens"]
        return answer["timings"] | {"message": self.messages[-1]}

    def copy(self, without_last=0):
        return Talk(self.messages[: len(self.messages) - without_last], self.length)


def send_or_leave(server, route, request, leaves_after):
    """Returns "left", "error" if the engine was killed, or else the answer's text."""
    try:
        with server.http.stream(
            "POST", route, json=request, timeout=leaves_after or 200
        ) as response:
            text = "left" if leaves_after else response.read().decode()
    except httpx2.ReadTimeout:
        assert leaves_after
        return "left"
    assert '"error"' not in text or "The engine was killed" in text
    return "error" if '"error"' in text else text


def saved(server):
    return server.status()["conversations"]["saved"]


def once_saved(server, talk):
    def find():
        title = talk.messages[-2]["content"][:100]
        return next((e for e in saved(server) if e["title"] == title and e["has_state"]), None)

    return eventually(find)


def warnings(server):
    return "\n".join(each["message"] for each in server.status()["warnings"])


def kill_everything(server):
    engine = server.engine
    server.process.kill()
    server.process.wait()
    while engine.is_running() and engine.status() != "zombie":
        time.sleep(0.01)

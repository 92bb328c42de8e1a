"""A llama-server whose answers to chats follow a script. See `ScriptedEngine`.

This process becomes the real engine, on another port. Its child passes all requests on to it. The
real engine templates, tokenises and reads each chat, or refuses it. Only the answer is replaced.
"""

import json
import os
import re
import secrets
import socket
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from pathlib import Path

from support.loopback import QuietHandler

SUMMARY = "<summary>The task is half done. Go on with its next step.</summary>"
ASKS_FOR_A_SUMMARY = re.compile(r"(create|provide|write|update) [^.]{0,40}summary", re.I)


def next_answer(folder, chat):
    """Return what kind of request this is, and the message that answers it."""
    if ASKS_FOR_A_SUMMARY.search(json.dumps(chat["messages"][-1])):
        return "compaction", {"content": SUMMARY}
    if not chat.get("tools"):
        return "side", {"content": "A title"}
    script = folder / "script.json"
    step, *rest = json.loads(script.read_bytes()) or ["The script has ended."]
    script.write_text(json.dumps(rest), encoding="utf-8")
    if isinstance(step, str):
        return "turn", {"content": step}
    name, arguments = step
    if name not in [tool["function"]["name"] for tool in chat["tools"]]:
        return "turn", {"content": f"I was not given the tool {name}."}
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{secrets.token_hex(8)}", "type": "function"}
    return "turn", {"tool_calls": [call | {"function": function}]}


class Handler(QuietHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        chat = json.loads(body) if self.path == "/v1/chat/completions" else None
        if chat:
            body = json.dumps(chat | {"n_predict": 1, "max_tokens": 1, "stream": True}).encode()
        headers = dict(self.headers) | {"Content-Length": str(len(body))}
        headers.pop("content-length", None)
        try:
            with closing(HTTPConnection("127.0.0.1", self.server.engine_port)) as engine:
                engine.request(self.command, self.path, body, headers)
                response = engine.getresponse()
                answer = response.read()
        except OSError:  # it has not opened its port yet
            return self._answer(503)
        if chat:
            answer = self._scripted(chat, answer, is_refused=response.status != 200)
        kind = response.getheader("content-type", "")
        return self._answer(response.status, answer, {"Content-Type": kind})

    def do_POST(self):
        self.do_GET()

    def _scripted(self, chat, answer, is_refused):
        lines = [line[6:] for line in answer.splitlines() if line.startswith(b"data: {")]
        chunks = list(map(json.loads, lines))
        if is_refused or "error" in chunks[-1]:
            self._log({"kind": "refused", "chat": chat})
            return answer
        kind, message = next_answer(self.server.folder, chat)
        self._log({"kind": kind, "chat": chat})
        if (timings := self.server.folder / "timings.json").exists():
            chunks[-1]["timings"] |= json.loads(timings.read_bytes())
        ending = next(i for i, chunk in enumerate(chunks) if chunk["choices"][0]["finish_reason"])
        reason = "tool_calls" if "tool_calls" in message else "stop"
        said = {"index": 0, "delta": {"role": "assistant", **message}, "finish_reason": None}
        last = {"index": 0, "delta": {}, "finish_reason": reason}
        scripted = [chunks[ending] | {"choices": [choice]} for choice in (said, last)]
        events = [*map(json.dumps, scripted + chunks[ending + 1 :]), "[DONE]"]
        return "".join(f"data: {each}\n\n" for each in events).encode()

    def _log(self, entry):
        with (self.server.folder / "chats.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps(entry) + "\n")


def main(folder, engine, *arguments):
    command = [engine, *arguments]
    if "--port" not in command:
        os.execv(engine, command)
    place = command.index("--port") + 1
    server = ThreadingHTTPServer(("127.0.0.1", int(command[place])), Handler)
    with socket.create_server(("127.0.0.1", 0)) as free:
        vars(server).update(folder=Path(folder), engine_port=free.getsockname()[1])
    command[place] = str(server.engine_port)
    watched, held = os.pipe()
    if os.fork():
        os.set_inheritable(held, True)
        os.execv(engine, command)
    os.close(held)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.read(watched, 1)  # until the engine has ended


if __name__ == "__main__":
    main(*sys.argv[1:])

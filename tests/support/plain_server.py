"""A server with OpenAI's chat route and nothing else. A word is a token."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from itertools import takewhile
from operator import eq

from support.loopback import QuietHandler


class Handler(QuietHandler):
    def do_GET(self):
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            return self._answer(401)
        listing = {"data": [{"id": name} for name in self.server.models]}
        found = self.path == "/v1/models"
        return self._answer(200, json.dumps(listing).encode()) if found else self._answer(404)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        known = {"model", "messages", "max_tokens", "stream", "stream_options", "seed"}
        if self.server.refusal or request.keys() - known - {"temperature"}:
            error = {"error": {"message": self.server.refusal or "unknown field"}}
            return self._answer(400, json.dumps(error).encode())
        words = request["messages"][0]["content"].split()[: self.server.context]
        cached = max(sum(takewhile(bool, map(eq, words, old))) for old in self.server.prompts)
        self.server.prompts.append(words)
        self.server.cached.append(cached)
        self.send_response(200)
        self.end_headers()
        if self.server.canned:
            return self.wfile.write(self.server.canned)
        count = request["max_tokens"]
        for index in range(count):
            time.sleep(0.001)
            self._event({"choices": [{"delta": {"reasoning" if index < 3 else "content": "a "}}]})
        usage = {"prompt_tokens": len(words), "completion_tokens": count}
        if self.server.tells_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return self._event({"choices": [], "usage": usage})

    def _event(self, event):
        self.wfile.write(b"data:" + json.dumps(event).encode() + b"\r\n\r\n")


@contextmanager
def plain_server(models=("plain",), key=None, refusal=None, tells_cached=True, **faults):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(models=models, key=key, refusal=refusal, tells_cached=tells_cached)
        vars(server).update({"context": None, "canned": None, **faults})
        server.prompts, server.cached = [[]], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

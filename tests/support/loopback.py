"""What the loopback servers share."""

from contextlib import suppress
from http.server import BaseHTTPRequestHandler


class QuietHandler(BaseHTTPRequestHandler):
    def _answer(self, status: int, body: bytes = b"", headers: dict | None = None) -> None:
        with suppress(ConnectionError):  # a client that has seen enough
            self.send_response(status)
            for key, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments) -> None:
        pass

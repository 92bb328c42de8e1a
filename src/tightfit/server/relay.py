"""Pass one request to the engine, and its answer back piece by piece."""

import asyncio
import json

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Send

from tightfit.engine.process import Engine
from tightfit.server.responses import error_event, error_response

_REQUEST_HEADERS = (b"accept", b"accept-encoding", b"content-type", b"if-none-match")
# Not the engine's CORS headers, which invite every web page; nor lengths, which may change.
_RESPONSE_HEADERS = (
    *(b"content-type", b"content-encoding", b"cache-control", b"etag", b"x-accel-buffering"),
    *(b"cross-origin-embedder-policy", b"cross-origin-opener-policy"),
)
# Inside a model's text the quotes would be escaped, so this matches only the engine's own error.
_COMPUTE_ERROR = b'"message":"Compute error."'


class Relay:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._client = httpx.AsyncClient(
            base_url=engine.url,
            headers={**engine.headers, "accept-encoding": "identity"},
            timeout=None,  # a long prompt takes many minutes
            # The engine gives each open connection a thread, and closes idle ones under us.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
            verify=False,  # plain HTTP on loopback: skip loading the certificates
        )

    async def forward(self, request: Request, send: Send) -> None:
        """Closing the connection to the engine is what makes it stop working on a request."""
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        answer = asyncio.create_task(self._answer(request, body, send))
        gone = asyncio.create_task(_until_disconnect(request.receive))
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            gone.cancel()
        await asyncio.wait((answer,))
        if not answer.cancelled():
            answer.result()

    async def _answer(self, request: Request, body: bytes, send: Send) -> None:
        url = httpx.URL(path=request.scope["path"], query=request.scope["query_string"] or None)
        headers = [pair for pair in request.headers.raw if pair[0] in _REQUEST_HEADERS]
        started, last = False, b""
        try:
            async with self._client.stream(
                request.method, url, content=body, headers=headers
            ) as response:
                passed = [p for p in response.headers.raw if p[0].lower() in _RESPONSE_HEADERS]
                status = response.status_code
                await send({"type": "http.response.start", "status": status, "headers": passed})
                started = True
                async for chunk in response.aiter_raw():
                    chunk = self._explained(chunk)
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx.TransportError:
            cause = str(await asyncio.to_thread(self._engine.failure))
            if not started:
                await error_response(502, cause)(request.scope, request.receive, send)
                return
            last = error_event(502, cause)
        await send({"type": "http.response.body", "body": last})

    def _explained(self, chunk: bytes) -> bytes:
        if _COMPUTE_ERROR not in chunk:
            return chunk
        message = json.dumps(self._engine.explain("Compute error."))
        return chunk.replace(_COMPUTE_ERROR, b'"message":' + message.encode())


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

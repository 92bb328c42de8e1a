"""HTTP to the engine, on a connection for each request that is closed however the request ends.

Closing is what makes the engine stop working. httpx's own transport leaves a connection open when
it is cancelled at the wrong moment.
"""

import asyncio
from collections.abc import AsyncIterator

import h11
import httpx

from tightfit.units import KiB


class EngineTransport(httpx.AsyncBaseTransport):
    """It never times out, since a long prompt takes many minutes."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            connection = _Connection(
                *await asyncio.open_connection(request.url.host, request.url.port)
            )
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        try:
            connection.send(request)
            while not isinstance(head := await connection.next_event(), h11.Response):
                pass
        except BaseException:
            await connection.aclose()
            raise
        return httpx.Response(head.status_code, headers=list(head.headers), stream=connection)


class _Connection(httpx.AsyncByteStream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.CLIENT)

    def send(self, request: httpx.Request) -> None:
        head = h11.Request(
            method=request.method, target=request.url.raw_path, headers=request.headers.raw
        )
        events = head, h11.Data(data=request.content), h11.EndOfMessage()
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))

    async def next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(64 * KiB))
        except (OSError, h11.RemoteProtocolError) as error:
            raise httpx.ReadError(str(error)) from error
        return event

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.next_event(), h11.Data):
            yield bytes(event.data)

    async def aclose(self) -> None:
        self._writer.transport.abort()  # which does not wait, and so cannot be interrupted

"""Pass a request that needs no translation to the engine, and its answer back."""

import httpx2
from starlette.requests import Request

from tightfit.server.reply import Reply
from tightfit.server.session import Session

_REQUEST_HEADERS = (b"accept", b"accept-encoding", b"content-type", b"if-none-match")
# Not the engine's CORS headers, which invite every web page.
_RESPONSE_HEADERS = (
    *(b"content-type", b"content-encoding", b"cache-control", b"etag"),
    *(b"cross-origin-embedder-policy", b"cross-origin-opener-policy"),
)


async def relay(session: Session, request: Request, body: bytes, reply: Reply) -> None:
    url = httpx2.URL(path=request.scope["path"], query=request.scope["query_string"] or None)
    headers = [pair for pair in request.headers.raw if pair[0] in _REQUEST_HEADERS]
    async with session.client.stream(request.method, url, content=body, headers=headers) as answer:
        whole = b"".join([chunk async for chunk in answer.aiter_raw()])
    passed = [pair for pair in answer.headers.raw if pair[0].lower() in _RESPONSE_HEADERS]
    reply.begin(answer.status_code, passed)
    reply.write(whole, last=True)

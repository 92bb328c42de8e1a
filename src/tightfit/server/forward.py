"""The engine's routes that need no translation. Slot and file actions are never among them."""

from contextlib import nullcontext

import httpx2

from tightfit.engine.client import Answer, EngineClient
from tightfit.server.apis.call import encode, model_of
from tightfit.server.gateway import Visit
from tightfit.server.scheduler import replayed

_REQUEST_HEADERS = (b"accept", b"accept-encoding", b"content-type", b"if-none-match")
# Not the engine's CORS headers, which invite every web page.
_RESPONSE_HEADERS = (
    *(b"content-type", b"content-encoding", b"cache-control", b"etag"),
    *(b"cross-origin-embedder-policy", b"cross-origin-opener-policy"),
)


@replayed
async def forward(visit: Visit) -> None:
    async with visit.gateway.scheduler.acquire(model_of(visit.fields)) as runner:
        runner.require_route("POST", visit.path)
        addressed = runner.engine.process.api.addressed(visit.fields)
        await _pass_on(visit, runner.engine, encode(addressed) if addressed else visit.body)


@replayed
async def forward_unread(visit: Visit) -> None:
    """Pass on a file of the chat page, or a form with audio, for which the engine picks a slot."""
    method = visit.request.method
    async with visit.gateway.scheduler.acquire(None) as runner:
        runner.require_route(method, visit.path)
        async with runner.slots.use_all() if method == "POST" else nullcontext():
            await _pass_on(visit, runner.engine, visit.body)


async def _pass_on(visit: Visit, engine: EngineClient, body: bytes) -> None:
    request = visit.request
    url = httpx2.URL(path=visit.path, query=request.scope["query_string"] or None)
    headers = [pair for pair in request.headers.raw if pair[0] in _REQUEST_HEADERS]
    answer: Answer = await engine.forward(request.method, url, body, headers)
    passed = [pair for pair in answer.headers if pair[0].lower() in _RESPONSE_HEADERS]
    visit.reply.begin(answer.status, passed)
    visit.reply.write(answer.body, last=True)

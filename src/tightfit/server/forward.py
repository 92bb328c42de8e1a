"""The engine's routes that need no translation. Slot and file actions are never among them."""

import httpx2

from tightfit.engine.client import Answer
from tightfit.server.apis.call import encode, model_of
from tightfit.server.chat_page import plain
from tightfit.server.gateway import Visit
from tightfit.server.oversize import check_size
from tightfit.server.refusal import Refusal
from tightfit.server.runner import Runner, State
from tightfit.server.scheduler import replayed

_REQUEST_HEADERS = (b"accept", b"content-type")
# Not the engine's CORS headers, which invite every web page.
_RESPONSE_HEADERS = (
    *(b"content-type", b"content-encoding", b"cache-control", b"etag"),
    *(b"cross-origin-embedder-policy", b"cross-origin-opener-policy"),
)


@replayed
async def forward(visit: Visit) -> None:
    async with visit.gateway.scheduler.acquire(model_of(visit.fields)) as runner:
        check_size(visit.fields, runner.settings.context)
        addressed = runner.engine.process.api.addressed(visit.fields)
        await _pass_on(visit, runner, encode(addressed) if addressed else visit.body)


@replayed
async def transcribe(visit: Visit) -> None:
    """Pass on a form with audio, for which the engine picks a slot."""
    async with visit.gateway.scheduler.acquire(None) as runner, runner.slots.use_all():
        await _pass_on(visit, runner, visit.body)


async def chat_page(visit: Visit) -> None:
    """Serve a file from what was kept, or from an engine that runs anyway."""
    gateway, headers = visit.gateway, visit.request.headers
    runners = [each for each in gateway.scheduler.runners if each.running]
    if not (answer := gateway.chat_page.files.get(visit.path)):
        if runners and not any(each.engine.has("/") for each in runners):
            runners[0].require_route("GET", visit.path)
        live = [each for each in runners if each.state is State.READY and each.engine.has("/")]
        if not live:
            raise Refusal(503, "This file comes from the engine, and none is loaded now.")
        answer = await gateway.chat_page.fetch(live[0].engine, visit.path)
    own = httpx2.Headers(answer.headers)
    if "gzip" not in headers.get("accept-encoding", ""):
        own.pop("content-encoding", None)
        answer = Answer(answer.status, own.raw, plain(answer))
    is_known = "etag" in own and own["etag"] == headers.get("if-none-match")
    _write(visit, answer._replace(status=304, body=b"") if is_known else answer)


async def _pass_on(visit: Visit, runner: Runner, body: bytes) -> None:
    runner.require_route("POST", visit.path)
    request, route = visit.request, runner.engine.process.api.route(visit.path)
    url = httpx2.URL(path=route, query=request.scope["query_string"] or None)
    headers = [pair for pair in request.headers.raw if pair[0] in _REQUEST_HEADERS]
    _write(visit, await runner.engine.forward("POST", url, body, headers))


def _write(visit: Visit, answer: Answer) -> None:
    passed = [pair for pair in answer.headers if pair[0].lower() in _RESPONSE_HEADERS]
    visit.reply.begin(answer.status, passed)
    visit.reply.write(answer.body, last=True)

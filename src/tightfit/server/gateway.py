"""The gateway's ASGI application: which request goes where."""

import asyncio
import json
from contextlib import nullcontext
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tightfit.conversations.prompt import title_of
from tightfit.conversations.store import Store
from tightfit.server import metrics
from tightfit.server.access import Access
from tightfit.server.activity import Activity
from tightfit.server.apis import GENERATING, translate
from tightfit.server.apis.call import encode
from tightfit.server.host import Host
from tightfit.server.limits import Admission, parse_object
from tightfit.server.page import PAGE_FILES, page_response
from tightfit.server.relay import relay
from tightfit.server.reply import Reply, exchange
from tightfit.server.responses import Refusal, error_response
from tightfit.server.routes import (
    DESCRIPTIONS,
    HEALTH,
    ONE_MODEL,
    TRANSCRIPTIONS,
    is_passed_through,
)
from tightfit.server.session import Session
from tightfit.server.status import status
from tightfit.server.turn import Turn


class Gateway:
    def __init__(self, access: Access, store: Store | None = None) -> None:
        self._access, self.store = access, store
        self.host, self.activity, self._admission = Host(), Activity(), Admission()

    async def connect(self, session: Session) -> None:
        self._admission.slots = self.activity.cliff.slots = session.settings.slots
        await self.host.connect(session)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if response := self._access.refusal(request) or await self._own_response(request):
            return await response(scope, receive, send)
        admitted = (
            self._admission.body_of(request) if request.method == "POST" else nullcontext(b"")
        )
        try:
            async with admitted as body:
                work = self._generate if scope["path"] in GENERATING else self._relay
                await exchange(partial(work, request, body), receive, send, self.host.stopping)
        except Refusal as refusal:
            await refusal.response(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _own_response(self, request: Request) -> Response | None:
        method, path, state = request.method, request.scope["path"], self.host.state
        if method == "GET" and path in PAGE_FILES:
            return page_response(path)
        if method == "GET" and path in ("/tightfit/status", "/metrics"):
            fields = await status(self.host, self.activity, self.store)
            if path == "/metrics":
                text = self.activity.metrics.render(fields)
                return Response(text, headers={"content-type": metrics.CONTENT_TYPE})
            return JSONResponse(fields)
        is_health = method in ("GET", "HEAD") and path in HEALTH
        is_one_model = method == "GET" and path.startswith(ONE_MODEL)
        if not (is_health or is_one_model or is_passed_through(method, path)):
            return error_response(404, f"tightfit does not serve {method} {path}.")
        if state == "loading":
            return error_response(503, "Loading model")
        if state == "stopped":
            return error_response(503, "tightfit is shutting down.")
        if is_health and state == "restarting":
            return error_response(503, "The engine is being restarted.")
        if is_health:
            return JSONResponse({"status": "ok"})
        # Front ends poll these, which must neither load an engine nor keep one loaded.
        if is_one_model:
            return _one_model(self.host.descriptions["/v1/models"], path.removeprefix(ONE_MODEL))
        if self.host.last and not (api := self.host.last.engine.api).route(path):
            return error_response(
                404,
                f"{api.name} has no {method} {path}. Use /v1/chat/completions, /v1/messages or "
                "/v1/responses, or serve a GGUF file. The live page is at /tightfit.",
            )
        if path in DESCRIPTIONS:
            return Response(self.host.descriptions[path], media_type="application/json")
        return None

    async def _generate(self, request: Request, body: bytes, reply: Reply) -> None:
        call = translate(route := request.scope["path"], parse_object(body))
        reply.streams = call.streams
        keep_alive = asyncio.create_task(reply.keep_alive(call.filler))
        try:
            with self.activity.request(route, title_of(call.request)) as entry:
                await self.host.use(lambda session: Turn(call, entry, session, reply).run())
        finally:
            keep_alive.cancel()

    async def _relay(self, request: Request, body: bytes, reply: Reply) -> None:
        transcribes = request.scope["path"] == TRANSCRIPTIONS
        fields = parse_object(body) if request.method == "POST" and not transcribes else None

        async def work(session: Session) -> None:
            addressed = None if fields is None else session.engine.api.addressed(fields)
            async with session.every_slot() if transcribes else nullcontext():
                await relay(session, request, encode(addressed) if addressed else body, reply)

        await self.host.use(work)


def _one_model(listing: bytes, id: str) -> Response:
    models = {each["id"]: each for each in json.loads(listing)["data"]}
    if id not in models:
        return error_response(404, f"There is no model {id!r} here, only {', '.join(models)}.")
    return JSONResponse(models[id])

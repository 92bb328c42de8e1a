"""The gateway as an ASGI application: what happens around every route's handler."""

from contextlib import nullcontext
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tightfit.server import resuming
from tightfit.server.gateway import Gateway, Visit
from tightfit.server.refusal import Refusal, refusal_for
from tightfit.server.reply import Reply, exchange
from tightfit.server.routes import ROUTES, QueuedRoute, View


def application(gateway: Gateway) -> ASGIApp:
    routes = [
        Route(path, _Endpoint(gateway, each), methods=[each.method] if each.method else None)
        for each in ROUTES
        for path in each.paths.split()
    ]
    router = Router(routes, redirect_slashes=False)
    return _with_cors(router, gateway.access.origin_pattern) if gateway.access.origins else router


def _with_cors(router: ASGIApp, pattern: str) -> ASGIApp:
    """Other origins go straight to the routes, whose refusal names the way out."""
    cors = CORSMiddleware(
        router,
        allow_origin_regex=pattern,
        allow_methods=("GET", "HEAD", "POST", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("retry-after",),
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = cors.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (cors if is_allowed else router)(scope, receive, send)

    return choose


@dataclass(frozen=True)
class _Endpoint:
    gateway: Gateway
    route: View | QueuedRoute

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, route = Request(scope, receive), self.route
        try:
            self.gateway.access.check(request, route.public)
            if isinstance(route, QueuedRoute):
                return self._report(request, await self._work(route, request, send))
            response = await route.handler(self.gateway, request)
        except ClientDisconnect:
            return None
        except Exception as error:
            self._report(request, refusal := refusal_for(error))
            response = route.framing.error_response(refusal)
        return await response(scope, receive, send)

    def _report(self, request: Request, refusal: Refusal | None) -> None:
        """A 503 to a GET only tells the server's state, which is what a poll is for."""
        if refusal and not (request.method in ("GET", "HEAD") and refusal.status == 503):
            self.gateway.activity.note_failure(request.method, request.scope["path"], refusal)

    async def _work(self, route: QueuedRoute, request: Request, send: Send) -> Refusal | None:
        gateway, scheduler = self.gateway, self.gateway.scheduler
        if not route.public:  # the chat page has its own way to say that a model is loading
            scheduler.require_open()
        slots = sum(each.settings.slots for each in scheduler.runners if each.is_loaded)
        admitted = gateway.admission.body_of(request, slots, route.brief)
        async with admitted if request.method == "POST" else nullcontext(b"") as body:

            async def work(reply: Reply) -> None:
                await route.handler(Visit(gateway, request, body, reply))

            if route.resumable and (id := resuming.marked_id(request, body)):
                return await resuming.kept_exchange(gateway, id, work, request, send)
            return await exchange(work, request.receive, send, scheduler.stopping, route.framing)

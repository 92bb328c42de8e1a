"""The gateway's ASGI application."""

from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tightfit.plan.export import plan_json
from tightfit.runtime.launch import Running
from tightfit.server.access import Access
from tightfit.server.relay import Relay
from tightfit.server.responses import error_response
from tightfit.server.routes import HEALTH, is_passed_through


class Gateway:
    """Answers 503 until it is given an engine."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._running: Running | None = None
        self._relay: Relay | None = None

    def connect(self, running: Running) -> None:
        self._relay = Relay(running.engine)
        self._running = running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if response := self._access.refusal(request) or self._own_response(request):
            await response(scope, receive, send)
        elif self._relay:
            await self._relay.forward(request, send)

    def _own_response(self, request: Request) -> Response | None:
        method, path = request.method, request.scope["path"]
        if method == "GET" and path == "/tightfit/status":
            return JSONResponse(self._status())
        is_health = method in ("GET", "HEAD") and path in HEALTH
        if not is_health and not is_passed_through(method, path):
            return error_response(404, f"tightfit does not serve {method} {path}.")
        if self._running is None:
            return error_response(503, "Loading model")
        if not self._running.engine.alive:
            return error_response(503, "The engine has stopped.")
        return JSONResponse({"status": "ok"}) if is_health else None

    def _status(self) -> dict[str, Any]:
        if self._running is None:
            return {"state": "loading"}
        engine = self._running.engine
        return {
            "state": "ready" if engine.alive else "stopped",
            "model": {"name": self._running.alias, "path": str(self._running.model.path)},
            "engine": {"name": self._running.engine_name, "pid": engine.pid},
            "plan": plan_json(self._running.plan),
            "pager": asdict(engine.pager.read()) if engine.pager else None,
        }

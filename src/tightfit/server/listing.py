"""The routes that describe the models. Front ends poll them, so they keep none loaded."""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tightfit.engine.api import Json
from tightfit.server.gateway import Gateway
from tightfit.server.refusal import Refusal
from tightfit.server.runner import Runner, RunnerState

# Clients look for the context's length under the name that their usual server gives it: vLLM,
# OpenRouter, Groq or Anthropic.
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")


async def health(gateway: Gateway, request: Request) -> Response:
    gateway.scheduler.require_open()
    for runner in gateway.scheduler.runners:
        if runner.state is RunnerState.RESTARTING:
            raise Refusal(503, "The engine is being restarted.")
        if runner.state is RunnerState.STALLED:
            raise Refusal(503, "The engine makes no progress. It is restarted unless it goes on.")
        if runner.is_damaged:
            raise Refusal(503, "The model's file has changed. It is loaded again once it is whole.")
    return JSONResponse({"status": "ok"})


async def models(gateway: Gateway, request: Request) -> Response:
    gateway.scheduler.require_open()
    runners = gateway.scheduler.runners
    engines_own = runners[0].listing if len(runners) == 1 else {}
    return JSONResponse(engines_own | {"object": "list", "data": list(map(_entry, runners))})


async def one_model(gateway: Gateway, request: Request) -> Response:
    (scheduler := gateway.scheduler).require_open()
    if not (runner := scheduler.named(id := request.path_params["id"])):
        names = ", ".join(each.name for each in scheduler.runners)
        raise Refusal(404, f"There is no model {id!r} here, only {names}.")
    return JSONResponse(_entry(runner))


async def props(gateway: Gateway, request: Request) -> Response:
    """Only an engine knows these, so a model that has never been loaded has none."""
    runner = gateway.scheduler.find(name := request.query_params.get("model"), None)
    runner = runner if name or runner.running else gateway.scheduler.current
    if not runner.running:
        raise Refusal(503, f"{runner.name} has not been loaded yet. Send it a request first.")
    runner.require_route("GET", "/props")
    # The side slot serves no request beside another, so clients must not count on it.
    return JSONResponse(runner.props | ({"total_slots": 1} if runner.settings.side_slot else {}))


def _entry(runner: Runner) -> Json:
    created = 0
    with suppress(OSError):
        created = int(runner.loader.model.path.stat().st_mtime)
    own = {"id": runner.name, "object": "model", "created": created, "owned_by": "tightfit"}
    entry = dict(runner.listing["data"][0]) | {"id": runner.name} if runner.listing else own
    if not (context := runner.context):
        return entry
    return {"meta": {"n_ctx": context}} | entry | dict.fromkeys(_CONTEXT_FIELDS, context)

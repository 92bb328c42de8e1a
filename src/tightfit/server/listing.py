"""The routes that describe the models. Front ends poll them, so they never load one."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tightfit.server.gateway import Gateway
from tightfit.server.refusal import Refusal
from tightfit.server.runner import State


async def health(gateway: Gateway, request: Request) -> Response:
    gateway.scheduler.require_open()
    for runner in gateway.scheduler.runners:
        if runner.state is State.RESTARTING:
            raise Refusal(503, "The engine is being restarted.")
        if runner.state is State.STALLED:
            raise Refusal(503, "The engine makes no progress. It is restarted unless it goes on.")
        if runner.is_damaged:
            raise Refusal(503, "The model's file has changed. It is loaded again once it is whole.")
    return JSONResponse({"status": "ok"})


async def models(gateway: Gateway, request: Request) -> Response:
    return JSONResponse(gateway.scheduler.find(None).listing)


async def one_model(gateway: Gateway, request: Request) -> Response:
    listed = {each["id"]: each for each in gateway.scheduler.find(None).listing["data"]}
    if (id := request.path_params["id"]) not in listed:
        raise Refusal(404, f"There is no model {id!r} here, only {', '.join(listed)}.")
    return JSONResponse(listed[id])


async def props(gateway: Gateway, request: Request) -> Response:
    runner = gateway.scheduler.find(None)
    runner.require_route("GET", "/props")
    return JSONResponse(runner.props)

"""`/tightfit/status` and `/metrics`."""

import asyncio
from contextlib import suppress
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tightfit.conversations.listing import store_json
from tightfit.engine.api import Json
from tightfit.plan.export import plan_json
from tightfit.server import metrics
from tightfit.server.gateway import Gateway
from tightfit.server.runner import Runner, RunnerState

_CONVERSATIONS_SHOWN = 50


async def as_json(gateway: Gateway, request: Request) -> Response:
    return JSONResponse(await _status(gateway))


async def as_metrics(gateway: Gateway, request: Request) -> Response:
    text = gateway.activity.metrics.render(await _status(gateway))
    return Response(text, headers={"content-type": metrics.CONTENT_TYPE})


async def _status(gateway: Gateway) -> Json:
    scheduler, activity, store, saved = gateway.scheduler, gateway.activity, gateway.store, None
    with suppress(OSError):  # which saving reports
        saved = await asyncio.to_thread(store_json, store, _CONVERSATIONS_SHOWN) if store else None
    runner = scheduler.current if scheduler.is_started else None
    open_requests = list(reversed(activity.open.values()))
    if saved:
        saved["stopped"] = runner and runner.why_nothing_is_saved
    return {
        "state": runner.state if runner else RunnerState.LOADING,
        "problem": runner and runner.problem,
        "restarts": sum(each.restarts for each in scheduler.runners),
        "waiting": sum(entry.state == "waiting" for entry in open_requests),
        "prompt_speed_fallen": any(each.cliff.fallen for each in scheduler.runners),
        "warnings": [{"time": time, "message": text} for time, text in [*activity.warnings]],
        "requests": [entry.as_json() for entry in (*open_requests, *activity.ended)],
        "conversations": saved,
        **(_engine_fields(runner) if runner else {}),
        "models": [_model_fields(each) for each in scheduler.runners],
    }


def _model_fields(runner: Runner) -> Json:
    fields = {"engine": None, "plan": None, "pager": None, "kernels": None} | _engine_fields(runner)
    fields.pop("model", None)
    return fields | {
        "name": runner.name,
        "path": str(runner.loader.model.path),
        "role": runner.role,
        "state": runner.state,
        "problem": runner.problem,
        "context": runner.context,
        "loads": runner.loads,
        "restarts": runner.restarts,
        "busy": len(runner.users),
        "waiting": len(runner.waiting),
    }


def _engine_fields(runner: Runner) -> Json:
    if not (running := runner.running):
        return {}
    is_up = runner.is_up
    job = running.engine.job if is_up else None
    pager, kernels = (job.pager, job.kernels) if job else (None, None)
    return {
        "model": {"name": runner.name, "path": str(running.model.path)},
        "engine": {
            "name": running.survey.driver.name,
            "pid": running.engine.pid if is_up else None,
        },
        "plan": plan_json(running.plan),
        "pager": asdict(pager) if pager else None,
        "kernels": asdict(kernels) if kernels else None,
    }

"""Ollama's routes: those that generate, load or unload, and those that describe the models."""

import asyncio
import hashlib
import math
import time
from collections import Counter
from contextlib import suppress
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tightfit.engine.api import Json
from tightfit.engine.client import EngineRefusal
from tightfit.families import family_of
from tightfit.model.quants import QUANTS
from tightfit.runtime.sharing import size_of
from tightfit.server.apis import ollama
from tightfit.server.apis.call import encode, model_of
from tightfit.server.gateway import Gateway, Visit
from tightfit.server.generate import run_call
from tightfit.server.refusal import Refusal
from tightfit.server.runner import TICK_SECONDS, Runner

API_VERSION = "0.13.0"  # of Ollama, by which its clients decide what they may send
_FOR_EVER = 100 * 365 * 24 * 3600
_TYPE_NAMES = {quant.number: name.upper() for name, quant in QUANTS.items()}


async def generate(visit: Visit) -> None:
    """Handle /api/chat and /api/generate."""
    body, call = visit.fields, ollama.parse(visit.path, visit.fields)
    runner = visit.gateway.scheduler.find(model_of(body), "chat" if call else None)
    if call and call.request.get("repeat_last_n") == -1:  # Ollama's word for the whole context
        call.request["repeat_last_n"] = runner.context
    if names := ollama.unread_options(body):
        runner.warn_once(f"These options of a request were left out: {', '.join(names):.200}.")
    try:
        await (run_call(call, visit) if call else _load_or_unload(runner, visit))
    except EngineRefusal as refusal:  # Ollama has no 501 for what a model cannot do
        refusal.status = 400 if refusal.status == 501 else refusal.status
        raise
    finally:
        asked = (body.get("options") or {}).get("num_ctx") or 0
        if runner.running and asked > (context := runner.settings.context):
            runner.warn(
                f"A request asked for a num_ctx of {asked:,}, and the context is {context:,}. "
                "It is planned at the start, so raise it with --context."
            )


async def api_version(gateway: Gateway, request: Request) -> Response:
    return JSONResponse({"version": API_VERSION, "tightfit": version("tightfit")})


async def tags(gateway: Gateway, request: Request) -> Response:
    gateway.scheduler.require_open()
    return JSONResponse({"models": [_listed(runner) for runner in gateway.scheduler.runners]})


async def loaded(gateway: Gateway, request: Request) -> Response:
    gateway.scheduler.require_open()
    runners = [each for each in gateway.scheduler.runners if each.is_up]
    return JSONResponse({"models": [_listed(runner) | _load(runner) for runner in runners]})


async def show(visit: Visit) -> None:
    name = model_of(visit.fields) or model_of({"model": visit.fields.get("name")})
    runner = visit.gateway.scheduler.find(name, None)
    model = runner.loader.model
    info = {key: value for key, value in model.metadata.items() if _is_brief(value)}
    info["general.parameter_count"] = _parameters(runner)
    if context := runner.context:  # clients fill this much, so it is what a request really gets
        info[f"{model.architecture}.context_length"] = context
    shown = {"modified_at": _listed(runner)["modified_at"], "details": _details(runner)}
    shown |= {"model_info": info, "capabilities": _capabilities(runner), "modelfile": ""}
    shown |= {"template": _template(runner), "parameters": f"num_ctx {context}" if context else ""}
    visit.reply.write(encode(shown), last=True)


async def unknown(gateway: Gateway, request: Request) -> Response:
    raise Refusal(
        404,
        f"tightfit does not serve {request.method} {request.scope['path']}. Fetch a model with "
        "`tightfit pull`, and name it to `tightfit serve`.",
    )


async def _load_or_unload(runner: Runner, visit: Visit) -> None:
    if (seconds := ollama.keep_alive_of(visit.fields)) != 0:
        async with runner.use():
            runner.keep_for(seconds)
    elif runner.is_up:
        runner.keep_for(0)
        while runner.is_loaded and not (runner.users or runner.waiting):
            await asyncio.sleep(TICK_SECONDS)
    lines = ollama.AnswerLines(visit.fields, visit.path == "/api/chat")
    reason = "unload" if seconds == 0 else "load"
    visit.reply.write(lines.line(done=True, done_reason=reason), last=True)


def _listed(runner: Runner) -> Json:
    model, modified = runner.loader.model, 0.0
    with suppress(OSError):
        modified = model.path.stat().st_mtime
    size = sum(shard.weight_bytes for shard in model.shards)
    return {
        "name": runner.name,
        "model": runner.name,
        "modified_at": ollama.timestamp(modified),
        "size": size,
        # Clients only compare it, and a real checksum would take minutes.
        "digest": hashlib.sha256(repr((runner.name, size, modified)).encode()).hexdigest(),
        "details": _details(runner),
    }


def _load(runner: Runner) -> Json:
    assert runner.running
    memory, idle = size_of(runner.running.plan), runner.idle_seconds
    since = 0 if runner.users else time.monotonic() - runner.last_used
    left = _FOR_EVER if idle is None else min(idle - since, _FOR_EVER)
    return {
        "size": memory.ram + memory.vram,
        "size_vram": memory.vram,
        "expires_at": ollama.timestamp(time.time() + left),
        "context_length": runner.settings.context,
    }


def _details(runner: Runner) -> Json:
    model, parameters = runner.loader.model, _parameters(runner)
    by_type: Counter[int] = Counter()
    for tensor in model.tensors.values():
        by_type[tensor.type] += tensor.size
    commonest = max(by_type, key=by_type.__getitem__, default=-1)
    return {
        "parent_model": "",
        "format": family_of(model).ending.removeprefix("."),
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": f"{parameters / 1e9:.1f}B"
        if parameters >= 1e9
        else f"{parameters / 1e6:.0f}M",
        "quantization_level": _TYPE_NAMES.get(commonest, "unknown"),
    }


def _parameters(runner: Runner) -> int:
    return sum(math.prod(tensor.shape) for tensor in runner.loader.model.tensors.values())


def _template(runner: Runner) -> str:
    stated = runner.loader.model.metadata.get("tokenizer.chat_template", "")
    return str(runner.props.get("chat_template", stated))


def _capabilities(runner: Runner) -> list[str]:
    """Until an engine has said which it has, they are judged by the template's words."""
    if runner.role != "chat":
        return [runner.role]
    template = _template(runner)
    is_unseen = not template or (
        not runner.running and "chat_template" in runner.loader.goal.pinned
    )
    has = {
        "completion": True,
        "tools": runner.parses_tool_calls
        if runner.running
        else is_unseen or "tool_call" in template,
        "vision": runner.settings.vision if runner.running else runner.loader.model.projector,
        "thinking": any(word in template for word in ("<think>", "enable_thinking", "reasoning")),
    }
    return [name for name, present in has.items() if present]


def _is_brief(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) or (isinstance(value, str) and len(value) < 200)

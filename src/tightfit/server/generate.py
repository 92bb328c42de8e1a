"""A request for tokens, from its route to the engine and back."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from tightfit.conversations.prompt import Prompt, chat_prompt, raw_prompt, rough_length, title_of
from tightfit.engine.api import Json
from tightfit.server.activity import RequestRecord
from tightfit.server.apis.call import Call
from tightfit.server.apis.thinking import leaving_room
from tightfit.server.defaults import with_samplers, with_thinking
from tightfit.server.fitting import fetch_pictures, fit_call
from tightfit.server.gateway import Visit
from tightfit.server.oversize import check_prompt
from tightfit.server.refusal import Refusal
from tightfit.server.reply import Reply
from tightfit.server.runner import Runner
from tightfit.server.scheduler import Scheduler, replayed
from tightfit.settings import Settings
from tightfit.templates.fit import Fitted


@replayed
async def answer(scheduler: Scheduler, call: Call, entry: RequestRecord, reply: Reply) -> None:
    """Take a request through its model, its prompt and its slot to the engine."""
    async with scheduler.acquire(call.model) as runner:
        runner.keep_for(call.keep_alive)
        fitted, prompt = await _read_prompt(runner, call, entry)
        async with (
            runner.slots.use(call, prompt, entry) as generate_in_slot,  # saves and restores
            aclosing(generate_in_slot(fitted.request)) as chunks,
        ):
            async for chunk in chunks:
                fitted.restore_names(chunk)
                reply.write(call.take(chunk))
                if "prompt_progress" not in chunk:
                    entry.note_answer(call.timings, call.reasoning_tokens)
        reply.write(call.finish(), last=True)
        runner.note_speed(entry)


async def generate(parse: Callable[[str, Json], Call], visit: Visit) -> None:
    """Handle a route that generates. `parse` is its API."""
    await run_call(parse(visit.path, visit.fields), visit)


async def run_call(call: Call, visit: Visit) -> None:
    """Answer a call, while the status shows it and fillers keep its connection alive."""
    gateway, reply = visit.gateway, visit.reply
    runner = gateway.scheduler.find(call.model)
    reply.serve(call)
    keep_alive = asyncio.create_task(reply.keep_alive(call.filler))
    try:
        with gateway.activity.request(visit.path, runner.name, title_of(call.request)) as entry:
            await fetch_pictures(call, runner, visit)
            await answer(gateway.scheduler, call, entry, reply)
    finally:
        keep_alive.cancel()


def _check_adapters(asked: object, settings: Settings) -> None:
    """Refuse other scales than the server's, whose cache would pass for one made with those."""
    own = [{"id": id, "scale": scale} for id, (_, scale) in enumerate(settings.adapters)]
    if own and asked and asked != own:
        raise Refusal(
            400,
            f"A request cannot change the LoRAs, which are {json.dumps(own)}. Leave out `lora`. "
            "To choose among LoRAs, serve the model once for each, under its own name in --config.",
        )


async def _read_prompt(runner: Runner, call: Call, entry: RequestRecord) -> tuple[Fitted, Prompt]:
    """Fit the request to the model, and return it with its tokens."""
    engine, settings = runner.engine, runner.settings
    runner.require_route("POST", call.path)
    _check_adapters(call.request.get("lora"), settings)
    await check_prompt(engine, call.request, settings.context)
    if not call.is_chat:
        prompt = await raw_prompt(engine, call.request, always=settings.kv_unified)
        entry.prompt_tokens = len(prompt.tokens or ()) or None
        return Fitted(with_samplers(call.request, settings)), prompt
    # The tokens come from the request as it was sent, so a saved one knows a picture by address.
    fitted, request = await fit_call(call, runner)
    if engine.has("/tokenize"):
        prompt = await chat_prompt(engine, fitted.request, always=settings.kv_unified)
        tools, prompt = await runner.slots.earlier_tools(prompt)
        prompt = replace(prompt, question_length=call.question_length)
        request, length = request | tools, len(prompt.tokens or ())
    else:
        prompt, length = Prompt(), await rough_length(engine, fitted.request)
    entry.prompt_tokens = length or None
    asked = with_thinking(call.request, settings)
    request = leaving_room(request, settings.context - length, settings, asked)
    return replace(fitted, request=with_samplers(request, settings)), prompt

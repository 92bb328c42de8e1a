"""Requests for vectors and for rankings."""

import math
from array import array

from tightfit.server.apis.call import model_of
from tightfit.server.apis.embeddings import EmbeddingCall, Input, RerankCall
from tightfit.server.gateway import Visit
from tightfit.server.oversize import MOST_BYTES_PER_TOKEN
from tightfit.server.refusal import Refusal
from tightfit.server.runner import Runner
from tightfit.server.scheduler import replayed

_AT_ONCE = 16  # inputs; so that a long list neither holds up others nor fills the engine's memory
MOST_NUMBERS = 2**23  # in one answer


async def embed(parse: type[EmbeddingCall], visit: Visit) -> None:
    call, gateway = parse(visit.fields), visit.gateway
    runner = gateway.scheduler.find(call.model, "embedding")
    title = f"{len(call.inputs):,} to embed"
    with gateway.activity.request(visit.path, runner.name, title) as entry:
        await _embed(visit, call)
        entry.prompt_tokens = entry.prompt_tokens_read = call.tokens
    visit.reply.write(call.answer(runner.name), last=True)


async def rerank(visit: Visit) -> None:
    call, gateway = RerankCall(visit.fields), visit.gateway
    runner = gateway.scheduler.find(model_of(visit.fields), "rerank")
    title = f"{len(call.documents):,} to rank"
    with gateway.activity.request(visit.path, runner.name, title) as entry:
        await _rerank(runner, call)
        entry.prompt_tokens = entry.prompt_tokens_read = call.tokens
    visit.reply.write(call.answer(runner.name), last=True)


@replayed
async def _embed(visit: Visit, call: EmbeddingCall) -> None:
    async with visit.gateway.scheduler.acquire(call.model, "embedding") as runner:
        runner.keep_for(call.keep_alive)
        while group := call.inputs[len(call.vectors) : len(call.vectors) + _AT_ONCE]:
            inputs = [await _fitted(runner, each, call.truncates) for each in group]
            answer = await runner.engine.embed(inputs)
            call.tokens += answer["usage"]["prompt_tokens"]
            for each in sorted(answer["data"], key=lambda each: each["index"]):
                call.vectors.append(_shortened(each["embedding"], call.dimensions))
            if (most := MOST_NUMBERS // len(call.vectors[0])) < len(call.inputs):
                raise Refusal(413, f"A request may have {most:,} inputs. Send fewer at a time.")


@replayed
async def _rerank(runner: Runner, call: RerankCall) -> None:
    async with runner.use():
        while group := call.documents[len(call.scores) : len(call.scores) + _AT_ONCE]:
            for text in (call.query, *group):
                await _fitted(runner, text, truncates=False)
            answer = await runner.engine.rerank(call.query, group)
            call.tokens += answer["usage"]["prompt_tokens"]
            results = sorted(answer["results"], key=lambda each: each["index"])
            call.scores += [each["relevance_score"] for each in results]


async def _fitted(runner: Runner, given: Input, truncates: bool) -> Input:
    """Return an input that the model can take, or refuse it."""
    context = runner.settings.context
    limit = context - runner.loader.model.is_causal  # a decoder keeps a place for an answer
    tokens, is_whole = given, True
    if isinstance(given, str):
        if 2 * len(given.encode()) < limit:
            return given
        start = given[: MOST_BYTES_PER_TOKEN * context]
        tokens, is_whole = await runner.engine.tokenize(start), start == given
    if len(tokens) <= limit and (is_whole or truncates):
        return tokens
    if not truncates:
        raise Refusal(
            400,
            f"An input has {'' if is_whole else 'more than '}{len(tokens):,} tokens, which exceeds "
            f"the context of {limit:,} that {runner.name} has. Split it into shorter ones.",
            {"type": "exceed_context_size_error", "n_prompt_tokens": len(tokens), "n_ctx": context},
        )
    assert not isinstance(tokens, str)
    runner.warn(
        f"An input was cut to the {limit:,} tokens that this model takes. Send shorter ones."
    )
    marks = await runner.engine.tokenize("")  # which the model expects around every input
    ending = tokens[-1:] if marks[-1:] == tokens[-1:] else []
    return tokens[: limit - len(ending)] + ending


def _shortened(vector: list[float], dimensions: int | None) -> "array[float]":
    if dimensions is None or dimensions == len(vector):
        return array("f", vector)
    if dimensions > len(vector):
        raise Refusal(400, f"This model's vectors have {len(vector):,} dimensions. Ask for fewer.")
    length = math.hypot(*vector[:dimensions]) or 1
    return array("f", (each / length for each in vector[:dimensions]))

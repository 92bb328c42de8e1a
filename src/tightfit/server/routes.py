"""Every route that the gateway serves."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.convertors import StringConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response

from tightfit.server import listing, ollama_routes, resuming, status
from tightfit.server.apis.chat import ChatCall
from tightfit.server.apis.embeddings import EmbeddingCall
from tightfit.server.apis.framing import SSE, Framing
from tightfit.server.apis.messages_answer import MessagesCall
from tightfit.server.apis.ollama import OLLAMA, EmbedCall, OlderEmbedCall
from tightfit.server.apis.raw import RawCall
from tightfit.server.apis.responses_answer import ResponsesCall
from tightfit.server.chat_page import FILE
from tightfit.server.chat_page_routes import chat, chat_page
from tightfit.server.counting import apply_template, count_tokens
from tightfit.server.embed import embed, rerank
from tightfit.server.forward import forward, transcribe
from tightfit.server.gateway import Gateway, Visit
from tightfit.server.generate import generate
from tightfit.server.page import PAGE_FILES, page_response
from tightfit.server.refusal import Refusal
from tightfit.server.removing import remove_conversation


@dataclass(frozen=True)
class View:
    """A route that answers at once, from what the gateway knows."""

    method: str | None  # None for any
    paths: str
    handler: Callable[[Gateway, Request], Awaitable[Response]]
    framing: Framing = SSE
    public: bool = False  # it needs no key


@dataclass(frozen=True)
class QueuedRoute:
    """A route that takes a place in the queue, and may wait for a model."""

    method: str
    paths: str
    handler: Callable[[Visit], Awaitable[None]]
    framing: Framing = SSE
    public: bool = False
    brief: bool = False  # it waits in a longer queue, apart from those that generate
    resumable: bool = False  # the chat page may leave its answer, and come back for it


class _PageFile(StringConvertor):
    """The engine serves these from a table compiled into it."""

    regex = FILE


register_url_convertor("page_file", _PageFile())


async def _live_page(gateway: Gateway, request: Request) -> Response:
    return page_response(request.scope["path"])


async def _unknown(gateway: Gateway, request: Request) -> Response:
    raise Refusal(404, f"tightfit does not serve {request.method} {request.scope['path']}.")


ROUTES = (
    # OpenAI
    QueuedRoute("POST", "/v1/chat/completions /chat/completions", chat, resumable=True),
    QueuedRoute("POST", "/v1/responses /responses", partial(generate, ResponsesCall)),
    QueuedRoute("POST", "/v1/completions", partial(generate, RawCall)),
    QueuedRoute(
        "POST",
        "/v1/chat/completions/input_tokens /chat/completions/input_tokens",
        partial(count_tokens, ChatCall),
    ),
    QueuedRoute(
        "POST",
        "/v1/responses/input_tokens /responses/input_tokens",
        partial(count_tokens, ResponsesCall),
    ),
    QueuedRoute("POST", "/v1/audio/transcriptions /audio/transcriptions", transcribe),
    QueuedRoute("POST", "/v1/embeddings", partial(embed, EmbeddingCall), brief=True),
    View("GET", "/v1/models /models", listing.models),
    View("GET", "/v1/models/{id:path}", listing.one_model),
    # Anthropic
    QueuedRoute("POST", "/v1/messages", partial(generate, MessagesCall)),
    QueuedRoute("POST", "/v1/messages/count_tokens", partial(count_tokens, MessagesCall)),
    # llama.cpp
    QueuedRoute("POST", "/completion /completions /infill", partial(generate, RawCall)),
    QueuedRoute("POST", "/tokenize /detokenize /v1/chat/completions/control", forward),
    QueuedRoute("POST", "/apply-template", apply_template),
    QueuedRoute("POST", "/v1/rerank /v1/reranking /rerank /reranking", rerank, brief=True),
    View("GET", "/v1/stream", resuming.resume),
    View("DELETE", "/v1/stream", resuming.stop),
    QueuedRoute("POST", "/v1/streams/lookup", resuming.look_up, brief=True),
    View("GET", "/props", listing.props),
    View("GET", "/health /v1/health", listing.health, public=True),
    # Ollama
    QueuedRoute("POST", "/api/chat /api/generate", ollama_routes.generate, OLLAMA),
    QueuedRoute("POST", "/api/embed", partial(embed, EmbedCall), OLLAMA, brief=True),
    QueuedRoute("POST", "/api/embeddings", partial(embed, OlderEmbedCall), OLLAMA, brief=True),
    QueuedRoute("POST", "/api/show", ollama_routes.show, OLLAMA),
    View("GET", "/api/tags", ollama_routes.tags, OLLAMA),
    View("GET", "/api/ps", ollama_routes.loaded, OLLAMA),
    View("GET", "/api/version", ollama_routes.api_version, OLLAMA),
    View(None, "/api/{rest:path}", ollama_routes.unknown, OLLAMA),
    # tightfit
    View("GET", "/tightfit/status", status.as_json),
    View("DELETE", "/tightfit/conversations/{id}", remove_conversation),
    View("GET", "/metrics", status.as_metrics),
    View("GET", " ".join(PAGE_FILES), _live_page, public=True),
    QueuedRoute("GET", "/ /{file:page_file}", chat_page, public=True),
    View(None, "/{rest:path}", _unknown),
)

"""The APIs that generate tokens.

All that take messages become one streamed chat completion, so that slots, thinking and the counts
work alike in each, on every engine.
"""

from collections.abc import Callable
from typing import Any

from tightfit.server.apis.call import Call
from tightfit.server.apis.chat import ChatCall
from tightfit.server.apis.messages_answer import MessagesCall
from tightfit.server.apis.raw import RawCall
from tightfit.server.apis.responses_answer import ResponsesCall
from tightfit.server.responses import Refusal

GENERATING: dict[str, Callable[[str, dict[str, Any]], Call]] = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), ChatCall),
    **dict.fromkeys(("/v1/responses", "/responses"), ResponsesCall),
    "/v1/messages": MessagesCall,
    **dict.fromkeys(("/v1/completions", "/completions", "/completion", "/infill"), RawCall),
}


def translate(route: str, body: dict[str, Any]) -> Call:
    try:
        return GENERATING[route](route, body)
    except KeyError as error:
        raise Refusal(400, f"The request lacks the field {error}, which {route} needs.") from None
    except (TypeError, AttributeError, ValueError):
        raise Refusal(
            400, f"A field has a type that {route} does not take. Check it against the API."
        ) from None

"""The flags that the gateway adds to each request, so that they mean the same on every engine."""

import codecs
import json
import math
import re
from itertools import takewhile

from tightfit.server.apis.call import Json
from tightfit.server.apis.thinking import BUDGET
from tightfit.settings import Settings

_NO_BREAKER = "\uffff"  # a noncharacter, since the engine refuses an empty list
_ESCAPE = re.compile(r"""\\([nrt'"\\]|x[0-7][0-9a-fA-F])""")


def with_samplers(request: Json, settings: Settings) -> Json:
    """Add those that the embedded engine lacks, or that some builds accept and ignore."""
    defaults = {
        "top_n_sigma": settings.top_n_sigma,
        "ignore_eos": settings.ignore_eos,
        "logit_bias": [*map(_bias, settings.logit_bias)] or None,
        "dry_sequence_breakers": _breakers(settings.dry_breakers)
        if settings.dry_breakers
        else None,
    }
    unset = {name: value for name, value in defaults.items() if request.get(name) is None}
    return request | {name: value for name, value in unset.items() if value is not None}


def _breakers(typed: tuple[str, ...]) -> list[str]:
    """Read them as llama-server reads its flag: with escapes, and `none` clears those before it."""
    kept = [*takewhile(lambda text: text != "none", reversed(typed))][::-1]
    plain = (_ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), x) for x in kept)
    return [*plain] or [_NO_BREAKER]


def _bias(text: str) -> list[float]:
    token, sign, size = re.split("([+-])", text)
    return [int(token), float(sign + size) if math.isfinite(float(size)) else float(f"{sign}1e30")]


def with_thinking(request: Json, settings: Settings) -> Json:
    """Add the server's arguments for the template, wherever the request has none of its own."""
    arguments = json.loads(settings.template_arguments or "{}")
    if settings.reasoning in ("on", "off"):
        arguments["enable_thinking"] = settings.reasoning == "on"
    if settings.reasoning_budget == 0:
        arguments["enable_thinking"] = False
    if request.get(BUDGET) and arguments.get("enable_thinking") is False:  # it asks to think
        arguments["enable_thinking"] = True
    if settings.reasoning_preserve is not None:
        arguments["preserve_reasoning"] = settings.reasoning_preserve
    if settings.reasoning_effort:
        arguments["reasoning_effort"] = settings.reasoning_effort
    arguments |= request.get("chat_template_kwargs") or {}
    return request | {"chat_template_kwargs": arguments} if arguments else request

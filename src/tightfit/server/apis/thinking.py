"""Every spelling of whether to think and for how long, as the two fields that all engines obey."""

from contextlib import suppress
from typing import Any

from tightfit.server.apis.call import Json, output_limit
from tightfit.server.refusal import Refusal
from tightfit.settings import Settings
from tightfit.templates.rules import EFFORT_WORDS

EFFORTS = dict.fromkeys(EFFORT_WORDS, -1) | {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
BUDGET = "thinking_budget_tokens"
_BUDGETS = ("reasoning_budget_tokens", BUDGET, "reasoning_budget")
_AMPLE_ANSWER = 1024


def in_engine_terms(request: Json) -> Json:
    """The budget that results is the client's own. `leaving_room` adds one where there is none."""
    rest = dict(request)
    thinking, reasoning = _object(rest.pop("thinking", None)), _object(rest.pop("reasoning", None))
    arguments = dict(rest.get("chat_template_kwargs") or {})
    effort = _first(rest.pop("reasoning_effort", None) or None, reasoning.get("effort"))
    if effort is not None and str(effort) not in EFFORTS:
        raise Refusal(400, f"The reasoning effort must be one of {', '.join(EFFORTS)}.")
    budgets = [rest.pop(name, None) for name in _BUDGETS]
    budget = _first(*budgets, thinking.get("budget_tokens"), reasoning.get("max_tokens"))
    if budget is not None and type(budget) is not int:
        raise Refusal(400, "A thinking budget must be a whole number of tokens.")
    enabled = _first(
        False if budget == 0 else None,  # not every engine can force a stop at 0
        arguments.get("enable_thinking"),
        rest.pop("enable_thinking", None),
        thinking["type"] != "disabled" if "type" in thinking else None,
        effort and effort != "none",
    )
    if enabled is not None:
        arguments["enable_thinking"] = enabled
    if effort not in (None, "none"):
        arguments.setdefault("reasoning_effort", effort)  # which some models were trained on
    if budget and enabled is not False:
        rest[BUDGET] = budget
    return rest | ({"chat_template_kwargs": arguments} if arguments else {})


def leaving_room(request: Json, context_left: int, settings: Settings, asked: Json) -> Json:
    """Add a thinking budget. It follows the effort in `asked`, the request before its fitting."""
    arguments = asked.get("chat_template_kwargs") or {}
    if BUDGET in request or arguments.get("enable_thinking") is False:
        return request
    limit = output_limit(request, settings.max_tokens)
    budget = thinking_budget(context_left if limit is None else min(limit, context_left))
    budget = min(budget, settings.reasoning_budget or budget)
    with suppress(KeyError, TypeError):
        if (for_effort := EFFORTS[arguments["reasoning_effort"]]) > 0:
            budget = min(budget, for_effort)
    return request | {BUDGET: budget}


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def thinking_budget(output_limit: int) -> int:
    """Keep half of a short output for the answer, and a quarter of a long one."""
    answer = max(min(-(-output_limit // 2), _AMPLE_ANSWER), output_limit // 4)
    return max(output_limit - answer, 1)  # not every engine can force a stop at 0

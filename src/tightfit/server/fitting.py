"""The step that all APIs and engines share: a chat, as the running model can take it."""

from dataclasses import replace

from tightfit.server.apis.call import Call, Json
from tightfit.server.defaults import with_thinking
from tightfit.server.gateway import Visit
from tightfit.server.pictures import with_pictures
from tightfit.server.runner import Runner
from tightfit.templates.fit import Fitted, fit


async def fetch_pictures(call: Call, runner: Runner, visit: Visit) -> None:
    """Fetch what the chat names by address, unless the model is known not to read it."""
    if call.is_chat and runner.loader.model.projector and (runner.rules.media or not runner.is_up):
        call.fetched = await with_pictures(call.request, visit.gateway.access.trusts(visit.request))


async def fit_call(call: Call, runner: Runner) -> tuple[Fitted, Json]:
    """Return the fitted chat, and its request with the fetched pictures in place of addresses."""
    request, rules = with_thinking(call.request, runner.settings), runner.rules
    if runner.loader.model.projector and call.fetched is None:
        rules = replace(rules, media=frozenset())  # the engine must never fetch an address itself
    fitted = fit(request, rules)
    for sentence in (*call.left_out, *fitted.left_out):
        runner.warn_once(sentence)
    if call.fetched is None or call.fetched is call.request:
        return fitted, fitted.request
    return fitted, fit(request | {"messages": call.fetched["messages"]}, rules).request

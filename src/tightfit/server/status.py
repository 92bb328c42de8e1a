"""`/tightfit/status`."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from tightfit.conversations.listing import store_json
from tightfit.conversations.store import Store
from tightfit.plan.export import plan_json
from tightfit.server.activity import Activity
from tightfit.server.host import Host
from tightfit.server.session import why_nothing_is_saved

_CONVERSATIONS_SHOWN = 50


async def status(host: Host, activity: Activity, store: Store | None) -> dict[str, Any]:
    saved = None
    with suppress(OSError):  # which saving reports
        saved = await asyncio.to_thread(store_json, store, _CONVERSATIONS_SHOWN) if store else None
    session, open_requests = host.session, list(reversed(activity.open.values()))
    if saved:
        given_up = session and session.keeper and session.keeper.saver.given_up
        saved["stopped"] = given_up or (host.last and why_nothing_is_saved(host.last))
    fields: dict[str, Any] = {
        "state": host.state,
        "problem": host.problem,
        "restarts": host.restarts,
        "waiting": sum(entry.state == "waiting" for entry in open_requests),
        "prompt_speed_fallen": activity.cliff.fallen,
        "warnings": [{"time": time, "message": text} for time, text in [*activity.warnings]],
        "requests": [entry.as_json() for entry in (*open_requests, *activity.ended)],
        "conversations": saved,
    }
    if running := host.last:
        job = session.engine.job if session else None
        pager, kernels = (job.pager, job.kernels) if job else (None, None)
        fields |= {
            "model": {"name": running.alias, "path": str(running.model.path)},
            "engine": {"name": running.survey.driver.name, "pid": session and session.engine.pid},
            "plan": plan_json(running.plan),
            "pager": asdict(pager) if pager else None,
            "kernels": asdict(kernels) if kernels else None,
        }
    return fields

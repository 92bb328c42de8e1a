"""The embedded engine's process. It reads its job from standard input and serves until killed."""

import json
import os
import sys
import threading
from functools import reduce
from pathlib import Path
from typing import Any

import xllamacpp

from tightfit.pager.attach import PagerUnavailable, Stack, attach, symbols_of
from tightfit.pager.counters import map_counters


def build_params(job: dict[str, Any]) -> Any:
    params = xllamacpp.CommonParams()
    for path, value in job["params"].items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, params), name, value)
    params.model_alias = {job["alias"]}
    spec_type = "COMMON_SPECULATIVE_TYPE_" + job["spec_type"].upper().replace("-", "_")
    params.speculative.types = [xllamacpp.common_speculative_type[spec_type]]
    return params


def attach_pager(pager: dict[str, Any]) -> None:
    attach(
        symbols_of(xllamacpp.xllamacpp.__file__),
        [Stack(*stack) for stack in pager["stacks"]],
        pager["pool_bytes"],
        map_counters(Path(pager["counters"])),
    )


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    try:
        if "pager" in job:
            attach_pager(job["pager"])
        params = build_params(job)
        _server = xllamacpp.Server(params)  # serves for as long as it is referenced
        threading.Event().wait()
    except PagerUnavailable as error:
        print(f"tightfit: the pager cannot attach: {error}", file=sys.stderr, flush=True)
    except RuntimeError:  # always the same words; the cause is in the log
        threading.Event().wait(0.2)  # which another thread is still writing
    os._exit(1)  # the engine's destructors can hang


if __name__ == "__main__":
    main()

"""The embedded engine's process: `describe` or `serve`, and perhaps the folder of a GPU build.

It serves the job that it reads from standard input, until it is killed.
"""

import importlib
import json
import os
import sys
import threading
from contextlib import suppress
from functools import reduce
from typing import Any

from tightfit.native.library import attach, symbols_of


def describe(xllamacpp: Any) -> None:
    devices = [
        {
            "name": device["description"],
            "device": device["name"],
            "vram": device["memory_total"],
            "vram_used": device["memory_total"] - device["memory_free"],
            "integrated": device["type"].name.endswith("_IGPU"),
        }
        for device in xllamacpp.get_device_info()
        if device["type"].name.endswith("GPU")
    ]
    print("\n" + json.dumps({"version": xllamacpp.__version__, "devices": devices}), flush=True)


def serve(xllamacpp: Any) -> None:
    job = json.loads(sys.stdin.buffer.read())
    if job["library"] and not attach(symbols_of(xllamacpp.xllamacpp.__file__)):
        return
    params = xllamacpp.CommonParams()
    for path, value in job["params"].items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, params), name, value)
    params.model_alias = {job["alias"]}
    adapter = xllamacpp.xllamacpp.CommonAdapterLoraInfo
    params.lora_adapters = [adapter(path, scale) for path, scale in job["adapters"]]
    spec_type = "COMMON_SPECULATIVE_TYPE_" + job["spec_type"].upper().replace("-", "_")
    params.speculative.types = [xllamacpp.common_speculative_type[spec_type]]
    with suppress(RuntimeError):  # always the same words; the cause is in the log
        _server = xllamacpp.Server(params)  # serves for as long as it is referenced
        threading.Event().wait()
    threading.Event().wait(0.2)  # for the thread that writes the log


def main(action: str, *folder: str) -> None:
    sys.path[:0] = folder
    {"describe": describe, "serve": serve}[action](importlib.import_module("xllamacpp"))
    os._exit(int(action == "serve"))  # the engine's destructors can hang


if __name__ == "__main__":
    main(*sys.argv[1:])

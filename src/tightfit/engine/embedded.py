"""The driver for the llama.cpp that comes inside the xllamacpp package."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tightfit.engine.api import Api
from tightfit.engine.command import Command
from tightfit.engine.driver import HOST, Description, Launch
from tightfit.engine.failures import diagnose
from tightfit.engine.flags import all_overrides, draft_device_name, draft_gpu_layers, main_gpu
from tightfit.machine.machine import Gpu
from tightfit.model.model import POOLINGS
from tightfit.model.quants import QUANTS
from tightfit.native.library import kernels_obstacle, library_obstacle
from tightfit.plan.plan import Capabilities, Plan
from tightfit.settings import KNOBS, SPLIT_MODES, Settings, spell
from tightfit.text import read_text

NOTHING_TO_ATTACH_TO = "on Windows the embedded engine has nothing to attach to"
INSTALL_ANOTHER = (
    f"{NOTHING_TO_ATTACH_TO}. `tightfit engine install` fetches a llama-server that has"
)
LACKS = frozenset(
    name for name, knob in KNOBS.items() if "llama.cpp" in knob.engines and not knob.embedded
)
_MOST_DEVICES = 128
_NO_SPLIT = 0


class EmbeddedDriver:
    family: str = "llama.cpp"

    def __init__(
        self,
        name: str = "embedded",
        folder: Path | None = None,  # of a GPU build, to use instead of the installed package
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.path = name, folder
        self._environment = environment or {}

    def describe(self, rpc: Sequence[str] = ()) -> Description:
        done = self._child("describe").run()
        answers = [line for line in done.stdout.splitlines() if line.startswith('{"version"')]
        if not answers:
            raise diagnose(done.stdout.splitlines(), done.returncode)
        answer = json.loads(answers[0])
        hidden = INSTALL_ANOTHER if sys.platform == "win32" else None
        capabilities = Capabilities(
            no_pager=hidden or library_obstacle(),
            gpu_expert_cache=True,
            no_kernels=hidden or kernels_obstacle(),
            takes_device_list=False,
            lacks=LACKS,
        )
        devices = tuple(Gpu(**device) for device in answer["devices"])
        return Description(f"xllamacpp {answer['version']}", capabilities, devices)

    def api(self, alias: str, settings: Settings) -> Api:
        return Api()

    def command(self, launch: Launch) -> Command:
        listen = {"hostnames": [HOST], "port": launch.port, "api_keys": [launch.key]}
        if launch.state_folder:
            listen["slot_save_path"] = f"{launch.state_folder}{os.sep}"
        job = {
            "params": engine_params(launch) | listen,
            "alias": launch.alias,
            "spec_type": launch.plan.settings.spec_type,
            "adapters": launch.plan.settings.adapters,
            "library": launch.loads_library,
        }
        return self._child("serve", json.dumps(job).encode())

    def _child(self, action: str, stdin: bytes = b"") -> Command:
        # -P: a file in the user's folder must not stand in for a module.
        program = [sys.executable, "-P", "-m", "tightfit.engine.embedded_child"]
        return Command(
            [*program, action, *([str(self.path)] if self.path else [])], self._environment, stdin
        )


def engine_params(launch: Launch) -> dict[str, Any]:
    """Values for xllamacpp's CommonParams, by attribute path."""
    settings, gpus = launch.plan.for_the_engine()
    model, has_gpu = launch.model, bool(gpus)
    params = _direct_params(settings) | {
        "n_ctx": settings.total_context,
        "model.path": str(model.path),
        "mmproj.path": str(model.projector.path) if model.projector and settings.vision else None,
        "cache_type_k": QUANTS[settings.kv_k].number,
        "cache_type_v": QUANTS[settings.kv_v].number,
        "speculative.draft.cache_type_k": QUANTS[settings.draft_kv_k].number,
        "speculative.draft.cache_type_v": QUANTS[settings.draft_kv_v].number,
        "embedding": bool(settings.pooling),
        "pooling_type": POOLINGS.get(str(settings.pooling)),
        "load_mode": int(settings.mmap),
        **_device_params(launch.plan),
        "n_gpu_layers": settings.gpu_layers if has_gpu else 0,
        "no_op_offload": not (has_gpu and settings.op_offload),
        "mmproj_use_gpu": has_gpu and settings.vision_on_gpu,
        "tensor_buft_overrides": spell("tensor_overrides", all_overrides(settings)) or None,
        "fit_params": launch.projecting,
        "warmup": not settings.paged,  # it would read experts that no prompt asked for
        "endpoint_slots": False,
        "cache_idle_slots": not launch.state_folder,  # it would empty slots that we count on
        "verbosity": 4,  # the level at which buffer sizes are logged
    }
    if settings.chat_template:
        params["chat_template"] = read_text(Path(settings.chat_template))
    if model.draft_files and settings.draft_tokens:
        params["speculative.draft.mparams.path"] = str(model.draft_files[0].path)
        params["speculative.draft.devices"] = draft_device_name(launch.plan)
        params["speculative.draft.n_gpu_layers"] = draft_gpu_layers(launch.plan)
    return {name: value for name, value in params.items() if value is not None}


def _direct_params(settings: Settings) -> dict[str, Any]:
    """Return the values of the knobs that name their own parameter."""
    params, bits = {}, 0
    for name, knob in KNOBS.items():
        param, value = knob.embedded, getattr(settings, name)
        if param and param.path and value is not None:
            params[param.path] = param.convert(value)
            bits |= 0 if param.bit is None else 1 << param.bit
    return params | {"sampling.user_sampling_config": bits}


def _device_params(plan: Plan) -> dict[str, Any]:
    """The binding takes no list of devices. It can use one GPU or none, or else all of its own."""
    (settings, used), machine = plan.for_the_engine(), plan.machine
    offered = machine.offered or tuple(gpu.device for gpu in machine.gpus)
    if len(used) < 2:
        return {"split_mode": _NO_SPLIT, "main_gpu": offered.index(used[0].device) if used else -1}
    shares = {"tensor_split": [*plan.settings.tensor_split, *[0] * _MOST_DEVICES][:_MOST_DEVICES]}
    if (main := main_gpu(plan)) is None:
        return shares
    mode = SPLIT_MODES.index(settings.split_mode)
    return shares | {"split_mode": mode, "main_gpu": offered.index(used[main].device)}

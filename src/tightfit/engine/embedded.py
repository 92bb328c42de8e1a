"""The driver for the llama.cpp that comes inside the xllamacpp package."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType

from tightfit.engine.process import HOST, Engine
from tightfit.model.model import Model
from tightfit.pager.attach import LIBRARY
from tightfit.pager.weights import expert_stacks
from tightfit.plan.plan import Capabilities
from tightfit.settings import Settings
from tightfit.units import MiB

_SAME_MEANING = {
    "total_context": "n_ctx",
    "slots": "n_parallel",
    "kv_unified": "kv_unified",
    "threads": "cpuparams.n_threads",
    "batch": "n_batch",
    "ubatch": "n_ubatch",
    "checkpoints": "n_ctx_checkpoints",
    "rope_freq_base": "rope_freq_base",
    "frequency_scale": "rope_freq_scale",
    "yarn_orig_ctx": "yarn_orig_ctx",
    "yarn_ext_factor": "yarn_ext_factor",
    "yarn_attn_factor": "yarn_attn_factor",
    "yarn_beta_fast": "yarn_beta_fast",
    "yarn_beta_slow": "yarn_beta_slow",
    "max_tokens": "n_predict",
    "seed": "sampling.seed",
    "temperature": "sampling.temp",
    "top_k": "sampling.top_k",
    "top_p": "sampling.top_p",
    "min_p": "sampling.min_p",
    "typical_p": "sampling.typ_p",
    "repeat_last_n": "sampling.penalty_last_n",
    "repeat_penalty": "sampling.penalty_repeat",
    "presence_penalty": "sampling.penalty_present",
    "frequency_penalty": "sampling.penalty_freq",
}
# Without its bit, a sampling value in the model's metadata would override the user's.
_USER_SAMPLING_BITS = {
    **{"top_k": 1, "top_p": 2, "min_p": 3},
    **{"temperature": 6, "repeat_last_n": 7, "repeat_penalty": 8},
}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_ROPE_SCALING = {None: -1, "none": 0, "linear": 1, "yarn": 2}


class EmbeddedDriver:
    name = "embedded"

    def capabilities(self) -> Capabilities:
        if sys.platform == "win32":
            return Capabilities(no_pager="the embedded engine exports nothing to attach to")
        if not LIBRARY.exists():
            return Capabilities(
                no_pager="it was not compiled when tightfit was installed. Install a C++ compiler, "
                "then reinstall tightfit (in a checkout: `uv sync --reinstall-package tightfit`)"
            )
        return Capabilities()

    def start(
        self,
        engine: Engine,
        model: Model,
        settings: Settings,
        alias: str,
        environment: Mapping[str, str],
    ) -> None:
        job: dict[str, Any] = {
            "params": {
                **engine_params(model, settings),
                "hostnames": [HOST],
                "port": engine.port,
                "api_keys": [engine.key],
            },
            "alias": alias,
            "spec_type": settings.spec_type,
        }
        if settings.paged:
            job["pager"] = {
                "stacks": expert_stacks(model, settings),
                "pool_bytes": settings.expert_cache,
                "counters": str(engine.share_counters().path),
            }
        # -P: a file in the user's folder must not stand in for a module.
        command = [sys.executable, "-P", "-m", "tightfit.engine.embedded_child"]
        engine.start(command, environment, json.dumps(job).encode())


def engine_params(model: Model, settings: Settings) -> dict[str, Any]:
    """Values for xllamacpp's CommonParams, by attribute path."""
    params = {target: getattr(settings, name) for name, target in _SAME_MEANING.items()}
    params |= {
        "model.path": str(model.path),
        "mmproj.path": str(model.projector.path) if model.projector and settings.vision else None,
        "cache_type_k": GGMLQuantizationType[settings.kv_k.upper()].value,
        "cache_type_v": GGMLQuantizationType[settings.kv_v.upper()].value,
        "flash_attn_type": _FLASH_ATTENTION[settings.flash_attention],
        "rope_scaling_type": _ROPE_SCALING[settings.rope_scaling],
        "no_extra_bufts": not settings.repack,
        "load_mode": int(settings.mapped),
        "cache_ram_mib": settings.prompt_cache // MiB,
        "speculative.draft.n_max": settings.draft_tokens or None,
        "sampling.user_sampling_config": sum(
            1 << bit
            for name, bit in _USER_SAMPLING_BITS.items()
            if getattr(settings, name) is not None
        ),
        "n_gpu_layers": 0,
        "fit_params": False,  # the plan has done that, with RAM counted too
        "warmup": not settings.paged,  # it would read experts that no prompt asked for
        "endpoint_slots": False,
        "verbosity": 4,  # the level at which buffer sizes are logged
    }
    return {name: value for name, value in params.items() if value is not None}

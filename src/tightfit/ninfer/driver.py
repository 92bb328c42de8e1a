"""The driver for ninfer-serve. It has no --version and lists no devices."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from tightfit.engine.command import Command
from tightfit.engine.driver import HOST, Description, Launch
from tightfit.engine.flags import flatten
from tightfit.errors import BadInput
from tightfit.machine.machine import Gpu
from tightfit.machine.nvml import nvidia_cards
from tightfit.ninfer.api import NinferApi
from tightfit.ninfer.failures import diagnose
from tightfit.ninfer.family import PROGRAM
from tightfit.ninfer.flags import server_flags
from tightfit.ninfer.platform import NATIVE_WINDOWS, USE_A_GGUF, best_card, card_obstacle
from tightfit.plan.plan import Capabilities
from tightfit.settings import Settings

_ON_THE_CARD = "NInfer keeps its model on the card"
CAPABILITIES = Capabilities(no_pager=_ON_THE_CARD, family="ninfer", no_kernels=_ON_THE_CARD)
_OF_THE_FORK = ("--embedding-host", "--vision-max-tokens")
_AN_HOUR_MS = 3_600_000
_BUILD_IT = """\
  1. Install CUDA 13.1, CMake 3.28, a C++20 compiler, pkg-config, and the development files of \
FFmpeg 6 and libcurl 7.85, or later ones.
  2. git clone -b qwen3.8-27b-rtx5080-128k-vision-v1.5 \
https://github.com/toddballinger/ninfer-5080 && cd ninfer-5080
  3. cmake -B build -DCMAKE_BUILD_TYPE=Release && cmake --build build -j
  4. Give --engine build/apps/ninfer-serve, or put that on your PATH."""


class NinferDriver:
    family: str = "ninfer"

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path

    def describe(self, rpc: Sequence[str] = ()) -> Description:
        if lacking := [word for word in _OF_THE_FORK if word not in self._help]:
            raise BadInput(
                f"{self.path} has no {' and no '.join(lacking)}, so it is upstream's NInfer or an "
                f"old one. tightfit drives v1.5 of the RTX 5080 fork:\n{_BUILD_IT}"
            )
        return Description("NInfer, RTX 5080 fork", CAPABILITIES, _visible(nvidia_cards()))

    def api(self, alias: str, settings: Settings) -> NinferApi:
        return NinferApi(alias, settings)

    def command(self, launch: Launch) -> Command:
        arguments = [str(self.path), *flatten(server_flags(launch.model, launch.plan))]
        arguments += ["--host", HOST, "--port", str(launch.port), "--model-id", launch.alias]
        arguments += ["--api-key", launch.key]  # which it reads from nowhere else
        arguments += ["--pending-timeout-ms", str(_AN_HOUR_MS)]  # behind another's long prompt
        if launch.request_log:
            arguments += ["--request-log-jsonl", str(launch.request_log)]
        if "rolling-tool" in self._help:  # else an agent's tool results are read again each turn
            arguments += ["--prefix-checkpoint-policy", "rolling-tool"]
        return Command(arguments, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})  # as NVML numbers them

    @cached_property
    def _help(self) -> str:
        done = Command([str(self.path), "--help"]).run()
        if "--max-context" in done.stdout:
            return done.stdout
        if "--ctx-size" in done.stdout:
            raise not_for_llama_cpp(self.name)
        if (failure := diagnose(done.stdout.splitlines(), done.returncode)).code != "unknown":
            raise failure
        raise how_to_get_it(f"{self.path} does not answer --help as {PROGRAM} does.")


def not_for_llama_cpp(engine: str) -> BadInput:
    return BadInput(
        f"--engine {engine} is llama.cpp, which cannot run a .ninfer file. "
        f"Give --engine the path of {PROGRAM}, or name a GGUF file of this model."
    )


def how_to_get_it(problem: str) -> BadInput:
    """Nobody is sent off to build an engine that their card cannot run."""
    if (card := best_card(nvidia_cards())) and (obstacle := card_obstacle(card)):
        return BadInput(f"{problem} {obstacle}")
    if sys.platform == "darwin":
        return BadInput(f"{problem} NInfer needs Linux and an RTX 50 card. {USE_A_GGUF}")
    first = f"\n{NATIVE_WINDOWS}" if sys.platform == "win32" else ""
    return BadInput(
        f"{problem}{first}\nNInfer is built from source, and needs an RTX 50 card:\n{_BUILD_IT}\n"
        "Or name a GGUF file of this model, which needs none of that."
    )


def _visible(cards: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """CUDA numbers only those that CUDA_VISIBLE_DEVICES lists, which NVML ignores."""
    by_number = {card.device.removeprefix(card.backend): card for card in cards}
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None or "GPU-" in named:  # by UUID, which we do not have
        return cards
    listed = takewhile(by_number.__contains__, map(str.strip, named.split(",")))
    return tuple(replace(by_number[each], device=f"CUDA{i}") for i, each in enumerate(listed))

"""The driver for any llama-server. What a build can do is read from its --help."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from tightfit.engine.api import Api
from tightfit.engine.command import Command
from tightfit.engine.driver import HOST, Description, Launch
from tightfit.engine.failures import diagnose
from tightfit.engine.flags import MATCHES_NOTHING, Dialect, flatten, server_flags
from tightfit.errors import BadInput, EngineError
from tightfit.machine.machine import Gpu
from tightfit.native.library import LIBRARY, kernels_obstacle, library_obstacle
from tightfit.plan.plan import LEAN_BUILD, Capabilities
from tightfit.settings import Settings
from tightfit.units import MiB
from tightfit.windows import in_ascii

_FLAG_COLUMN = re.compile(r"^(?:--?[a-zA-Z][\w-]*,?\s+)+", re.M)
_DEVICE = re.compile(r"^\s+(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)$", re.M)
_SHARED_MEMORY = re.compile(r"^.*ggml_vulkan: (\d+) = .*\| uma: (\d)", re.M)
_VERSION = re.compile(r"^version: (.*)$", re.M)
_BUILD = re.compile(r"(?:^|build )(\d{4,6})\b")  # a build from a source archive has no number


class LlamaServerDriver:
    family: str = "llama.cpp"

    def __init__(self, name: str, path: Path, environment: Mapping[str, str] | None = None) -> None:
        self.name, self.path = name, path
        self._environment = environment or {}

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(set(re.findall(r"-[\w-]+", " ".join(_FLAG_COLUMN.findall(self._help)))))

    def describe(self, rpc: Sequence[str] = ()) -> Description:
        workers = ["--rpc", ",".join(rpc)] if rpc and self.dialect.has("--rpc") else []
        with ThreadPoolExecutor() as pool:  # each may spend a second waking the GPU
            listing = pool.submit(self._ask, "--verbose", *workers, "--list-devices")
            version = pool.submit(self._ask, "--version")
            dialect = self.dialect
        stated = next(iter(_VERSION.findall(version.result())), "unknown version")
        build = _BUILD.search(stated)
        capabilities = Capabilities(
            no_pager=library_obstacle(),
            # Without a number, a flag that came later tells. In doubt, plan for larger buffers.
            lean_buffers=int(build[1]) >= LEAN_BUILD if build else dialect.has("--load-mode"),
            mtp="draft-mtp" in self._help,
            skips_unused_mtp=dialect.has("--load-mode"),  # true of the builds that we have run
            gpu_expert_cache=dialect.has("--moe-cache-mib"),
            gpu_cache_cpu_share=dialect.has("--moe-cache-cpu-share"),
            rpc=dialect.has("--rpc"),
            no_kernels=kernels_obstacle(),
            tables_on_demand=dialect.has("--lazy-mode"),
        )
        devices = parse_devices(listing.result())
        for worker in rpc if workers else ():
            if not any(gpu.remote and gpu.name == worker for gpu in devices):
                raise EngineError(
                    f"No RPC worker answers at {worker}. Start one there, of the engine's own "
                    "build: `ggml-rpc-server -H ADDRESS -p PORT`."
                )
        return Description(f"llama-server {stated}", capabilities, devices)

    def api(self, alias: str, settings: Settings) -> Api:
        return Api()

    def command(self, launch: Launch) -> Command:
        dialect = self.dialect
        flags = server_flags(launch.model, launch.plan, dialect, launch.rpc, launch.projecting)
        arguments = [str(self.path), *flatten(flags)]
        arguments += ["--host", HOST, "--port", str(launch.port), "--alias", launch.alias]
        wanted = ["--no-slots", "--jinja", *(["--no-warmup"] if launch.plan.settings.paged else [])]
        arguments += filter(dialect.has, wanted)
        if launch.state_folder:
            # Some builds for Windows misread this path and the library's, unless they are ASCII.
            arguments += ["--slot-save-path", str(in_ascii(launch.state_folder))]
            # It would empty slots that we count on.
            arguments += filter(dialect.has, ["--no-cache-idle-slots"])
        # Buffer sizes moved to this level shortly before MTP came. In older builds it floods.
        if "draft-mtp" in self._help:
            arguments += ["--log-verbosity", "4"]
        # The key is not an argument, which every user of the machine could read.
        environment = {**self._environment, "LLAMA_API_KEY": launch.key}
        if launch.plan.settings.paged and launch.plan.machine.os == "windows":
            # Microsoft's OpenMP has no shorter spin, only none. The others keep their own setting.
            environment["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
        if launch.loads_library:
            environment["GGML_BACKEND_PATH"] = str(in_ascii(LIBRARY.parent) / LIBRARY.name)
            # A build with its backends linked in reads that only when a flag names a device.
            if "--override-tensor" not in arguments:
                arguments += ["--override-tensor", "=".join(MATCHES_NOTHING)]
        return Command(arguments, environment)

    @cached_property
    def _help(self) -> str:
        done = Command([str(self.path), "--help"], self._environment).run()
        if all(flag in done.stdout for flag in ("--ctx-size", "--port", "--list-devices")):
            return done.stdout
        failure = diagnose(done.stdout.splitlines(), done.returncode)
        if failure.code != "unknown" or done.returncode >= 2**31:  # a crash on Windows
            raise failure
        raise BadInput(
            f"{self.path} does not answer --help as a llama-server of 2025 or later does. "
            "Give --engine the path of one, or `embedded`."
        )

    def _ask(self, *arguments: str) -> str:
        return Command([str(self.path), *arguments], self._environment).run().stdout


def parse_devices(listing: str) -> tuple[Gpu, ...]:
    shared = {f"Vulkan{number}": uma == "1" for number, uma in _SHARED_MEMORY.findall(listing)}
    return tuple(
        Gpu(
            name=name,
            vram=int(total) * MiB,
            vram_used=max(int(total) - int(free), 0) * MiB,
            device=device,
            integrated=shared.get(device),
        )
        for device, name, total, free in _DEVICE.findall(listing)
        if int(total)  # BLAS and the like have no memory
    )

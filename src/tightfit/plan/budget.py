"""Where the bytes go, for given Settings."""

from collections import Counter
from dataclasses import replace

from tightfit.parsers import ALL_LAYERS
from tightfit.plan.caches import (
    checkpoint_bytes,
    draft_kv_bytes,
    draft_settings,
    extra_kv_bytes,
    kv_bytes,
    state_bytes,
)
from tightfit.plan.calibration import load_key
from tightfit.plan.compute import Graph, graph_of, outputs_of
from tightfit.plan.expert_cache import smallest_expert_cache
from tightfit.plan.layout import (
    HOST,
    Layout,
    adapter_bytes,
    by_shares,
    cache_devices,
    draft_device,
    draft_file_bytes,
    layout_of,
)
from tightfit.plan.plan import RAM, Budget, Tier
from tightfit.plan.rig import Rig
from tightfit.settings import Settings
from tightfit.units import MiB

# Measured: both Python processes with their libraries, and the engine's tables for each word.
_PROCESSES = 170 * MiB
_PER_VOCABULARY_ENTRY = 400
_PER_THREAD = 2 * MiB
# A request's text, tokens and JSON exist in several copies while it is parsed.
_PER_CONTEXT_TOKEN = 256
# The OS maps a file in runs of pages, so some experts come along at each edge of the dense weights.
_MAPPED_PER_LAYER = 2 * MiB
# Allowances, not measurements. Logs show 150 to 230 MiB for a CUDA context; its pools come on top.
_DRIVER_ON_HOST = 400 * MiB
_DRIVER_ON_GPU = {"Vulkan": 100 * MiB, "RPC": 0}
_CUDA_ON_GPU = 300 * MiB
_VISION_COMPUTE = 512 * MiB
_NOT_INHERITED = (
    *("cpu_moe_layers", "cpu_ffn_layers", "tensor_split", "tensor_overrides", "split_mode"),
    *("expert_cache", "gpu_expert_cache", "spec_type", "draft_tokens", "adapters", "vision"),
)


def budget_for(rig: Rig, settings: Settings) -> Budget:
    sizes = _Sizes(rig, settings)
    ram, on_disk = sizes.corrected(sizes.ram(), RAM), 0
    experts = sizes.layout.experts[HOST]
    if settings.paged:
        on_disk = max(experts - settings.expert_cache, 0)
    elif settings.mmap and ram.free < 0:  # the OS pages the experts in and out
        on_disk = min(-ram.free, max(experts - smallest_expert_cache(rig.shape, settings), 0))
        ram = replace(ram, weights=ram.weights - on_disk)
    measured = sizes.key in rig.calibration.loads
    tables = sum(table.size for table in rig.shape.tables)
    return Budget(ram, sizes.gpus(), on_disk, measured, tables_on_disk=tables)


def gpu_tiers(rig: Rig, settings: Settings) -> tuple[Tier, ...]:
    return _Sizes(rig, settings).gpus()


def draft_as_a_model(rig: Rig, settings: Settings, home: int) -> tuple[Rig, Settings]:
    """Return the draft model on its device, with the settings that it inherits and its own."""
    assert rig.shape.draft_model
    cards = slice(0) if home == HOST else slice(home, home + 1)
    own = Rig(rig.shape.draft_model, rig.gpus[cards], rig.ram, rig.vram[cards], rig.engine)
    defaults = {name: getattr(Settings, name) for name in _NOT_INHERITED}
    layers = settings.draft_gpu_layers or ALL_LAYERS
    return own, replace(draft_settings(settings), **defaults, gpu_layers=layers)


class _Sizes:
    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._rig, self._settings, shape = rig, settings, rig.shape
        self.layout: Layout = layout_of(shape, settings, rig.gpus)
        self.key = load_key(settings) if rig.calibration.loads else ""
        self._graph = graph_of(shape, shape.layers, settings, rig.engine)
        homes = cache_devices(settings, self.layout.devices)
        self._kv = extra_kv_bytes(shape, settings, homes)
        self._state: Counter[int] = Counter()
        for layer, device in zip(shape.layers, homes, strict=False):
            if layer.key_width:
                self._kv[device] += kv_bytes(layer, settings)
            self._state[device] += state_bytes(layer, settings)
        if settings.split_mode == "tensor":
            self._kv, self._state = by_shares(self._kv, settings), by_shares(self._state, settings)
        self._adapters = adapter_bytes(shape, settings, rig.gpus)
        self._drafts = self._draft_bytes()
        # The first card also computes prompts for the layers in RAM, on copies of their weights.
        self._helper = rig.first_card if settings.op_offload else None
        on_gpu = rig.gpus and settings.vision_on_gpu
        self._vision_device = (rig.first_card or 0) if on_gpu else HOST

    def corrected(self, tier: Tier, device: str) -> Tier:
        return self._rig.calibration.correct(tier, device, self.key)

    def gpus(self) -> tuple[Tier, ...]:
        return tuple(
            self.corrected(self._gpu(index), gpu.device) for index, gpu in enumerate(self._rig.gpus)
        )

    def ram(self) -> Tier:
        rig, settings, shape = self._rig, self._settings, self._rig.shape
        experts = 0 if settings.paged else self.layout.experts[HOST]
        return Tier(
            capacity=rig.ram,
            weights=self.layout.inputs[HOST] + self.layout.dense[HOST] + experts,
            expert_cache=settings.expert_cache,
            kv=self._kv[HOST],
            state=self._state[HOST],
            compute=self._host_compute(self._graph) + self._pipeline(),
            draft=self._drafts[HOST],
            adapters=self._adapters[HOST],
            vision=self._vision(HOST),
            repack=shape.largest_tensor if settings.repack else 0,  # it passes through a buffer
            checkpoints=checkpoint_bytes(shape, settings)
            * settings.checkpoints
            * settings.engine_slots,
            prompt_cache=settings.prompt_cache,
            other=_PROCESSES
            + _PER_VOCABULARY_ENTRY * shape.vocabulary
            + _PER_THREAD * settings.threads
            + _PER_CONTEXT_TOKEN * settings.total_context
            + self._graph.ffn // 4  # the kernels' quantised copy of their input
            + 4 * shape.vocabulary * outputs_of(settings)  # the logits
            + (_MAPPED_PER_LAYER * len(shape.layers) if settings.paged else 0)
            + (_DRIVER_ON_HOST if any(not gpu.remote for gpu in rig.gpus) else 0),
        )

    def _gpu(self, index: int) -> Tier:
        rig, settings, layout = self._rig, self._settings, self.layout
        gpu = rig.gpus[index]
        weights = layout.inputs[index] + layout.dense[index] + layout.experts[index]
        helps = index == self._helper
        vision, driver = self._vision(index), _DRIVER_ON_GPU.get(gpu.backend, _CUDA_ON_GPU)
        if not (weights or helps or vision or index in layout.devices):
            draft = self._drafts[index]
            return Tier(rig.vram[index], draft=draft, other=driver if draft else 0)
        lacks_cache = cache_devices(settings, layout.devices) != layout.devices
        offloaded = len(layout.devices) - layout.devices.count(HOST)
        return Tier(
            capacity=rig.vram[index],
            weights=weights,
            expert_cache=settings.gpu_expert_cache
            * layout.devices.count(index)
            // (offloaded or 1),
            kv=self._kv[index],
            state=self._state[index],
            compute=self._graph.on_device(
                gpu.backend,
                weights_copy=layout.largest_on_host if helps else 0,
                cache_copy=(helps or lacks_cache) and self._kv[HOST] > 0,
            )
            + self._pipeline(),
            draft=self._drafts[index],
            adapters=self._adapters[index],
            vision=vision,
            other=driver,
        )

    def _host_compute(self, graph: Graph) -> int:
        gpus, layout = self._rig.gpus, self.layout
        helped = self._helper is not None
        if gpus and (helped or not (layout.dense[HOST] or layout.experts[HOST])):
            return graph.inputs
        return graph.on_device("CPU")

    def _pipeline(self) -> int:
        """GPUs that hold the whole model between them work on four batches at once."""
        settings = self._settings
        moved = settings.tensor_overrides or settings.cpu_moe_layers or settings.cpu_ffn_layers
        vision = self._vision_device if settings.vision else HOST
        in_use = {*self.layout.devices, self._helper, vision} - {None, HOST}
        whole = len(in_use) > 1 and HOST not in self.layout.devices and not moved
        return 3 * self._graph.inputs if whole and settings.pipeline else 0

    def _draft_bytes(self) -> Counter[int]:
        rig, settings, shape = self._rig, self._settings, self._rig.shape
        if not settings.draft_tokens:
            return Counter()
        home = draft_device(shape, settings, rig.gpus, self.layout.devices)
        if settings.spec_type == "draft-simple":
            return self._draft_model_bytes(home)
        graph = graph_of(shape, shape.draft_layers, draft_settings(settings), rig.engine)
        sizes = draft_file_bytes(shape, home)
        sizes[cache_devices(settings, [home])[0]] += draft_kv_bytes(shape, settings)
        sizes[home] += graph.on_device("CPU" if home == HOST else rig.gpus[home].backend)
        sizes[HOST] += 0 if home == HOST else graph.inputs
        return sizes

    def _draft_model_bytes(self, home: int) -> Counter[int]:
        rig, settings = draft_as_a_model(self._rig, self._settings, home)
        own = _Sizes(rig, settings)
        # A checkpoint of each model takes back the drafts that its state cannot forget.
        sizes = self._state + Counter({HOST: _PER_VOCABULARY_ENTRY * rig.shape.vocabulary})
        for device, tier in zip((HOST, home), (own.ram(), *own.gpus()), strict=False):
            sizes[device] += tier.weights + tier.kv + 2 * tier.state + tier.compute
        return sizes

    def _vision(self, device: int) -> int:
        runs_here = self._settings.vision and device == self._vision_device
        return self._rig.shape.projector_bytes + _VISION_COMPUTE if runs_here else 0

"""How fast each part of a machine works. docs/internals.md gives each constant's source."""

from dataclasses import dataclass

from tightfit.machine.cards import generation_of
from tightfit.machine.link import link_bandwidth
from tightfit.machine.machine import Gpu, Machine
from tightfit.plan.caches import block_values
from tightfit.settings import Settings

_USUAL = {"RAM": 35e9, "GPU": 200e9, "disk": 1.5e9}
# The shares of their rated bandwidths that are reached.
_RAM_SHARE, _LINK_SHARE = 0.6, 0.8
# One core in a second, with our operators and with the engine's: bytes of weights, multiplications
# in a batch, and those of attention for one token.
_CORE = {True: (8.5e9, 60e9, 27e9), False: (6e9, 30e9, 2.2e9)}
# The engine's attention on the CPU takes a batch from a quantised cache token by token.
_ENGINE_ATTENTION_F16, _ENGINE_ATTENTION_QUANTISED = 11e9, 3e9
# A card decodes a quantised cache once for each query head: multiplications for each rated byte.
_QUANTISED_ATTENTION = {"ROCm": 0.9}
_USUAL_QUANTISED_ATTENTION = 1.6
# Seconds to pass a token to the CPU and back: on Linux with a replayed graph, and otherwise.
_FAST_HANDOVER, _SLOW_HANDOVER = 0.1e-3, 0.3e-3


@dataclass(frozen=True)
class Processor:
    """What the CPU or a card does in a second."""

    bytes: float
    products: float  # multiplications with weights
    batch_attention: float  # multiplications in attention
    token_attention: float


class Rates:
    """`assumed` collects the bandwidths that were needed and not known."""

    def __init__(self, machine: Machine, settings: Settings) -> None:
        self._machine, self._settings = machine, settings
        self._is_quantised = max(block_values(settings.kv_k), block_values(settings.kv_v)) > 1
        self.assumed: set[str] = set()

    def cpu(self) -> Processor:
        settings, cores = self._settings, self._machine.cores
        decoding = min(settings.threads, cores)
        batching = min(settings.batch_threads or settings.threads, cores)
        reads, products, token_attention = _CORE[settings.kernels]
        engines = _ENGINE_ATTENTION_QUANTISED if self._is_quantised else _ENGINE_ATTENTION_F16
        return Processor(
            min(self._ram(), reads * decoding),
            products * batching,
            (products if settings.kernels else engines) * batching,
            token_attention * decoding,
        )

    def card(self, gpu: Gpu) -> Processor:
        if gpu.remote:
            return self.cpu()
        rated, generation = self._known("GPU", gpu.bandwidth), generation_of(gpu)
        products = generation.products * rated
        decoding = _QUANTISED_ATTENTION.get(gpu.backend, _USUAL_QUANTISED_ATTENTION) * rated
        return Processor(
            generation.reads * rated,
            products,
            products,
            decoding if self._is_quantised else products,
        )

    def link(self, gpu: Gpu) -> float:
        """Return the bytes per second that reach the card from pinned memory."""
        if not (rated := gpu.link):
            self.assumed.add("link")
            generation = generation_of(gpu).pcie
            rated = link_bandwidth(generation, 16)
            # Since PCIe 4, cards with a narrow memory bus have half of the lanes.
            if generation >= 4 and self._known("GPU", gpu.bandwidth) < 10 * rated:
                rated /= 2
        return min(_LINK_SHARE * rated, self._ram())

    def handover_seconds(self, gpu: Gpu) -> float:
        replays = generation_of(gpu).replays_graphs and gpu.backend != "Vulkan"
        return _FAST_HANDOVER if replays and self._machine.os == "linux" else _SLOW_HANDOVER

    def disk(self) -> float:
        return self._known("disk", self._machine.disk.bandwidth)

    def _ram(self) -> float:
        return _RAM_SHARE * self._known("RAM", self._machine.ram_bandwidth)

    def _known(self, kind: str, bandwidth: float | None) -> float:
        if not bandwidth:
            self.assumed.add(kind)
        return bandwidth or _USUAL[kind]

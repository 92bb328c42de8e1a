"""Estimate how long tokens take, from the bytes that they move and their arithmetic.

docs/estimates.md explains the method, and docs/internals.md gives each constant's source.
"""

from collections import Counter
from functools import cache
from itertools import pairwise

from tightfit.machine.machine import Machine
from tightfit.model.shape import Layer
from tightfit.plan.budget import draft_as_a_model
from tightfit.plan.caches import cells, kv_bytes, streams
from tightfit.plan.layout import (
    HOST,
    adapter_bytes,
    cache_devices,
    draft_device,
    layer_devices,
    placed_groups,
)
from tightfit.plan.plan import Budget, Speed
from tightfit.plan.rates import Processor, Rates
from tightfit.plan.rig import Rig
from tightfit.plan.turn import Mix
from tightfit.settings import Settings

_OFFLOADED_FROM = 32  # the engine's rule: a batch of this many tokens is computed on the card
# A card multiplies by experts this many times slower than by whole matrices: each gets few tokens.
_EXPERT_SLOWDOWN = 6
_OTHER_OPERATORS = 1.3  # a card's time for a dense layer, over that for its matrices alone
_UNPINNED_SHARE = 0.7  # of the link's speed, as the driver first copies such memory
_MMAP_SLOWDOWN = 5  # page faults read far more than they need
# The share of experts that is cached, and the share of uses that then hit. The three inner points
# are other people's figures for LRU on Qwen3.6-35B-A3B. Our own on Granite are lower: 27, 47 and
# 63%. So the estimate counts too few reads for a model that spreads its uses as evenly.
_HIT_RATES = ((0.0, 0.0), (0.125, 0.65), (0.25, 0.85), (0.375, 0.9), (1.0, 1.0))
# Neighbouring tokens share experts: n of them use as many as n**this unrelated ones would.
_NOVELTY = 0.8
_ACCEPTED = 0.75  # the chance that a drafted token is right, if those before it were
# One turn in this many reads its whole conversation: it is new, compacted or edited.
_TURNS_FOR_A_FULL_READ = 16
_DEPTHS_SAMPLED = 4


class Timing:
    """The times of one placement."""

    def __init__(self, rig: Rig, machine: Machine, settings: Settings, budget: Budget) -> None:
        shape = rig.shape
        self._rig, self._settings, self._on_disk = rig, settings, budget.experts_on_disk
        self._rates = Rates(machine, settings)
        self._devices = layer_devices(shape, settings, len(rig.gpus))
        self._used = shape.experts_used / shape.experts if shape.experts else 0
        self.batch = min(settings.ubatch, settings.batch)
        # The layers' weights, by device and by whether they are experts.
        self._bytes: Counter[tuple[int, bool]] = Counter()
        self._values: Counter[tuple[int, bool]] = Counter()
        self._drafting: Counter[int] = Counter()  # bytes read for each drafted token, by device
        self._output = Counter({self._devices[-1]: shape.tied_bytes})
        homes = cache_devices(settings, self._devices)
        self._layers = [
            (layer, device, home, _cache_bytes_per_token(layer, settings))
            for layer, device, home in zip(shape.layers, self._devices, homes, strict=False)
        ]
        split_layers = set()
        for index, group, device in placed_groups(shape, settings, rig.gpus, self._devices):
            if index == len(self._devices) - 1:
                self._output[device] += group.size
            elif index < len(shape.layers):
                self._bytes[device, group.experts] += group.size
                self._values[device, group.experts] += group.values
                if device == HOST != self._devices[index]:
                    split_layers.add(index)
            else:
                self._drafting[device] += int(group.size * (self._used if group.experts else 1))
        self._adapters = adapter_bytes(shape, settings, rig.gpus, self._used)  # a token reads them
        self._draft_model: Timing | None = None
        if settings.spec_type == "draft-simple" and settings.draft_tokens:
            home = draft_device(shape, settings, rig.gpus, self._devices)
            own, its_settings = draft_as_a_model(rig, settings, home)
            self._draft_model = Timing(own, machine, its_settings, Budget(budget.ram))
        for layer in shape.draft_layers if shape.draft_file else ():
            read = layer.dense_bytes + int(layer.expert_bytes * self._used)
            self._drafting[draft_device(shape, settings, rig.gpus, self._devices)] += read
        self._handovers = sum(
            self._rates.handover_seconds(rig.gpus[self._devices[index]]) for index in split_layers
        )
        self._processor = cache(self._rate)

    def decode(self) -> Speed:
        ends = [1 / self.token_seconds(depth) for depth in (0, self._settings.context)]
        return Speed(ends[0], ends[1], tuple(sorted(self._rates.assumed)))

    def prefill(self) -> Speed:
        depths = 0, self._settings.context
        ends = [self.batch / self._pass(self.batch, depth) for depth in depths]
        return Speed(ends[0], ends[1], tuple(sorted(self._rates.assumed)))

    def turn_seconds(self, mix: Mix) -> float:
        """Return a mean turn's time, in a conversation that has filled half of the context."""
        depth = self._settings.context // 2
        return (
            self.prompt_seconds(min(mix.prompt, depth + 1), depth)
            + mix.answer * self.token_seconds(depth)
            + self.prompt_seconds(depth + 1) / _TURNS_FOR_A_FULL_READ
        )

    def prompt_seconds(self, tokens: int, depth: int = 0) -> float:
        """Return the time to read so many tokens, after `depth` that the cache holds."""
        batches = -(-tokens // self.batch)
        middles = (
            depth + tokens * (part + 0.5) / _DEPTHS_SAMPLED for part in range(_DEPTHS_SAMPLED)
        )
        each = sum(self._pass(tokens / batches, middle) for middle in middles) / _DEPTHS_SAMPLED
        return batches * each

    def token_seconds(self, depth: float) -> float:
        """Return an answer's time for each token. One pass checks all that were drafted."""
        drafts = self._settings.draft_tokens
        seconds = self._pass(1 + drafts, depth) + self._reading(self._output)
        if self._draft_model:
            seconds += drafts * self._draft_model.token_seconds(depth)
        else:
            seconds += drafts * self._reading(self._drafting + self._output)
        return seconds / sum(_ACCEPTED**position for position in range(1 + drafts))

    def _rate(self, device: int) -> Processor:
        return self._rates.cpu() if device == HOST else self._rates.card(self._rig.gpus[device])

    def _reading(self, sizes: Counter[int]) -> float:
        return sum(size / self._processor(device).bytes for device, size in sizes.items())

    def _pass(self, tokens: float, depth: float) -> float:
        """Return the time for one batch to go through the layers."""
        weights = {key: self._weights(*key, tokens) for key in self._bytes}
        seconds = sum(weights.values()) + self._caches(tokens, depth) + self._handovers
        seconds += self._reading(self._adapters)
        if self._draft_model:  # it reads every batch too
            seconds += self._draft_model._pass(tokens, depth)
        if self._on_disk and (stored := self._bytes[HOST, True]):
            reading = stored * self._missed(1 - self._on_disk / stored, tokens) / self._rates.disk()
            if not self._settings.paged:
                return seconds + reading * _MMAP_SLOWDOWN
            # The pager reads while the experts are computed, and for a prompt a layer ahead.
            meanwhile = seconds if tokens >= _OFFLOADED_FROM else weights[HOST, True]
            return seconds + max(reading - meanwhile, 0)
        return seconds

    def _weights(self, home: int, experts: bool, tokens: float) -> float:
        stored, products = self._bytes[home, experts], self._values[home, experts] * tokens
        read = stored * (1 - (1 - self._used) ** (tokens**_NOVELTY) if experts else 1)
        is_cached = experts and home == HOST and self._settings.gpu_expert_cache
        if is_cached and tokens < _OFFLOADED_FROM:
            return self._cached_experts(read, tokens)
        device = self._computes(home, tokens)
        if experts:
            products *= self._used
        if device != HOST and tokens >= _OFFLOADED_FROM:
            products *= _EXPERT_SLOWDOWN if experts else _OTHER_OPERATORS
        processor = self._processor(device)
        seconds = max(read / processor.bytes, products / processor.products)
        return seconds + (self._upload(read) if device != home else 0)

    def _cached_experts(self, read: float, tokens: float) -> float:
        """The CPU computes its share of the misses while the card gets and computes the rest."""
        stored = self._bytes[HOST, True]
        missed = stored * self._missed(self._settings.gpu_expert_cache / stored, tokens)
        on_cpu = missed * self._settings.gpu_cache_cpu_share
        card = self._processor(self._rig.first_card or 0)
        on_card = (read - on_cpu) / card.bytes + self._upload(missed - on_cpu)
        return max(on_cpu / self._processor(HOST).bytes, on_card)

    def _missed(self, cached: float, tokens: float) -> float:
        """Return the share of all experts that a batch needs and a cache lacks."""
        if cached >= 1:
            return 0
        chance = min(self._used * (1 - _hit_rate(max(cached, 0))) / (1 - cached), 1)
        return float((1 - cached) * (1 - (1 - chance) ** (tokens**_NOVELTY)))

    def _caches(self, tokens: float, depth: float) -> float:
        """Return the time for attention and for the recurrent states."""
        seconds = 0.0
        for layer, owner, home, cache_bytes in self._layers:
            attended = min(depth, layer.window or depth)
            read = cache_bytes * attended
            device = self._computes(owner, tokens)
            processor, products = self._processor(device), layer.attention_products * attended
            each = max(
                read / processor.bytes,
                products / processor.token_attention,
                products * tokens / processor.batch_attention,
            )
            each += 2 * layer.state_bytes / processor.bytes
            each += self._upload(2 * layer.state_bytes) if owner != home else 0
            seconds += each + (self._upload(read) if device != home else 0)
        return seconds

    def _computes(self, home: int, tokens: float) -> int:
        """Return the device that computes a batch with what lies at `home`."""
        helper = self._rig.first_card
        is_helped = home == HOST and self._settings.op_offload and tokens >= _OFFLOADED_FROM
        return helper if is_helped and helper is not None else home

    def _upload(self, size: float) -> float:
        rig, in_ram = self._rig, self._bytes[HOST, True] + self._bytes[HOST, False]
        pinned = 0 if self._settings.mmap else min(rig.pinnable / (in_ram or 1), 1)
        link = self._rates.link(rig.gpus[rig.first_card or 0])
        return size / link * (pinned + (1 - pinned) / _UNPINNED_SHARE)


def _cache_bytes_per_token(layer: Layer, settings: Settings) -> float:
    held = cells(layer, settings) if layer.window else settings.context
    return kv_bytes(layer, settings) / streams(settings) / held


def _hit_rate(cached: float) -> float:
    for (low, at_low), (high, at_high) in pairwise(_HIT_RATES):
        if cached <= high:
            return at_low + (at_high - at_low) * (cached - low) / (high - low)
    return 1.0

"""Where the bytes go, for given Settings."""

from dataclasses import replace

from tightfit.model.model import holds_experts
from tightfit.model.shape import Layer, Shape
from tightfit.plan.caches import cells, checkpoint_bytes, kv_bytes, state_bytes
from tightfit.plan.plan import Budget, Tier
from tightfit.settings import Settings
from tightfit.units import KiB, MiB, round_up

# Measured: both Python processes with their libraries, and the engine's tables for each word.
_PROCESSES = 170 * MiB
_PER_VOCABULARY_ENTRY = 400
_PER_THREAD = 2 * MiB
# A request's text, tokens and JSON exist in several copies while it is parsed.
_PER_CONTEXT_TOKEN = 256
# The OS maps a file in runs of pages, so some experts come along at each edge of the dense weights.
_MAPPED_PER_LAYER = 2 * MiB
_VISION_COMPUTE = 512 * MiB
_SECTOR = 4 * KiB


def budget_for(shape: Shape, settings: Settings, capacity: int) -> Budget:
    layers = loaded_layers(shape, settings)
    experts = sum(layer.expert_bytes for layer in layers)
    dense = shape.input_bytes + shape.output_bytes + sum(layer.dense_bytes for layer in layers)
    ram = Tier(
        capacity=capacity,
        weights=dense + (0 if settings.paged else experts),
        expert_cache=settings.expert_cache,
        kv=sum(kv_bytes(layer, settings) for layer in shape.layers),
        state=sum(state_bytes(layer, settings) for layer in shape.layers),
        compute=compute_bytes(shape, shape.layers, settings),
        draft=_draft_bytes(shape, settings),
        vision=shape.projector_bytes + _VISION_COMPUTE if settings.vision else 0,
        repack=shape.largest_tensor if settings.repack else 0,  # it passes through a buffer
        checkpoints=checkpoint_bytes(shape, settings) * settings.checkpoints * settings.slots,
        prompt_cache=settings.prompt_cache,
        other=_PROCESSES
        + _PER_VOCABULARY_ENTRY * shape.vocabulary
        + _PER_THREAD * settings.threads
        + _PER_CONTEXT_TOKEN * settings.total_context
        + (_MAPPED_PER_LAYER * len(layers) if settings.paged else 0),
    )
    if settings.paged:
        return Budget(ram, max(experts - settings.expert_cache, 0))
    if settings.mapped and ram.free < 0:  # the OS pages the experts in and out
        on_disk = min(-ram.free, max(experts - smallest_expert_cache(shape, settings), 0))
        return Budget(replace(ram, weights=ram.weights - on_disk), on_disk)
    return Budget(ram)


def loaded_layers(shape: Shape, settings: Settings) -> tuple[Layer, ...]:
    return shape.layers + (shape.draft_layers if settings.draft_tokens else ())


def compute_bytes(shape: Shape, layers: tuple[Layer, ...], settings: Settings) -> int:
    """One batch's activations, the attention masks, and the logits that are asked for."""
    tokens = min(settings.ubatch, settings.batch, settings.total_context)
    activations = 4 * (max(layer.activations for layer in layers) + 4 * shape.width)
    masks = {cells(layer, settings) for layer in layers if layer.key_width}
    if settings.flash_attention == "off":  # the scores of every head are stored
        attention = 4 * sum(masks) + 4 * shape.heads * max(masks, default=0)
    else:
        attention = 2 * sum(masks)
    logits = 4 * shape.vocabulary * settings.slots * (1 + settings.draft_tokens)
    # The kernels' scratch space holds a quantised copy of their input.
    return tokens * (activations * 5 // 4 + attention) + 2 * logits


def _draft_bytes(shape: Shape, settings: Settings) -> int:
    if not settings.draft_tokens:
        return 0
    own = replace(settings, kv_k="f16", kv_v="f16")
    kv = sum(kv_bytes(layer, own) for layer in shape.draft_layers)
    return kv + compute_bytes(shape, shape.draft_layers, own)


def smallest_expert_cache(shape: Shape, settings: Settings) -> int:
    """Room for one token's experts in one layer while those of the next are read."""
    slots = [
        [_slot_bytes(tensor.size // tensor.shape[2]) for tensor in stacks]
        for layer in loaded_layers(shape, settings)
        if (stacks := list(filter(holds_experts, layer.tensors)))
    ]
    one_of_each_size = sum({size for layer in slots for size in layer})
    return max(one_of_each_size, 2 * shape.experts_used * max(map(sum, slots), default=0))


def largest_expert_cache(shape: Shape, settings: Settings) -> int:
    """Room for every expert."""
    return sum(
        _slot_bytes(tensor.size // tensor.shape[2]) * tensor.shape[2]
        for layer in loaded_layers(shape, settings)
        for tensor in filter(holds_experts, layer.tensors)
    )


def _slot_bytes(matrix_bytes: int) -> int:
    return round_up(matrix_bytes, _SECTOR) + _SECTOR

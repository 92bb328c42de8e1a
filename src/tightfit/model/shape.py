"""What a model's layers hold and cache, worked out from its header."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tightfit.errors import BadInput
from tightfit.model import drafts
from tightfit.model.adapters import adapted_tensors
from tightfit.model.attention import (
    ASSISTANT,
    COMPRESSING,
    NO_SCORING,
    SLIDING_BY_RULE,
    Attention,
    Cache,
    Scoring,
    attention_of,
    head_widths,
    idle_caches,
)
from tightfit.model.header import Tensor
from tightfit.model.keys import Keys
from tightfit.model.model import File, Model, block_of, holds_experts
from tightfit.model.recurrence import recurrence_of
from tightfit.units import GiB

_MOST_BLOCKS = 1024
# Those for which the rules here were compared with the engine's source or its logs.
_KNOWN = {
    *SLIDING_BY_RULE,
    *COMPRESSING,
    *("llama", "mistral3", "phi3", "gemma", "gemma4", "deepseek2", "glm4moe"),
    *("granite", "granitemoe", "granitehybrid", "jamba", "nemotron_h", "nemotron_h_moe"),
    *("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
    *("qwen3next", "qwen35", "qwen35moe", "qwen4exp"),
    *("deepseek32", "glm-dsa", "glm5-next", "hy_v4", "minimax-m3", "mistral-large4"),
    *("bailingmoe3", "kimi-k3", "kimi-linear", "lfm2", "lfm2moe", "minimax-01"),
    *("rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"),
}
_NO_BLOCK = "This file has no MTP block to draft with, and no mtp-*.gguf goes with it."
_TABLE = "per_layer_token_embd.weight"
_ARCHITECTURES = ("deepseek41", "gemma4", "qwen4exp")  # which mark that tensor as fit for it
_LARGEST_LOADED = 4 * GiB


@dataclass(frozen=True, eq=False)
class Layer:
    tensors: tuple[Tensor, ...] = field(repr=False)
    dense_bytes: int
    expert_bytes: int
    kv: tuple[Cache, ...]  # first the one that it attends over
    attention_products: int  # multiplications of one new token with one cached token
    window: int  # tokens that it attends to; 0 for all
    state_bytes: int  # recurrent state for each sequence
    # The most floats alive at once for each token, besides the residual stream:
    mixing_activations: int  # in attention or the recurrent step
    ffn_activations: int
    scoring: Scoring = NO_SCORING
    caches: bool = True  # an encoder keeps nothing, and Gemma's draft reads the model's cache
    # An earlier layer and its cache, which this one reads. Each other device holds a copy.
    borrowed: tuple[int, Cache] | None = None

    @property
    def key_width(self) -> int:
        """Values cached for each token; 0 for a layer without a cache."""
        return self.kv[0].key_width if self.kv else 0

    @property
    def value_width(self) -> int:
        return self.kv[0].value_width if self.kv else 0


@dataclass(frozen=True)
class DraftFile:
    """MTP blocks in a file of their own, which the engine loads as a second model, and whole."""

    embedding_bytes: int  # which stay in RAM
    other_bytes: int
    tied_bytes: int


@dataclass(frozen=True, eq=False)  # hashed by identity, for the planner's caches
class Shape:
    layers: tuple[Layer, ...]
    draft_layers: tuple[Layer, ...]  # MTP blocks, loaded only when they draft
    blocks: int  # in the model's own file, with MTP blocks that are absent or of no use
    inputs: tuple[Tensor, ...] = field(repr=False)  # the embeddings
    output: tuple[Tensor, ...] = field(repr=False)
    tied_bytes: int  # embeddings that are the output matrix too, and so are copied to its GPU
    largest_tensor: int
    width: int
    heads: int
    head_widths: frozenset[int]
    vocabulary: int
    trained_context: int
    original_context: int  # before any rope scaling that the file sets
    experts: int
    experts_used: int
    projector_bytes: int
    known: bool
    pooling: str | None = None
    drafts_always_loaded: bool = False  # as older engines do
    tables: tuple[Tensor, ...] = field(default=(), repr=False)  # embeddings that stay on disk
    draft_file: DraftFile | None = None  # if the draft layers come from one
    # By block, the caches that the model's own context allocates for MTP blocks, and never uses:
    idle_caches: tuple[tuple[int, Cache], ...] = ()
    ties_twice: bool = False  # it holds tied embeddings a second time even in RAM, unless mapped
    can_share_context: bool = True  # among slots, without changing what it computes
    no_drafts: str = _NO_BLOCK  # why there are no draft layers, if there are none
    draft_model: "Shape | None" = None
    adapters: tuple[tuple[Tensor, int], ...] = ()  # each adapted tensor, and its LoRAs' bytes


def shape_of(model: Model) -> Shape:
    keys = Keys(model.shards[0])
    blocks, main_blocks = keys.number("block_count"), drafts.main_blocks(model)
    if not 0 < main_blocks <= blocks <= _MOST_BLOCKS or not keys.number("context_length"):
        raise BadInput(
            f"{model.path} is not a language model that the engine can run: its header gives "
            f"{blocks:,} layers and a context of {keys.number('context_length'):,}. "
            "Download it again, or name another file."
        )
    if flaw := _contradiction(model, keys, blocks):
        raise BadInput(f"{model.path} has a damaged header: {flaw}. Download it again.")
    tables = tables_on_demand(model)
    loaded = [tensor for tensor in model.tensors.values() if tensor not in tables]
    by_block, main = _by_block(loaded), range(main_blocks)
    caches = model.is_causal or not model.pooling
    embedding = model.tensors.get("token_embd.weight")
    shape = Shape(
        layers=tuple(_layer(keys, index, by_block[index], caches=caches) for index in main),
        draft_layers=(),
        blocks=blocks,
        inputs=tuple(tensor for tensor in by_block[None] if "token_embd" in tensor.name),
        output=tuple(tensor for tensor in by_block[None] if "token_embd" not in tensor.name),
        tied_bytes=_tied_bytes(loaded),
        largest_tensor=max((tensor.size for tensor in loaded), default=0),
        width=keys.number("embedding_length"),
        heads=max(keys.number("attention.head_count", index) for index in range(blocks)),
        head_widths=frozenset(width for index in main for width in head_widths(keys, index)),
        vocabulary=embedding.shape[-1] if embedding else 0,
        trained_context=keys.number("context_length"),
        original_context=keys.number("rope.scaling.original_context_length")
        or keys.number("context_length"),
        experts=keys.number("expert_count"),
        experts_used=max(keys.number("expert_used_count", index) for index in range(blocks)),
        projector_bytes=model.projector.weight_bytes if model.projector else 0,
        known=model.architecture in _KNOWN,
        pooling=model.pooling,
        tables=tables,
        idle_caches=tuple(idle_caches(keys, range(main_blocks, blocks))),
        ties_twice=model.architecture == "gemma4",  # on engines before December 2026
        can_share_context=model.architecture != "minimax-m3",  # it would attend densely
        draft_model=shape_of(model.draft_model) if model.draft_model else None,
        adapters=adapted_tensors(model),
    )
    if not drafts.has_graph(model):
        reason = f"llama.cpp cannot draft with MTP for this architecture, {model.architecture}."
        return replace(shape, no_drafts=reason)
    if drafts.has_own_blocks(model):
        own = (_layer(keys, i, by_block[i], is_draft=True) for i in range(main_blocks, blocks))
        return replace(shape, draft_layers=tuple(own))
    return _with_draft_file(shape, model.draft) if model.draft else shape


def _contradiction(model: Model, keys: Keys, blocks: int) -> str | None:
    """Name a count that cannot go with the tensors. Recurrent models rightly have no heads."""
    heads, used = (
        max(keys.number(key, index) for index in range(blocks))
        for key in ("attention.head_count", "expert_used_count")
    )
    experts, tensors = keys.number("expert_count"), model.tensors.values()
    if not keys.number("embedding_length"):
        return "it gives the layers a width of 0"
    if not heads and any(".attn_q" in tensor.name for tensor in tensors):
        return "it gives the attention layers 0 heads"
    if any(map(holds_experts, tensors)) and not 0 < used <= experts:
        return f"it says that a token uses {used:,} of {experts:,} experts"
    return None


def _with_draft_file(shape: Shape, draft: File) -> Shape:
    keys, by_block = Keys(draft), _by_block(draft.header.tensors)
    caches, blocks = keys.architecture != ASSISTANT, drafts.draft_blocks(draft)
    layers = (_layer(keys, i, by_block[i], is_draft=True, caches=caches) for i in blocks)
    embeddings = sum(tensor.size for tensor in by_block[None] if "token_embd" in tensor.name)
    sizes = DraftFile(embeddings, draft.weight_bytes - embeddings, _tied_bytes(by_block[None]))
    return replace(shape, draft_layers=tuple(layers), draft_file=sizes)


def _by_block(tensors: Iterable[Tensor]) -> dict[int | None, list[Tensor]]:
    by_block: dict[int | None, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_block[block_of(tensor)].append(tensor)
    return by_block


def _tied_bytes(tensors: Iterable[Tensor]) -> int:
    sizes = {tensor.name: tensor.size for tensor in tensors}
    return 0 if "output.weight" in sizes else sizes.get("token_embd.weight", 0)


def _layer(
    keys: Keys, index: int, tensors: list[Tensor], *, is_draft: bool = False, caches: bool = True
) -> Layer:
    recurrence = recurrence_of(keys, index, {tensor.name.split(".")[2] for tensor in tensors})
    attends = not (recurrence and recurrence.replaces_attention)
    attention = attention_of(keys, index, is_draft) if attends else Attention()
    expert_bytes = sum(tensor.size for tensor in tensors if holds_experts(tensor))
    return Layer(
        tensors=tuple(tensors),
        dense_bytes=sum(tensor.size for tensor in tensors) - expert_bytes,
        expert_bytes=expert_bytes,
        kv=attention.caches,
        attention_products=attention.products,
        window=attention.window,
        state_bytes=4 * (attention.state + (recurrence.state if recurrence else 0)),
        mixing_activations=(recurrence or attention).activations + _mixer_activations(keys),
        ffn_activations=_feed_forward_activations(keys, index, tensors),
        scoring=attention.scoring,
        caches=caches,
        borrowed=attention.borrowed,
    )


def _mixer_activations(keys: Keys) -> int:
    """Some models mix several residual streams, which takes more copies at a low rank."""
    copies = 3 if keys.has("hyper_connection.low_rank") else 1
    return copies * keys.number("hyper_connection.count") * keys.number("embedding_length")


def _feed_forward_activations(keys: Keys, index: int, tensors: list[Tensor]) -> int:
    """Gate, up and their product; or the experts' results, before and after their weighting."""
    most = 0
    for tensor in tensors:
        if holds_experts(tensor) and "_down_" in tensor.name:
            hidden, width, _ = tensor.shape
            most = max(most, keys.number("expert_used_count", index) * max(3 * hidden, 2 * width))
        elif ".ffn_down" in tensor.name and tensor.name.endswith(".weight"):
            most = max(most, 3 * tensor.shape[0])
    return most


def tables_on_demand(model: Model) -> tuple[Tensor, ...]:
    """Return the tensors that the engine reads through its mapping for as long as it runs.

    It does so in every load mode, and no -ot moves them.
    """
    table = model.tensors.get(_TABLE)
    if table and table.size > _LARGEST_LOADED and model.architecture in _ARCHITECTURES:
        return (table,)
    return ()

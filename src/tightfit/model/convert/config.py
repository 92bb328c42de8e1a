"""Read config.json: the model's dimensions, and whether the engine can compute it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import MODEL_ARCH, GGUFWriter

from tightfit.model.convert.fields import Fields
from tightfit.model.convert.files import CONFIG, damaged, unconvertible
from tightfit.model.convert.rope import Rope, read_rope

_ARCHITECTURES = {
    "LlamaForCausalLM": MODEL_ARCH.LLAMA,
    "LLaMAForCausalLM": MODEL_ARCH.LLAMA,
    "GraniteMoeForCausalLM": MODEL_ARCH.GRANITE_MOE,
}
_MOST_LAYERS = 512  # the engine's limit


@dataclass(frozen=True)
class Granite:
    """What Granite MoE adds to Llama."""

    experts: int
    experts_used: int
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


@dataclass(frozen=True)
class Config:
    architecture: MODEL_ARCH
    layers: int
    context: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    norm_epsilon: float
    tied_embeddings: bool
    rope: Rope
    granite: Granite | None

    def add_to(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_vocab_size(self.vocabulary)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        self.rope.add_to(writer)
        if granite := self.granite:
            writer.add_expert_count(granite.experts)
            writer.add_expert_used_count(granite.experts_used)
            writer.add_attention_scale(granite.attention_scale)
            writer.add_embedding_scale(granite.embedding_scale)
            writer.add_residual_scale(granite.residual_scale)
            writer.add_logit_scale(granite.logit_scale)


def check_convertible(config: Mapping[str, Any], source: str) -> None:
    """Raise BadInput unless `config`, the content of config.json, describes what we convert."""
    read_config(config, source)


def read_config(config: Mapping[str, Any], source: str) -> Config:
    architecture = _architecture(config, source)
    if config.get("quantization_config") or config.get("quantization"):  # the second is MLX's
        raise unconvertible(source, "its weights are already quantised for another engine")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise unconvertible(source, f"its activation is {activation}, and the engine's is silu")

    # The defaults are those of transformers.
    fields = Fields(config, f"{CONFIG} of {source}")
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_size = fields.count("head_dim", width // heads)
    if heads % kv_heads or head_size % 2:
        raise damaged(
            fields.origin, f"{heads} heads of size {head_size} cannot share {kv_heads} KV heads"
        )
    context = fields.count("max_position_embeddings", 2048)
    return Config(
        architecture=architecture,
        layers=fields.count("num_hidden_layers", most=_MOST_LAYERS),
        context=context,
        width=width,
        feed_forward=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=fields.count("vocab_size"),
        norm_epsilon=fields.number("rms_norm_eps", 1e-6),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        rope=read_rope(fields, context, source),
        granite=_read_granite(fields) if architecture is MODEL_ARCH.GRANITE_MOE else None,
    )


def _architecture(config: Mapping[str, Any], source: str) -> MODEL_ARCH:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else "not stated"
    if name not in _ARCHITECTURES:
        raise unconvertible(
            source,
            f"its architecture is {name}, and tightfit converts only LlamaForCausalLM and "
            "GraniteMoeForCausalLM",
        )
    return _ARCHITECTURES[name]


def _read_granite(fields: Fields) -> Granite:
    experts = fields.count("num_local_experts", 8)
    return Granite(
        experts=experts,
        experts_used=fields.count("num_experts_per_tok", 2, most=experts),
        attention_scale=fields.number("attention_multiplier", 1),
        embedding_scale=fields.number("embedding_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        logit_scale=fields.number("logits_scaling", 1),
    )

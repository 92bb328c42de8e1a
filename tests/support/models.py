"""Small models with random weights that the real engine runs, in the layouts that files have."""

import re
import string
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import standin
from tightfit.model.model import load_model

TINY = standin.SHAPES["tiny"]


def write_standin(path, shape, *flags):
    subprocess.run([sys.executable, standin.__file__, shape, path, *flags], check=True)
    return path


def hybrid(path, *, merged=False, split=False, layers=8):
    """A deeper tiny stand-in, whose down matrices are partly Q6_K and partly Q4_K.

    When split, the second of three shards has all the dense tensors, the others the experts.
    """
    shape = replace(TINY, layers=layers)
    layout = list(standin.tensors(shape, shape.layers))
    if merged:
        layout = [
            (name.replace("gate_exps", "gate_up_exps"), (dims[0], 2 * dims[1], dims[2]), kind)
            if "gate_exps" in name
            else (name, dims, kind)
            for name, dims, kind in layout
            if "up_exps" not in name
        ]
    parts = [layout]
    if split:
        experts = [tensor for tensor in layout if "_exps" in tensor[0]]
        parts = [experts[:10], [t for t in layout if t not in experts], experts[10:]]
    random = np.random.default_rng(0)
    paths = []
    for index, part in enumerate(parts):
        name = f"{path.stem}-{index + 1:05}-of-{len(parts):05}.gguf" if split else path.name
        paths.append(path.with_name(name))
        writer = gguf.GGUFWriter(paths[-1], shape.arch)
        if index == 0:
            standin.describe(writer, shape, shape.layers)
        if split:
            writer.add_uint16("split.no", index)
            writer.add_uint16("split.count", len(parts))
            writer.add_int32("split.tensors.count", len(layout))
        for name, dims, kind in part:
            data = standin.weights((name, dims, kind), 0.65, random)
            rows = data.view(np.uint8).reshape(*dims[:0:-1], -1)
            writer.add_tensor(name, rows, raw_dtype=kind)
        _finish(writer)
    return paths[0]


def part_of_mtp(path, keep, blocks=1, shape=TINY):
    """The tiny stand-in with MTP blocks, cut down to the tensors whose names `keep` accepts."""
    writer = gguf.GGUFWriter(path, shape.arch)
    standin.describe(writer, shape, shape.layers + blocks)
    random = np.random.default_rng(0)
    for name, dims, kind in standin.tensors(shape, shape.layers + blocks):
        data = standin.weights((name, dims, kind), 0.65, random)
        if keep(name):
            writer.add_tensor(name, data.view(np.uint8).reshape(*dims[:0:-1], -1), raw_dtype=kind)
    _finish(writer)
    return path


def gpt_oss(path):
    """Sliding windows, and MXFP4 experts that have biases and are no whole number of sectors."""
    width, hidden, experts, vocabulary = 160, 96, 8, TINY.vocab
    writer = gguf.GGUFWriter(path, "gpt-oss")
    _describe(writer, blocks=4, width=width, ffn=hidden)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(hidden)
    writer.add_sliding_window(128)
    tensors = {"token_embd.weight": (vocabulary, width), "output.weight": (vocabulary, width)}
    tensors["output_norm.weight"] = (width,)
    for block in range(4):
        layer = _attention(width) | {
            "post_attention_norm.weight": (width,),
            "attn_output.bias": (width,),
            "attn_sinks.weight": (2,),
            "ffn_gate_inp.weight": (experts, width),
            "ffn_gate_inp.bias": (experts,),
        }
        sizes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        for part, (rows, columns) in sizes.items():
            layer[f"ffn_{part}_exps.weight"] = (experts, rows, columns)
            layer[f"ffn_{part}_exps.bias"] = (experts, rows)
        tensors |= {f"blk.{block}.{name}": shape for name, shape in layer.items()}
    _write_noise(writer, tensors)
    return path


def narrow_moe(path):
    """So narrow that a software GPU reads 2,048 tokens in seconds. Its experts take 6 MiB."""
    width, experts, blocks = 64, 32, 4
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, blocks=blocks, width=width, ffn=width)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(2)
    tensors = {"token_embd.weight": (TINY.vocab, width), "output.weight": (TINY.vocab, width)}
    tensors["output_norm.weight"] = (width,)
    for block in range(blocks):
        layer = _attention(width) | {"ffn_norm.weight": (width,)}
        layer["ffn_gate_inp.weight"] = (experts, width)
        for part in ("gate", "up", "down"):
            layer[f"ffn_{part}_exps.weight"] = (experts, width, width)
        tensors |= {f"blk.{block}.{name}": shape for name, shape in layer.items()}
    _write_noise(writer, tensors, experts=Type.F32)
    return path


def dense(path, architecture="llama", context=2048, silent=False):
    """A silent one ends each answer at once. Noise would break the format that a template sets."""
    width, hidden = 128, 256
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, blocks=2, width=width, ffn=hidden, context=context)
    tensors = {"token_embd.weight": (TINY.vocab, width), "output.weight": (TINY.vocab, width)}
    tensors["output_norm.weight"] = (width,)
    for block in range(2):
        layer = _attention(width) | {
            "ffn_norm.weight": (width,),
            "ffn_gate.weight": (hidden, width),
            "ffn_up.weight": (hidden, width),
            "ffn_down.weight": (width, hidden),
        }
        tensors |= {f"blk.{block}.{name}": shape for name, shape in layer.items()}
    _write_noise(writer, tensors, silent)
    return path


def lora(path, base, adapts=".weight", rank=4, seed=0, architecture=None):
    """An adapter for each of `base`'s matrices whose name holds `adapts`."""
    model = load_model(base)
    writer = gguf.GGUFWriter(path, architecture or model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    random = np.random.default_rng(seed)
    for name, tensor in model.tensors.items():
        if adapts in name and re.search(
            r"\.(attn_[qkv]+|ffn_(up|gate|down)(_exps|_shexp)?)\.weight", name
        ):
            columns, rows, *experts = tensor.shape
            for half, shape in {"a": (rank, columns), "b": (rows, rank)}.items():
                data = random.standard_normal((*experts, *shape), np.float32)
                writer.add_tensor(f"{name}.lora_{half}", data * np.float32(shape[1] ** -0.5))
    _finish(writer)
    return path


def twin(path, base, differs):
    """A copy of `base` in which the F32 tensors whose names hold `differs` are a little smaller."""
    data = bytearray(base.read_bytes())
    for name, tensor in load_model(base).tensors.items():
        if differs in name:
            np.frombuffer(data, np.float32, tensor.size // 4, tensor.offset)[:] *= 0.7
    path.write_bytes(data)
    return path


def unknown_to_the_wheel(path):
    """A dense model of an architecture that the December 2026 source has and the wheel lacks."""
    width, hidden = 128, 256
    writer = gguf.GGUFWriter(path, "domynedge")
    _describe(writer, blocks=1, width=width, ffn=hidden)
    writer.add_sliding_window(128)
    writer.add_uint32("domynedge.rope.dimension_count_swa", 64)
    for pattern in ("sliding_window_pattern", "rope_pattern"):
        writer.add_array(f"domynedge.attention.{pattern}", [True])
    layer = _attention(width) | {"attn_k_norm.weight": (64,), "ffn_down.weight": (width, hidden)}
    layer |= {f"{name}_norm.weight": (width,) for name in ("post_attention", "ffn", "post_ffw")}
    layer |= {f"ffn_{part}.weight": (hidden, width) for part in ("gate", "up")}
    tensors = {"token_embd.weight": (TINY.vocab, width), "output.weight": (TINY.vocab, width)}
    tensors["output_norm.weight"] = (width,)
    _write_noise(writer, tensors | {f"blk.0.{name}": shape for name, shape in layer.items()})
    return path


def encoder(path, ranks=False, pooling=gguf.PoolingType.MEAN):
    """A BERT of 512 positions that makes a token of each letter. It embeds, or else it ranks."""
    width, hidden, letters = 64, 128, string.ascii_lowercase + string.digits
    marks = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = [*marks, *letters, *(f"\u2581{each}" for each in letters)]
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(2)
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    if pooling and not ranks:
        writer.add_pooling_type(pooling)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(vocabulary)
    writer.add_token_types([3 if each in marks else 1 for each in vocabulary])
    for name, number in {"pad": 0, "unk": 1, "bos": 2, "eos": 3, "sep": 3, "mask": 4}.items():
        getattr(writer, f"add_{name}_token_id")(number)
    matrices = {"token_embd": (len(vocabulary), width), "position_embd": (512, width)}
    matrices |= {"token_types": (2, width)}
    biased = {"token_embd_norm": (width,)} | ({"cls.output": (1, width)} if ranks else {})
    for block in range(2):
        layer = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
        layer |= {"attn_output_norm": (width,), "layer_output_norm": (width,)}
        layer |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        biased |= {f"blk.{block}.{name}": shape for name, shape in layer.items()}
    weights = {f"{name}.weight": shape for name, shape in (matrices | biased).items()}
    _write_noise(writer, weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()})
    return path


def projector(path, model_width, kind="gemma3"):
    """A vision encoder of one block. Gemma 3's makes 256 tokens of a picture; Pixtral's vary."""
    width, side, patch = 32, 128, 4
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    counts = {"image_size": side, "patch_size": patch, "projector.scale_factor": 2}
    counts |= {"embedding_length": width, "feed_forward_length": 2 * width, "block_count": 1}
    counts |= {"projection_dim": model_width, "attention.head_count": 1}
    for key, count in counts.items():
        writer.add_uint32(f"clip.vision.{key}", count)
    tensors = {
        "v.patch_embd.weight": (width, 3, patch, patch),
        "v.position_embd.weight": ((side // patch) ** 2, width),
        **{f"v.blk.0.attn_{part}.weight": (width, width) for part in ("q", "k", "v", "out")},
        **{f"v.blk.0.ln{number}.weight": (width,) for number in (1, 2)},
        "v.blk.0.ffn_up.weight": (2 * width, width),
        "v.blk.0.ffn_down.weight": (width, 2 * width),
        "mm.soft_emb_norm.weight": (width,),
        "mm.input_projection.weight": (width, model_width),
    }
    if kind == "pixtral":
        tensors = {name: shape for name, shape in tensors.items() if not name.startswith("mm.")}
        tensors |= {"mm.1.weight": (width, width), "mm.2.weight": (model_width, width)}
        tensors["v.token_embd.img_break"] = (model_width,)
    _write_noise(writer, tensors)
    return path


def _attention(width):
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (128, width),
        "attn_k.weight": (64, width),
        "attn_v.weight": (64, width),
        "attn_output.weight": (width, 128),
    }


def _describe(writer, blocks, width, ffn, context=8192):
    writer.add_block_count(blocks)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_key_length(64)
    writer.add_value_length(64)
    writer.add_layer_norm_rms_eps(1e-5)
    standin.add_vocabulary(writer, TINY.vocab)


def _write_noise(writer, shapes, silent=False, experts=Type.MXFP4):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        data = random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
        if "norm" in name:
            data[:] = 1
        if name == "output.weight":
            data *= 4
            data[:300] = 0  # as in the stand-in, only whole words win
        if silent and name == "token_embd.weight":
            data[:, 0] = 100
        if silent and name == "output.weight":
            data[standin.CONTROL.index("<|im_end|>"), 0] = 10
        kind = experts if len(shape) == 3 else Type.F32
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    _finish(writer)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

"""Converting safetensors checkpoints, on small synthetic ones."""

import errno
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tightfit.errors import BadInput, TightfitError
from tightfit.files.disk import partial_path
from tightfit.model.convert import check_convertible, convert, converted_size, source_files
from tightfit.model.convert.quantise import quantise
from tightfit.model.model import load_model
from tightfit.units import MiB

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "max_position_embeddings": 4096,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 2**-17,
    "rope_theta": 50_000,
    "vocab_size": 10,
}
GRANITE = LLAMA | {
    "architectures": ["GraniteMoeForCausalLM"],
    "attention_multiplier": 0.125,
    "embedding_multiplier": 12,
    "logits_scaling": 6,
    "num_experts_per_tok": 2,
    "num_local_experts": 3,
    "residual_multiplier": 0.25,
    "tie_word_embeddings": True,
}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TOKENIZER = {
    "added_tokens": [
        {"id": 0, "content": "<s>", "special": True},
        {"id": 5, "content": "</s>", "special": True},
        {"id": 6, "content": "<|turn|>", "special": False},
        {"id": 7, "content": "思考", "special": False},
    ],
    "pre_tokenizer": BYTES,
    "model": {
        "type": "BPE",
        "vocab": {"<s>": 0, "a": 1, "Ġ": 2, "Ġa": 3, "aa": 4},
        "merges": [["a", "a"], ["Ġ", "a"]],
    },
}
TOKENIZER_CONFIG = {
    "added_tokens_decoder": {"8": {"content": "<late>", "special": True}},
    "bos_token": "<s>",
    "eos_token": {"content": "</s>"},
    "chat_template": "{{ '用户' }}",
}
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def random_weights(config):
    """Values that BF16 and F16 both hold exactly."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
    }
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.router.layer"] = (experts, width)
        layer["block_sparse_moe.input_linear"] = (experts, 2 * inner, width)
        layer["block_sparse_moe.output_linear"] = (experts, width, inner)
    else:
        layer["mlp.gate_proj"] = layer["mlp.up_proj"] = (inner, width)
        layer["mlp.down_proj"] = (width, inner)
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.integers(-100, 100, shape).astype(np.float32) / 256
        for name, shape in shapes.items()
    }


def write_json(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def write_safetensors(path, weights, dtype="BF16"):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in weights.items():
        raw = gguf.quantize(values, Type[dtype]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


class Checkpoint:
    def __init__(self, root: Path, config=LLAMA, tokenizer=TOKENIZER):
        self.folder, self.target = root / "我的 model", root / "转换 out" / "模型 [1].gguf"
        self.file = self.folder / "model.safetensors"
        self.weights = random_weights(config)
        self.folder.mkdir()
        write_json(self.folder / "config.json", config)
        write_json(self.folder / "tokenizer.json", tokenizer)
        write_json(self.folder / "tokenizer_config.json", TOKENIZER_CONFIG)
        self.save()

    def save(self, dtype="BF16"):
        write_safetensors(self.file, self.weights, dtype)

    def shard(self):
        self.file.unlink()
        places = {
            name: f"model-{n % 2 + 1}-of-2.safetensors" for n, name in enumerate(self.weights)
        }
        for shard in set(places.values()):
            part = {name: self.weights[name] for name in places if places[name] == shard}
            write_safetensors(self.folder / shard, part)
        write_json(self.folder / "model.safetensors.index.json", {"weight_map": places})

    def convert(self):
        """The result's metadata and tensors, as the gguf package reads them."""
        convert(self.folder, self.target)
        reader = gguf.GGUFReader(self.target)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        return metadata, {t.name: (t.tensor_type, np.array(t.data)) for t in reader.tensors}

    def written(self):
        return [path.name for path in self.target.parent.glob("*")]

    def assert_refused(self, message):
        with pytest.raises(BadInput, match=message):
            convert(self.folder, self.target)
        assert self.written() == []


@pytest.fixture
def llama(tmp_path):
    return Checkpoint(tmp_path)


def assert_holds(tensor, values, kind=Type.Q8_0):
    assert tensor[0] == kind
    np.testing.assert_array_equal(tensor[1], gguf.quantize(values, kind), strict=True)


def rope_order(rows):
    """For heads of 8 rows."""
    return [head + row for head in range(0, rows, 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]


@pytest.fixture(params=["whole tensors", "pieces"])
def any_piece_size(request, monkeypatch):
    if request.param == "pieces":
        monkeypatch.setattr("tightfit.model.convert.tensors._PIECE_VALUES", 150)


@pytest.mark.usefixtures("any_piece_size")
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_llama_tensors(llama, dtype):
    llama.save(dtype)
    _, tensors = llama.convert()
    layer = {name.removeprefix("model.layers.1."): w for name, w in llama.weights.items()}
    assert len(tensors) == 21
    assert_holds(tensors["token_embd.weight"], layer["model.embed_tokens.weight"])
    assert_holds(tensors["output.weight"], layer["lm_head.weight"])
    assert_holds(tensors["output_norm.weight"], layer["model.norm.weight"], Type.F32)
    for ours, theirs in (("attn_norm", "input"), ("ffn_norm", "post_attention")):
        assert_holds(tensors[f"blk.1.{ours}.weight"], layer[f"{theirs}_layernorm.weight"], Type.F32)
    assert_holds(tensors["blk.1.attn_q.weight"], layer["self_attn.q_proj.weight"][rope_order(64)])
    assert_holds(tensors["blk.1.attn_k.weight"], layer["self_attn.k_proj.weight"][rope_order(16)])
    assert_holds(tensors["blk.1.attn_v.weight"], layer["self_attn.v_proj.weight"])
    assert_holds(tensors["blk.1.attn_output.weight"], layer["self_attn.o_proj.weight"])
    for role in ("gate", "up", "down"):
        assert_holds(tensors[f"blk.1.ffn_{role}.weight"], layer[f"mlp.{role}_proj.weight"])


@pytest.mark.usefixtures("any_piece_size")
def test_granite_experts_are_split_and_its_embeddings_tied(tmp_path):
    granite = Checkpoint(tmp_path, GRANITE)
    _, tensors = granite.convert()
    fused, down, router = (
        granite.weights[f"model.layers.1.block_sparse_moe.{name}.weight"]
        for name in ("input_linear", "output_linear", "router.layer")
    )
    assert_holds(tensors["blk.1.ffn_gate_exps.weight"], fused[:, :96])
    assert_holds(tensors["blk.1.ffn_up_exps.weight"], fused[:, 96:])
    assert_holds(tensors["blk.1.ffn_down_exps.weight"], down)
    assert_holds(tensors["blk.1.ffn_gate_inp.weight"], router, Type.F32)
    assert "output.weight" not in tensors
    assert load_model(granite.target).architecture == "granitemoe"


def test_granite_metadata(tmp_path):
    metadata, _ = Checkpoint(tmp_path, GRANITE).convert()
    prefix = "granitemoe."
    assert {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)} == {
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": 8,
        "attention.layer_norm_rms_epsilon": 2**-17,
        "attention.scale": 0.125,
        "attention.value_length": 8,
        "block_count": 2,
        "context_length": 4096,
        "embedding_length": 64,
        "embedding_scale": 12,
        "expert_count": 3,
        "expert_used_count": 2,
        "feed_forward_length": 96,
        "logit_scale": 6,
        "residual_scale": 0.25,
        "rope.dimension_count": 8,
        "rope.freq_base": 50_000,
        "vocab_size": 10,
    }
    assert metadata["general.name"] == "模型 [1]"


def test_biases_follow_their_rows_and_cached_frequencies_are_dropped(llama):
    bias = np.arange(16, dtype=np.float32)
    for name in ("k_proj.bias", "v_proj.bias", "rotary_emb.inv_freq"):
        llama.weights[f"model.layers.0.self_attn.{name}"] = bias
    llama.save()
    _, tensors = llama.convert()
    assert len(tensors) == 23
    assert_holds(tensors["blk.0.attn_k.bias"], bias[rope_order(16)], Type.F32)
    assert_holds(tensors["blk.0.attn_v.bias"], bias, Type.F32)


def test_rows_of_partial_blocks_stay_f16(tmp_path):
    odd = Checkpoint(tmp_path, LLAMA | {"intermediate_size": 41, "head_dim": 12})
    metadata, tensors = odd.convert()
    down = odd.weights["model.layers.0.mlp.down_proj.weight"]
    assert_holds(tensors["blk.0.ffn_down.weight"], down, Type.F16)
    assert_holds(tensors["output.weight"], odd.weights["lm_head.weight"])
    assert metadata["llama.attention.key_length"] == metadata["llama.rope.dimension_count"] == 12


def test_shards_give_the_same_file(llama):
    convert(llama.folder, llama.target)
    whole = llama.target.read_bytes()
    llama.target.unlink()
    llama.shard()
    convert(llama.folder, llama.target)
    assert llama.target.read_bytes() == whole


def test_quantise_matches_the_gguf_package():
    random = np.random.default_rng(1)
    blocks = random.standard_normal((4000, 32)) * 10.0 ** random.uniform(-12, 4, (4000, 1))
    blocks = blocks.astype(np.float32)
    halves = np.arange(-15, 16, dtype=np.float32) + 0.5
    blocks[0] = 0
    blocks[1:4, 0] = 127  # a scale of 1
    blocks[1:4, 1:] = halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves)
    assert quantise(blocks.flatten()) == gguf.quantize(blocks, Type.Q8_0).tobytes()


@pytest.mark.filterwarnings("error")
def test_denormals_quantise_to_zero():
    assert quantise(np.full(32, 1e-40, np.float32)) == bytes(34)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 7}}, {"freq_base": 7}),
        (
            {"rope_scaling": {"type": "linear", "factor": 4}},
            {"scaling.type": "linear", "scaling.factor": 4},
        ),
        (
            {"rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}},
            {"scaling.type": "yarn", "scaling.factor": 8, "scaling.original_context_length": 64},
        ),
    ],
)
def test_rope_metadata(tmp_path, config, expected):
    metadata, _ = Checkpoint(tmp_path, LLAMA | config).convert()
    rope = {k.removeprefix("llama.rope."): v for k, v in metadata.items() if ".rope." in k}
    assert rope == {"dimension_count": 8, "freq_base": 50_000} | expected


def test_llama3_rope_factors(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 1000}
    config = LLAMA | {"rope_theta": 10_000, "rope_scaling": scaling}
    metadata, tensors = Checkpoint(tmp_path, config).convert()
    # The dimensions turn 159, 15.9, 1.59 and 0.159 times: the third is 19.7% of the way to 4.
    assert list(tensors["rope_freqs.weight"][1]) == pytest.approx([1, 1, 3.361, 8], abs=1e-3)
    assert "llama.rope.scaling.type" not in metadata


def test_byte_level_vocabulary(llama):
    metadata, _ = llama.convert()
    control, normal = [TokenType.CONTROL], [TokenType.NORMAL]
    assert {k.split(".")[-1]: v for k, v in metadata.items() if k.startswith("tokenizer.")} == {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": ["<s>", "a", "Ġ", "Ġa", "aa", "</s>", "<|turn|>", "思考", "<late>", "[PAD9]"],
        "token_type": [
            *(control + normal * 4 + control * 2),
            *(TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNUSED),
        ],
        "merges": ["a a", "Ġ a"],
        "bos_token_id": 0,
        "eos_token_id": 5,
        "add_bos_token": False,
        "chat_template": "{{ '用户' }}",
    }


def test_template_in_its_own_file_and_a_list_of_end_tokens(tmp_path):
    llama = Checkpoint(tmp_path, LLAMA | {"eos_token_id": [6, 5]})
    write_json(llama.folder / "tokenizer_config.json", {"add_bos_token": True})
    (llama.folder / "chat_template.jinja").write_text("{{ '助手' }}", encoding="utf-8")
    metadata, _ = llama.convert()
    assert metadata["tokenizer.chat_template"] == "{{ '助手' }}"
    assert metadata["tokenizer.ggml.eos_token_id"] == 6
    assert metadata["tokenizer.ggml.add_bos_token"] is True


def split_by(*steps, **model):
    sequence = {"type": "Sequence", "pretokenizers": steps}
    return TOKENIZER | {"pre_tokenizer": sequence, "model": TOKENIZER["model"] | model}


def split_by_pattern(pattern, **model):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return split_by(split, BYTES | {"use_regex": False}, **model)


@pytest.mark.parametrize(
    ("tokenizer", "name"),
    [
        (split_by({"type": "Digits", "individual_digits": True}, BYTES), "smollm"),
        (split_by_pattern(LLAMA3_PATTERN, ignore_merges=True), "llama-bpe"),
        (split_by_pattern(LLAMA3_PATTERN), "smaug-bpe"),
        (split_by_pattern(LLAMA3_PATTERN.replace("{1,3}", "")), "qwen2"),
    ],
)
def test_splitting_is_named(tmp_path, tokenizer, name):
    metadata, _ = Checkpoint(tmp_path, LLAMA, tokenizer).convert()
    assert metadata["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize(
    "tokenizer",
    [
        split_by_pattern(LLAMA3_PATTERN.replace("{1,3}", "{1,2}")),
        split_by({"type": "Digits", "individual_digits": False}, BYTES),
        split_by(BYTES | {"add_prefix_space": True}),
        split_by(BYTES, type="Unigram"),
        split_by(METASPACE),
        split_by(METASPACE | {"split": True}, byte_fallback=True),
        TOKENIZER | {"normalizer": {"type": "Lowercase"}},
    ],
)
def test_unknown_splitting_is_refused(tmp_path, tokenizer):
    Checkpoint(tmp_path, LLAMA, tokenizer).assert_refused("splits text.*GGUF repository")


@pytest.mark.parametrize(
    ("stage", "prefix"),
    [
        ({"pre_tokenizer": METASPACE}, True),
        ({"pre_tokenizer": METASPACE | {"prepend_scheme": "never"}}, False),
        ({"normalizer": MARK_SPACES}, False),
        (
            {
                "normalizer": {
                    "type": "Sequence",
                    "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES],
                }
            },
            True,
        ),
    ],
)
def test_sentencepiece_scores_rank_the_merges(tmp_path, stage, prefix):
    model = {
        "byte_fallback": True,
        "vocab": {"<0x0A>": 0, "▁a": 1, "▁aa": 2, "aa": 3, "a": 4, "▁": 5, "<unk>": 6},
        "unk_token": "<unk>",
        "merges": ["a a", "▁ aa", "▁ a", "▁a a"],
    }
    metadata, _ = Checkpoint(tmp_path, LLAMA, stage | {"model": model}).convert()
    assert metadata["tokenizer.ggml.model"] == "llama"
    assert metadata["tokenizer.ggml.add_space_prefix"] is prefix
    assert metadata["tokenizer.ggml.scores"][:5] == [-4, -2, -1, 0, -4]
    assert metadata["tokenizer.ggml.token_type"][:2] == [TokenType.BYTE, TokenType.NORMAL]
    assert metadata["tokenizer.ggml.token_type"][6] == TokenType.UNKNOWN


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3MoeForCausalLM"),
        ({"architectures": None}, "not stated"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
    ],
)
def test_other_models_are_pointed_to_a_gguf_repository(change, cause):
    check_convertible(LLAMA, "org/Some-7B")
    with pytest.raises(BadInput, match=rf"org/Some-7B: .*{cause}.*search=Some-7B\+GGUF"):
        check_convertible(LLAMA | change, "org/Some-7B")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "lacks the entry 'hidden_size'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is 'small'"),
        ({"rope_scaling": 4}, "rope scaling is 4"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, r"no place for the tensor model\.layers\.1"),
        ({"intermediate_size": 32}, r"shape \(32, 64\), and has the shape \(96, 64\)"),
    ],
)
def test_wrong_config(llama, change, message):
    write_json(llama.folder / "config.json", LLAMA | change)
    llama.assert_refused(message)


def test_untied_embeddings_need_an_output_matrix(llama):
    del llama.weights["lm_head.weight"]
    llama.save()
    llama.assert_refused(r"lm_head\.weight .* is missing")


def test_vocabulary_larger_than_the_embeddings(tmp_path):
    Checkpoint(tmp_path, LLAMA | {"vocab_size": 4}).assert_refused("5 tokens, and the model only 4")


@pytest.mark.parametrize("content", [b'{"model": ', b"\xff\xfe", b"[]"])
@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"],
)
def test_bad_json(llama, name, content):
    llama.shard()
    (llama.folder / name).write_bytes(content)
    llama.assert_refused(f"{name} is damaged")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "config.json is missing"),
        ("tokenizer.json", "has no tokenizer.json"),
        ("model.safetensors.index.json", "neither model.safetensors"),
        ("model-2-of-2.safetensors", "model-2-of-2.safetensors is missing"),
    ],
)
def test_missing_file(llama, name, message):
    llama.shard()
    (llama.folder / name).unlink()
    llama.assert_refused(message)


def test_index_stays_within_its_folder(llama):
    llama.file.rename(llama.folder.parent / "other.safetensors")
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    write_json(llama.folder / "model.safetensors.index.json", index)
    llama.assert_refused("another folder")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-100], "truncated.* 100 bytes are missing"),
        (lambda data: data[:100], "truncated: it has 100 bytes"),
        (lambda data: b"", "not a safetensors file: it is empty"),
        (lambda data: b"<!doctype html>" * 9, "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data.replace(b'"dtype":', b'"dtype";', 1), "not valid JSON"),
        (lambda data: data.replace(b'"dtype"', b'"dtyp_"', 1), "lacks the entry 'dtype'"),
        (lambda data: data.replace(b"[10, 64]", b"[11, 64]", 1), "offsets .* disagree"),
        (lambda data: data.replace(b'"BF16"', b'"I8"  ', 1), "stored as I8"),
        (lambda data: data[:-2] + b"\xc0\x7f", "not finite"),
    ],
)
def test_bad_weights(llama, spoil, message):
    llama.file.write_bytes(spoil(llama.file.read_bytes()))
    llama.assert_refused(message)


def test_interruption_keeps_the_previous_file(llama):
    def interrupt(done, total):
        assert len(llama.written()) == 2
        raise KeyboardInterrupt

    llama.target.parent.mkdir()
    llama.target.write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt):
        convert(llama.folder, llama.target, interrupt)
    assert llama.written() == [llama.target.name]
    assert llama.target.read_bytes() == b"previous"


def test_disk_that_fills_up(llama, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TightfitError, match=r"is full.*TIGHTFIT_HOME"):
        convert(llama.folder, llama.target)
    assert llama.written() == []


def test_disk_too_small_from_the_start(llama, monkeypatch):
    usage = shutil.disk_usage(llama.folder)._replace(free=2048)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(TightfitError, match=r"needs 62 KiB .* has 2 KiB free"):
        convert(llama.folder, llama.target)


def test_unwritable_target(llama):
    llama.target.parent.write_bytes(b"a file, where the folder should be")
    with pytest.raises(TightfitError, match=r"Cannot use .*转换 out"):
        convert(llama.folder, llama.target)


def test_partial_file_of_a_killed_process_is_replaced(llama):
    llama.target.parent.mkdir()
    partial_path(llama.target).write_bytes(bytes(MiB))
    _, tensors = llama.convert()
    assert_holds(tensors["output.weight"], llama.weights["lm_head.weight"])
    assert llama.written() == [llama.target.name]


def test_large_tensors_are_streamed(tmp_path):
    large = Checkpoint(tmp_path, GRANITE | {"num_hidden_layers": 1, "intermediate_size": 2**16})
    reports = []
    tracemalloc.start()
    try:
        convert(large.folder, large.target, lambda *report: reports.append(report))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 24 * MiB  # each stack of experts is 48 MiB as F32
    total = load_model(large.target).shards[0].weight_bytes
    assert reports == sorted(set(reports))
    assert reports[-1] == (total, total)
    assert large.target.stat().st_size <= converted_size(large.file.stat().st_size)


def test_source_files():
    needed = ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer_config.json"]
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    sharded = [*shards, "model.safetensors.index.json"]
    others = [
        *("README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"),
        *("adapter_model.safetensors", "original/model.safetensors"),
    ]
    assert source_files(iter(others + needed + sharded)) == sorted(needed + sharded)
    single = [*needed, "model.safetensors"]
    assert source_files(others + single + sharded) == sorted(single)

"""The one value that the planner and the engines exchange, with all that is true of each part."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from operator import not_
from typing import Any

from tightfit import parsers
from tightfit.knob import INDIRECT, Affects, Cost, Group, Knob, Param, Passed
from tightfit.units import MiB, parse_size, parse_tokens

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
SPEC_TYPES = (
    *("none", "draft-mtp", "draft-simple"),
    *("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"),
)
SPLIT_MODES = ("none", "layer", "row", "tensor")  # in the order of llama.cpp's numbers
_BOTH, _NINFER = ("llama.cpp", "ninfer"), ("ninfer",)
_INT32 = 2**31 - 1


def _knob(default: Any, flags: str, help: str, parse: Any = None, **facts: Any) -> Any:
    on, _, off = flags.partition("/")
    knob = Knob(tuple(on.split()), tuple(off.split()), help, parse, **facts)
    return field(default=default, metadata={"knob": knob})


def _layers(default: Any, flags: str, help: str, parse: Any, **facts: Any) -> Any:
    usual = {"affects": Affects.PLACEMENT | Affects.BUFFERS, "embedded": INDIRECT, "gpu_only": True}
    usual |= {"group": Group.LAYERS, "cost": Cost.PLACEMENT}
    return _knob(default, flags, help, parse, **usual | facts)


def _cache_type(flags: str, help: str) -> Any:
    return _knob(
        "f16",
        flags,
        help,
        parsers.one_of(*KV_TYPES),
        metavar="TYPE",
        engines=_BOTH,
        passed=Passed.ALWAYS,
        embedded=INDIRECT,
        affects=Affects.BUFFERS | Affects.QUALITY,  # an Origin holds them apart from the rest
        group=Group.KV_TYPE,
        cost=Cost.KV_TYPE,
    )


def _draft_cache_type(half: str, help: str) -> Any:
    return _knob(
        "f16",
        f"-ct{half}d --spec-draft-type-{half} --cache-type-{half}-draft",
        help,
        parsers.one_of(*KV_TYPES),
        metavar="TYPE",
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
    )


def _rope(flags: str, help: str, parse: Any, embedded: Param, **facts: Any) -> Any:
    usual = {"affects": Affects.KV_STATE, "group": Group.STRETCH, "embedded": embedded}
    return _knob(None, flags, help, parse, **usual | facts)


def _sampler(
    flags: str, help: str, parse: Any, param: str, bit: int | None = None, **facts: Any
) -> Any:
    usual = {"embedded": Param(f"sampling.{param}", bit=bit), "is_request_field": True}
    return _knob(None, flags, help, parse, **usual | facts)


def _request_default(flags: str, help: str, parse: Any = None, **facts: Any) -> Any:
    unset = () if facts.get("repeats") else None
    return _knob(unset, flags, help, parse, passed=Passed.BY_REQUEST, embedded=INDIRECT, **facts)


def _ngram_mod(name: str, help: str) -> Any:
    param = Param(f"speculative.ngram_mod.n_{name}")
    return _knob(None, f"--spec-ngram-mod-n-{name}", help, parsers.whole(0, 1024), embedded=param)


@dataclass(frozen=True)
class Settings:
    """Sizes are bytes. None leaves a value to the model or the engine."""

    context: int = _knob(
        32_768,
        "--context",
        "Tokens that each conversation gets, like 100k.",
        parsers.context,
        metavar="TOKENS",
        engines=_BOTH,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.BUFFERS | Affects.QUALITY,
    )
    slots: int = _knob(
        1,
        "-np --parallel",
        "Conversations served at the same time.",
        parsers.whole(1, 256, ("-1",)),
        engines=_BOTH,
        passed=Passed.ALWAYS,
        embedded=Param("n_parallel"),
        affects=Affects.KV_STATE | Affects.BUFFERS | Affects.QUALITY,
        cost=Cost.SLOTS,
    )
    kv_unified: bool = _knob(
        False,
        "-kvu --kv-unified / -no-kvu --no-kv-unified",
        "Let the slots share one context instead of having one each.",
        engines=_BOTH,
        embedded=Param("kv_unified"),
        affects=Affects.KV_STATE | Affects.BUFFERS | Affects.QUALITY,
    )
    side_slot: bool = _knob(
        False,  # the planner adds it where it costs little
        "--side-slot / --no-side-slot",
        "A further slot for short requests, so that they do not push a long conversation out.",
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.BUFFERS,
    )
    devices: tuple[str, ...] = _knob(
        (),
        "-dev --device",
        "The GPUs to use, by the names that `tightfit engine` lists; or none.",
        parsers.devices,
        metavar="NAME,NAME",
        write=",".join,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
    )
    split_mode: str = _knob(
        "layer",
        "-sm --split-mode",
        "How several GPUs divide the model; none uses only the main GPU.",
        parsers.one_of(*SPLIT_MODES),
        metavar="|".join(SPLIT_MODES),
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT | Affects.BUFFERS,
    )
    main_gpu: int = _knob(
        0,
        "-mg --main-gpu",
        "The GPU that `-sm none` uses, counted from 0.",
        parsers.whole(0, 127),
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
    )
    gpu_layers: int = _layers(
        0,
        "-ngl --gpu-layers --n-gpu-layers",
        "Layers on the GPU, from the last.",
        parsers.gpu_layers,
        passed=Passed.ALWAYS,
    )
    cpu_moe_layers: int = _layers(
        0,
        "-ncmoe --n-cpu-moe",
        "Layers whose experts stay in RAM, from the first.",
        parsers.whole(0, 9999),
        cost=Cost.FFNS,
    )
    cpu_ffn_layers: int = _layers(
        0,
        "-ncffn --n-cpu-ffn",
        "The same for a dense model's FFNs.",
        parsers.whole(0, 9999),
        cost=Cost.FFNS,
    )
    tensor_split: tuple[float, ...] = _layers(
        (),
        "-ts --tensor-split",
        "Each GPU's share of the layers.",
        parsers.shares,
        metavar="N,N",
        write=parsers.write_shares,
    )
    tensor_overrides: tuple[tuple[str, str], ...] = _layers(
        (),
        "-ot --override-tensor",
        "Where matching tensors go.",
        parsers.overrides,
        metavar="REGEX=BUFFER",
        write=parsers.write_overrides,
        repeats=True,
        passed=Passed.NEVER,
        gpu_only=False,
    )
    gpu_expert_cache: int = _knob(
        0,
        "--moe-cache-mib",
        "MiB of VRAM that cache the experts in RAM.",
        parsers.mebibytes,
        write=parsers.write_mebibytes,
        embedded=Param("moe_cache_size"),
        gpu_only=True,
        affects=Affects.PLACEMENT | Affects.BUFFERS,
        cost=Cost.PLACEMENT,
    )
    gpu_cache_cpu_share: float = _knob(
        0.0,
        "--moe-cache-cpu-share",
        "The share of that cache's misses that the CPU computes, from 0 to 1.",
        parsers.real(0, 1),
        metavar="SHARE",
        gpu_only=True,
    )
    op_offload: bool = _knob(
        True,
        "--op-offload / --no-op-offload",
        "Copy weights from RAM to the GPU for prompts.",
        embedded=INDIRECT,
        gpu_only=True,
        affects=Affects.PLACEMENT | Affects.BUFFERS | Affects.TURN,
        cost=Cost.COMPUTE,
    )
    kv_k: str = _cache_type("-ctk --cache-type-k", "Type of the KV cache's keys.")
    kv_v: str = _cache_type("-ctv --cache-type-v", "Type of the KV cache's values.")
    kv_offload: bool = _knob(
        True,
        "-kvo --kv-offload / -nkvo --no-kv-offload",
        "Keep each layer's KV cache on its GPU, or all of them in RAM.",
        embedded=Param("no_kv_offload", not_),
        affects=Affects.PLACEMENT | Affects.BUFFERS,
    )
    swa_full: bool = _knob(
        False,
        "--swa-full",
        "Cache every token of the layers with a sliding window, so that any edit can reuse them.",
        embedded=Param("swa_full"),
        affects=Affects.KV_STATE | Affects.PLACEMENT | Affects.BUFFERS,
        cost=Cost.KV_TYPE,
    )
    flash_attention: str = _knob(
        "auto",
        "-fa --flash-attn",
        "Flash attention.",
        parsers.on_off_auto,
        metavar="on|off|auto",
        embedded=Param("flash_attn_type", {"auto": -1, "off": 0, "on": 1}.get),
        affects=Affects.KV_STATE | Affects.BUFFERS,
        cost=Cost.COMPUTE,
    )
    threads: int = _knob(
        1,
        "-t --threads",
        "CPU threads.",
        parsers.whole(1, 512, ("-1", "0")),
        passed=Passed.ALWAYS,
        embedded=Param("cpuparams.n_threads"),
        group=Group.THREADS,
    )
    batch_threads: int | None = _knob(
        None,
        "-tb --threads-batch",
        "CPU threads for prompts.",
        parsers.whole(1, 512, ("-1", "0")),
        embedded=Param("cpuparams_batch.n_threads"),
        group=Group.THREADS,
    )
    batch: int = _knob(
        2048,
        "-b --batch-size",
        "Prompt tokens handed to the engine at once.",
        parsers.whole(1, 2**20),
        passed=Passed.ALWAYS,
        embedded=Param("n_batch"),
        affects=Affects.BUFFERS | Affects.TURN,
        group=Group.BATCH,
    )
    ubatch: int = _knob(
        512,
        "-ub --ubatch-size",
        "Prompt tokens computed at once.",
        parsers.whole(1, 2**20),
        engines=_BOTH,
        passed=Passed.ALWAYS,
        embedded=Param("n_ubatch"),
        affects=Affects.BUFFERS | Affects.SPEED | Affects.TURN,
        group=Group.BATCH,
        cost=Cost.COMPUTE,
    )
    repack: bool = _knob(
        True,
        "--repack / -nr --no-repack",
        "Rearrange resident weights for faster CPU kernels.",
        embedded=Param("no_extra_bufts", not_),
        cost=Cost.RAM,
    )
    kernels: bool = _knob(
        False,  # as on an engine alone; the planner turns them on
        "--kernels / --no-kernels",
        "tightfit's CPU operators, on by default; or the engine's own arithmetic, to the bit.",
        passed=Passed.NEVER,
        embedded=INDIRECT,
    )
    expert_cache: int = _knob(
        0,
        "--expert-cache",
        "Force the pager on, with this much RAM.",
        parse_size,
        metavar="SIZE",
        write=lambda size: f"{size // MiB}M",
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
        cost=Cost.RAM,
    )
    pager_readers: int = _knob(
        8,
        "--pager-readers",
        "Experts that the pager reads at once.",
        parsers.whole(1, 64),
        passed=Passed.NEVER,
        embedded=INDIRECT,
    )
    prompt_cache: int = _knob(
        0,
        "-cram --cache-ram",
        "MiB of RAM for conversations that left their slot.",
        parsers.mebibytes,
        write=parsers.write_mebibytes,
        unusable=("-1",),
        passed=Passed.IF_KNOWN,
        embedded=Param("cache_ram_mib", lambda size: size // MiB),
        group=Group.RAM_CACHES,
        cost=Cost.RAM,
    )
    checkpoints: int = _knob(
        3,
        "-ctxcp --ctx-checkpoints --swa-checkpoints",
        "Points per slot that a hybrid or sliding-window model can go back to.",
        parsers.whole(0, 1024),
        passed=Passed.IF_KNOWN,
        embedded=Param("n_ctx_checkpoints"),
        group=Group.RAM_CACHES,
        cost=Cost.RAM,
    )
    pipeline: bool = _knob(
        True,
        "",
        "Several GPUs that hold the whole model overlap a prompt's batches.",
        affects=Affects.BUFFERS,
    )
    mmap: bool = _knob(False, "", "Map the model's file instead of reading it.")
    vision: bool = _knob(
        False, "", "Load the vision weights.", affects=Affects.QUALITY, group=Group.VISION
    )
    vision_on_gpu: bool = _knob(
        True,
        "--mmproj-offload / --no-mmproj-offload",
        "Run the vision projector on the GPU.",
        embedded=INDIRECT,
        gpu_only=True,
        affects=Affects.SPEED,
        cost=Cost.COMPUTE,
    )
    spec_type: str = _knob(
        "none",
        "--spec-type",
        "Speculative decoding.",
        parsers.one_of(*SPEC_TYPES),
        metavar="TYPE",
        engines=_BOTH,
        embedded=INDIRECT,
        affects=Affects.BUFFERS | Affects.SPEED | Affects.TURN,
        group=Group.DRAFTS,
        cost=Cost.DRAFTS,
    )
    draft_tokens: int = _knob(
        0,
        "--spec-draft-n-max",
        "Tokens that are drafted at a time.",
        parsers.whole(0, 64),
        aliases=("--draft-max", "--draft-n", "--draft"),
        engines=_BOTH,
        embedded=Param("speculative.draft.n_max", lambda tokens: tokens or None),
        affects=Affects.BUFFERS | Affects.SPEED | Affects.TURN,
        group=Group.DRAFTS,
        cost=Cost.DRAFTS,
    )
    ngram_match: int | None = _ngram_mod("match", "Tokens that ngram-mod looks up.")
    ngram_min: int | None = _ngram_mod("min", "The fewest tokens that ngram-mod drafts.")
    ngram_max: int | None = _ngram_mod("max", "The most tokens that ngram-mod drafts.")
    image_min_tokens: int | None = _knob(
        None,
        "--image-min-tokens",
        "The fewest tokens that a picture becomes, where the model lets that vary.",
        parsers.whole(1, 2**20, ("-1",)),
        embedded=Param("image_min_tokens"),
        affects=Affects.KV_STATE,
    )
    image_max_tokens: int | None = _knob(
        None,
        "--image-max-tokens",
        "The most tokens that a picture becomes.",
        parsers.whole(1, 2**20, ("-1",)),
        embedded=Param("image_max_tokens"),
        affects=Affects.KV_STATE,
    )
    draft_model: str | None = _knob(
        None,
        "-md -hfd -hfrd --hf-repo-draft --spec-draft-hf --spec-draft-model --model-draft",
        "A small model to draft with, named as MODEL is; or an MTP file.",
        parsers.model_spec,
        metavar="MODEL",
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
        cost=Cost.DRAFTS,
    )
    draft_gpu_layers: int | None = _knob(
        None,
        "-ngld --spec-draft-ngl --n-gpu-layers-draft --gpu-layers-draft",
        "The draft's layers on the GPU. Default: all, if they fit.",
        parsers.gpu_layers,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
        cost=Cost.PLACEMENT,
    )
    draft_devices: tuple[str, ...] = _knob(
        (),
        "-devd --spec-draft-device --device-draft",
        "The draft's GPU, or none. Default: the one with the model's last layer.",
        parsers.devices,
        metavar="NAME",
        write=",".join,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
    )
    draft_kv_k: str = _draft_cache_type("k", "Type of the keys in the draft's KV cache.")
    draft_kv_v: str = _draft_cache_type("v", "Type of the values in the draft's KV cache.")
    fewest_draft_tokens: int | None = _knob(
        None,
        "--spec-draft-n-min",
        "A draft of fewer tokens than this is not checked.",
        parsers.whole(0, 64),
        aliases=("--draft-min", "--draft-n-min"),
        embedded=Param("speculative.draft.n_min"),
    )
    draft_min_p: float | None = _knob(
        None,
        "--spec-draft-p-min",
        "A draft ends at a token that is less likely than this.",
        parsers.real(0, 1),
        aliases=("--draft-p-min",),
        embedded=Param("speculative.draft.p_min"),
    )
    adapters: tuple[tuple[str, float], ...] = _knob(
        (),
        "--lora",
        "A LoRA for the model, with a scale of 1 unless one follows; repeatable.",
        parsers.adapters,
        metavar="FILE[:SCALE]",
        aliases=("--lora-scaled",),
        write=parsers.write_adapters,
        repeats=True,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.KV_STATE | Affects.PLACEMENT | Affects.BUFFERS,
    )
    vision_tokens: int | None = _knob(
        None,
        "--vision-tokens",
        "NInfer: the most tokens of pictures in a prompt; 0 turns vision off.",
        parsers.whole(0, 32_768),
        engines=_NINFER,
        affects=Affects.QUALITY,
        group=Group.VISION,
        cost=Cost.PICTURES,
    )
    cuda_graphs: bool = _knob(
        True,
        "--cuda-graphs / --no-cuda-graph --no-cuda-graphs",
        "NInfer: decode with CUDA graphs.",
        engines=_NINFER,
        affects=Affects.SPEED,
        cost=Cost.EXTRAS,
    )
    host_embeddings: bool = _knob(
        False,
        "--embedding-host --host-embeddings / --no-host-embeddings",
        "NInfer: keep the token embeddings in RAM.",
        engines=_NINFER,
        affects=Affects.SPEED,
        cost=Cost.EXTRAS,
    )

    rope_scaling: str | None = _rope(
        "--rope-scaling",
        "Rope scaling.",
        parsers.one_of("none", "linear", "yarn"),
        Param("rope_scaling_type", {"none": 0, "linear": 1, "yarn": 2}.get),
        metavar="METHOD",
    )
    rope_scale: float | None = _rope(
        "--rope-scale",
        "Stretch the context by this factor.",
        parsers.real(0.001, 1000),
        Param("rope_freq_scale", lambda scale: 1 / scale),
    )
    rope_freq_base: float | None = _rope(
        "--rope-freq-base",
        "Rope base frequency.",
        parsers.real(0),
        Param("rope_freq_base"),
        group=None,
    )
    rope_freq_scale: float | None = _rope(
        "--rope-freq-scale",
        "The inverse of --rope-scale.",
        parsers.real(0.001, 1000),
        Param("rope_freq_scale"),
    )
    yarn_orig_ctx: int | None = _rope(
        "--yarn-orig-ctx",
        "YaRN: the model's original context.",
        parse_tokens,
        Param("yarn_orig_ctx"),
    )
    yarn_ext_factor: float | None = _rope(
        "--yarn-ext-factor", "YaRN: extrapolation mix.", parsers.real(), Param("yarn_ext_factor")
    )
    yarn_attn_factor: float | None = _rope(
        "--yarn-attn-factor",
        "YaRN: attention magnitude.",
        parsers.real(),
        Param("yarn_attn_factor"),
    )
    yarn_beta_fast: float | None = _rope(
        "--yarn-beta-fast", "YaRN: low correction.", parsers.real(), Param("yarn_beta_fast")
    )
    yarn_beta_slow: float | None = _rope(
        "--yarn-beta-slow", "YaRN: high correction.", parsers.real(), Param("yarn_beta_slow")
    )

    # A state that was shifted is close to what its tokens would give, and not the same.
    cache_reuse: int = _knob(
        0,
        "--cache-reuse",
        "Shift and keep runs of this many tokens that follow a change in the prompt.",
        parsers.whole(0, _INT32),
        embedded=Param("n_cache_reuse"),
        affects=Affects.KV_STATE,
    )
    context_shift: bool = _knob(
        False,
        "--context-shift / --no-context-shift",
        "When an answer fills the context, forget older tokens and go on.",
        embedded=Param("ctx_shift"),
        affects=Affects.KV_STATE,
    )
    keep: int = _knob(
        0,
        "--keep",
        "Tokens at the start that a context shift keeps; -1 for the whole prompt.",
        parsers.whole(-1, _INT32),
        embedded=Param("n_keep"),
    )
    metadata: tuple[tuple[str, bool | int | float | str], ...] = _knob(
        (),
        "--override-kv",
        "Replace values in the model's metadata. The plan uses them too.",
        parsers.metadata,
        metavar="KEY=TYPE:VALUE",
        write=parsers.write_metadata,
        repeats=True,
        is_listed=False,
        affects=Affects.KV_STATE | Affects.BUFFERS,
    )
    engine_args: tuple[str, ...] = _knob(
        (),
        "--engine-arg",
        "One word for llama-server, as after `--`. The plan does not count it.",
        parsers.one_text,
        metavar="WORD",
        write=" ".join,
        repeats=True,
        is_listed=False,
        passed=Passed.NEVER,
        affects=Affects.KV_STATE | Affects.BUFFERS,
    )

    reasoning: str | None = _request_default(
        "-rea --reasoning",
        "Whether the model thinks, unless a request says so itself.",
        parsers.on_off_auto,
        metavar="on|off|auto",
        engines=_BOTH,
    )
    reasoning_budget: int | None = _request_default(
        "--reasoning-budget",
        "The most tokens of thinking, unless a request gives a number; 0 turns thinking off.",
        parsers.whole(0, _INT32, ("-1",)),
        engines=_BOTH,
    )
    reasoning_effort: str | None = _request_default(
        "--reasoning-effort",
        "The effort of a request that names none.",
        parsers.effort,
        metavar="LEVEL",
        engines=_BOTH,
    )
    reasoning_preserve: bool | None = _request_default(
        "--reasoning-preserve / --no-reasoning-preserve",
        "Keep earlier turns' thinking in the prompt, where the template can.",
    )
    template_arguments: str | None = _request_default(
        "--chat-template-kwargs",
        "Further arguments for the chat template. A request's own win.",
        parsers.json_object,
        metavar="JSON",
    )
    reasoning_format: str = _knob(
        "auto",
        "--reasoning-format",
        "Where thinking goes: in `reasoning_content`, or with `none` in the answer's text.",
        parsers.one_of("auto", "none", "deepseek", "deepseek-legacy"),
        metavar="FORMAT",
        embedded=Param("reasoning_format", {"none": 0, "deepseek-legacy": 2, "deepseek": 3}.get),
    )
    reasoning_message: str | None = _sampler(
        "--reasoning-budget-message",
        "Words that end the thinking when its budget is spent.",
        parsers.text_of,
        "reasoning_budget_message",
        is_request_field=False,
        metavar="TEXT",
    )
    template_text: str | None = _knob(
        None,
        "--chat-template",
        "A Jinja template to use instead of the model's, or `chatml`.",
        parsers.template,
        metavar="TEXT",
        embedded=Param("chat_template"),
    )
    chat_template: str | None = _knob(
        None,
        "--chat-template-file",
        "The same, from a file.",
        parsers.file,
        metavar="FILE",
        is_file=True,
        embedded=INDIRECT,
    )
    pooling: str | None = _knob(
        None,
        "--pooling",
        "Embed with this pooling, or rerank. Default: what the model's file says.",
        parsers.one_of("mean", "cls", "last", "rank"),
        metavar="mean|cls|last|rank",
        embedded=INDIRECT,
    )
    max_tokens: int | None = _knob(
        None,
        "-n --predict --n-predict",
        "Most tokens in an answer.",
        parsers.whole(0, _INT32, ("-1",)),
        engines=_BOTH,
        unusable=("-2",),
        embedded=Param("n_predict"),
        is_request_field=True,
    )
    seed: int | None = _sampler(
        "-s --seed",
        "Random seed.",
        parsers.whole(0, 2**32 - 2, ("-1", str(2**32 - 1))),
        "seed",
        engines=_BOTH,
    )
    temperature: float | None = _sampler(
        "--temp --temperature", "Temperature.", parsers.real(0), "temp", 6, engines=_BOTH
    )
    top_k: int | None = _sampler(
        "--top-k", "Top-k sampling.", parsers.whole(-1, _INT32), "top_k", 1, engines=_BOTH
    )
    top_p: float | None = _sampler(
        "--top-p", "Top-p sampling.", parsers.real(0, 1), "top_p", 2, engines=_BOTH
    )
    min_p: float | None = _sampler(
        "--min-p", "Min-p sampling.", parsers.real(0, 1), "min_p", 3, engines=_BOTH
    )
    typical_p: float | None = _sampler(
        "--typical --typical-p", "Typical sampling.", parsers.real(0, 1), "typ_p"
    )
    repeat_last_n: int | None = _sampler(
        "--repeat-last-n",
        "Tokens that the penalties look back.",
        parsers.whole(0, _INT32),
        "penalty_last_n",
        7,
        unusable=("-1",),
    )
    repeat_penalty: float | None = _sampler(
        "--repeat-penalty", "Repetition penalty.", parsers.real(0.001), "penalty_repeat", 8
    )
    presence_penalty: float | None = _sampler(
        "--presence-penalty", "Presence penalty.", parsers.real(), "penalty_present", engines=_BOTH
    )
    frequency_penalty: float | None = _sampler(
        "--frequency-penalty", "Frequency penalty.", parsers.real(), "penalty_freq", engines=_BOTH
    )
    samplers: str | None = _sampler(
        "--samplers --sampler-seq --sampling-seq",
        "The samplers in their order: names with `;` between them, or their letters.",
        parsers.samplers,
        "samplers",
        0,
        metavar="LIST",
        is_request_field=False,
    )
    top_n_sigma: float | None = _request_default(
        "--top-nsigma --top-n-sigma", "Top-n-sigma sampling.", parsers.real()
    )
    xtc_probability: float | None = _sampler(
        "--xtc-probability", "How often XTC acts.", parsers.real(0, 1), "xtc_probability", 4
    )
    xtc_threshold: float | None = _sampler(
        "--xtc-threshold", "XTC's threshold.", parsers.real(0, 1), "xtc_threshold", 5
    )
    dry_multiplier: float | None = _sampler(
        "--dry-multiplier", "The strength of DRY's penalty.", parsers.real(0), "dry_multiplier"
    )
    dry_base: float | None = _sampler("--dry-base", "DRY's base.", parsers.real(1), "dry_base")
    dry_allowed_length: int | None = _sampler(
        "--dry-allowed-length",
        "The longest repetition that DRY allows.",
        parsers.whole(0, _INT32),
        "dry_allowed_length",
    )
    dry_penalty_last_n: int | None = _sampler(
        "--dry-penalty-last-n",
        "Tokens that DRY looks back.",
        parsers.whole(0, _INT32),
        "dry_penalty_last_n",
        unusable=("-1",),
    )
    dry_breakers: tuple[str, ...] = _request_default(
        "--dry-sequence-breaker",
        "A text that ends a repetition for DRY, or `none`. Repeatable.",
        parsers.one_text,
        metavar="TEXT",
        write=" ".join,
        repeats=True,
        is_listed=False,
    )
    adaptive_target: float | None = _sampler(
        "--adaptive-target", "Adaptive-p's target.", parsers.real(-1, 1), "adaptive_target"
    )
    adaptive_decay: float | None = _sampler(
        "--adaptive-decay", "Adaptive-p's decay.", parsers.real(0, 0.99), "adaptive_decay"
    )
    dynatemp_range: float | None = _sampler(
        "--dynatemp-range", "Dynamic temperature's range.", parsers.real(0), "dynatemp_range"
    )
    dynatemp_exponent: float | None = _sampler(
        "--dynatemp-exp", "Dynamic temperature's exponent.", parsers.real(), "dynatemp_exponent"
    )
    mirostat: int | None = _sampler(
        "--mirostat", "Mirostat's version; 0 for none.", parsers.whole(0, 2), "mirostat", 9
    )
    mirostat_tau: float | None = _sampler(
        "--mirostat-ent", "Mirostat's target entropy.", parsers.real(0), "mirostat_tau", 10
    )
    mirostat_eta: float | None = _sampler(
        "--mirostat-lr", "Mirostat's learning rate.", parsers.real(0), "mirostat_eta", 11
    )
    logit_bias: tuple[str, ...] = _request_default(
        "-l --logit-bias",
        "Make a token more or less likely, like 15043+1. Repeatable.",
        parsers.logit_bias,
        metavar="TOKEN+BIAS",
        write=" ".join,
        repeats=True,
        is_listed=False,
    )
    ignore_eos: bool | None = _request_default(
        "--ignore-eos", "Never let the model end its answer."
    )

    @property
    def total_context(self) -> int:
        """What llama.cpp's `-c` means: the tokens of all slots together."""
        return self.context * (1 if self.kv_unified else self.slots)

    @property
    def engine_slots(self) -> int:
        return self.slots + self.side_slot

    @property
    def shares_context(self) -> bool:
        return self.kv_unified or self.side_slot

    @property
    def mtp_tokens(self) -> int:
        return 0 if self.spec_type == "draft-simple" else self.draft_tokens

    @property
    def paged(self) -> bool:
        return self.expert_cache > 0

    @property
    def needs_library(self) -> bool:
        return self.paged or self.kernels

    @property
    def frequency_scale(self) -> float | None:
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale

    def changed(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of the named values that are not at their defaults."""
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value != getattr(Settings, name)}


_EVERY_KNOB: Mapping[str, Knob] = {each.name: each.metadata["knob"] for each in fields(Settings)}
KNOBS = {name: knob for name, knob in _EVERY_KNOB.items() if knob.flags}  # those that users type


def affecting(what: Affects) -> tuple[str, ...]:
    return tuple(name for name, knob in _EVERY_KNOB.items() if knob.affects & what)


def members(group: Group) -> tuple[str, ...]:
    return tuple(name for name, knob in _EVERY_KNOB.items() if knob.group is group)


def with_groups(names: Collection[str], *groups: Group) -> set[str]:
    """Add the rest of each of these groups that `names` has a member of."""
    return {*names}.union(*(each for each in map(members, groups) if {*each} & {*names}))


def costing(cost: Cost) -> tuple[str, ...]:
    return tuple(name for name, knob in KNOBS.items() if knob.cost is cost)


def spell(name: str, value: Any) -> str:
    """Write a value as its knob's parser, and llama.cpp, read it."""
    return KNOBS[name].write(value)


def as_flags(values: Mapping[str, Any]) -> str:
    """Write settings as flags, for a message. Those without a flag are left out."""
    words = []
    for name, value in values.items():
        if not (knob := KNOBS.get(name)):
            continue
        if isinstance(value, bool):
            words.append(knob.switch(value))
        elif name == "expert_cache" or value in (None, ()):  # which have no spelling for "off"
            words.append(f"no {knob.flags[-1]}")
        else:
            words += (f"{knob.flags[-1]} {text}" for text in knob.texts(value))
    return " ".join(words)


@dataclass(frozen=True)
class Memory:
    """Bytes of RAM, and of VRAM on all of this machine's cards."""

    ram: int
    vram: int

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.ram + other.ram, self.vram + other.vram)

    def __sub__(self, other: "Memory") -> "Memory":
        """Never below zero."""
        return Memory(max(self.ram - other.ram, 0), max(self.vram - other.vram, 0))

    def fits(self, room: "Memory") -> bool:
        return self.ram <= room.ram and self.vram <= room.vram


@dataclass(frozen=True)
class Goal:
    """What the user asked for. The planner chooses everything else."""

    pinned: Mapping[str, Any] = field(default_factory=dict)  # by Settings field
    total_context: int | None = None  # llama.cpp's -c; 0 is the model's trained context
    ram: int | None = None
    vram: int | None = None
    pager: bool = True
    mix: str | None = None  # the kind of turn to make fast
    force: bool = False  # to start although the estimate says that it does not fit
    saves_conversations: bool = False  # and so gains from a side slot
    ceilings: Mapping[str, int] = field(default_factory=dict)  # by device, after it ran out
    vram_margin: int | None = None  # instead of the planner's; negative to go past its estimate
    # Beside other models: the most that it may take, and the most of that for extras, which are a
    # longer context than was asked for, more checkpoints and a prompt cache.
    room: Memory | None = None
    spare: Memory | None = None
    suggests: bool = True  # changes that would fit, each of which takes another plan

    @property
    def changed(self) -> set[str]:
        """The pins that an engine has to act on, because they differ from the defaults."""
        return {name for name, value in self.pinned.items() if value != getattr(Settings, name)}

    def without_suggestions(self) -> "Goal":
        """Return this goal for a plan whose messages nobody reads."""
        return replace(self, suggests=False)

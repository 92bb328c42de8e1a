"""The one value that the planner and the engines exchange, with all that is true of each part."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from operator import not_
from typing import Any

from tightfit import parsers
from tightfit.generation import GenerationSettings
from tightfit.knob import EVERY_FAMILY, INDIRECT, Affects, Cost, Group, Knob, Param, Passed, declare
from tightfit.parsers import INT32
from tightfit.units import MiB, parse_size, parse_tokens

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
SPEC_TYPES = (
    *("none", "draft-mtp", "draft-simple"),
    *("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"),
)
SPLIT_MODES = ("none", "layer", "row", "tensor")  # in the order of llama.cpp's numbers
_NINFER = ("ninfer",)


def _layers(default: Any, flags: str, help: str, parse: Any, **facts: Any) -> Any:
    usual = {"affects": Affects.PLACEMENT | Affects.BUFFERS, "embedded": INDIRECT, "gpu_only": True}
    usual |= {"group": Group.LAYERS, "cost": Cost.PLACEMENT}
    return declare(default, flags, help, parse, **usual | facts)


def _cache_type(flags: str, help: str) -> Any:
    return declare(
        "f16",
        flags,
        help,
        parsers.one_of(*KV_TYPES),
        metavar="TYPE",
        engines=EVERY_FAMILY,
        passed=Passed.ALWAYS,
        embedded=INDIRECT,
        affects=Affects.BUFFERS | Affects.QUALITY,  # an Origin holds them apart from the rest
        group=Group.KV_TYPE,
        cost=Cost.KV_TYPE,
    )


def _draft_cache_type(half: str, help: str) -> Any:
    return declare(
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
    return declare(None, flags, help, parse, **usual | facts)


def _ngram_mod(name: str, help: str) -> Any:
    param = Param(f"speculative.ngram_mod.n_{name}")
    return declare(None, f"--spec-ngram-mod-n-{name}", help, parsers.whole(0, 1024), embedded=param)


@dataclass(frozen=True)
class Settings(GenerationSettings):
    """Sizes are bytes. None leaves a value to the model or the engine."""

    context: int = declare(
        32_768,
        "--context",
        "Tokens that each conversation gets, like 100k.",
        parsers.context,
        metavar="TOKENS",
        engines=EVERY_FAMILY,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.BUFFERS | Affects.QUALITY,
    )
    slots: int = declare(
        1,
        "-np --parallel",
        "Conversations served at the same time.",
        parsers.whole(1, 256, ("-1",)),
        engines=EVERY_FAMILY,
        passed=Passed.ALWAYS,
        embedded=Param("n_parallel"),
        affects=Affects.KV_STATE | Affects.BUFFERS | Affects.QUALITY,
        cost=Cost.SLOTS,
    )
    kv_unified: bool = declare(
        False,
        "-kvu --kv-unified / -no-kvu --no-kv-unified",
        "Let the slots share one context instead of having one each.",
        engines=EVERY_FAMILY,
        embedded=Param("kv_unified"),
        affects=Affects.KV_STATE | Affects.BUFFERS | Affects.QUALITY,
    )
    side_slot: bool = declare(
        False,  # the planner adds it where it costs little
        "--side-slot / --no-side-slot",
        "A further slot for short requests, so that they do not push a long conversation out.",
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.BUFFERS,
    )
    devices: tuple[str, ...] = declare(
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
    split_mode: str = declare(
        "layer",
        "-sm --split-mode",
        "How several GPUs divide the model; none uses only the main GPU.",
        parsers.one_of(*SPLIT_MODES),
        metavar="|".join(SPLIT_MODES),
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT | Affects.BUFFERS,
    )
    main_gpu: int = declare(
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
    gpu_expert_cache: int = declare(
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
    gpu_cache_cpu_share: float = declare(
        0.0,
        "--moe-cache-cpu-share",
        "The share of that cache's misses that the CPU computes, from 0 to 1.",
        parsers.real(0, 1),
        metavar="SHARE",
        gpu_only=True,
    )
    op_offload: bool = declare(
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
    kv_offload: bool = declare(
        True,
        "-kvo --kv-offload / -nkvo --no-kv-offload",
        "Keep each layer's KV cache on its GPU, or all of them in RAM.",
        embedded=Param("no_kv_offload", not_),
        affects=Affects.PLACEMENT | Affects.BUFFERS,
    )
    swa_full: bool = declare(
        False,
        "--swa-full",
        "Cache every token of the layers with a sliding window, so that any edit can reuse them.",
        embedded=Param("swa_full"),
        affects=Affects.KV_STATE | Affects.PLACEMENT | Affects.BUFFERS,
        cost=Cost.KV_TYPE,
    )
    flash_attention: str = declare(
        "auto",
        "-fa --flash-attn",
        "Flash attention.",
        parsers.on_off_auto,
        metavar="on|off|auto",
        embedded=Param("flash_attn_type", {"auto": -1, "off": 0, "on": 1}.get),
        affects=Affects.KV_STATE | Affects.BUFFERS,
        cost=Cost.COMPUTE,
    )
    threads: int = declare(
        1,
        "-t --threads",
        "CPU threads.",
        parsers.whole(1, 512, ("-1", "0")),
        passed=Passed.ALWAYS,
        embedded=Param("cpuparams.n_threads"),
        group=Group.THREADS,
    )
    batch_threads: int | None = declare(
        None,
        "-tb --threads-batch",
        "CPU threads for prompts.",
        parsers.whole(1, 512, ("-1", "0")),
        embedded=Param("cpuparams_batch.n_threads"),
        group=Group.THREADS,
    )
    batch: int = declare(
        2048,
        "-b --batch-size",
        "Prompt tokens handed to the engine at once.",
        parsers.whole(1, 2**20),
        passed=Passed.ALWAYS,
        embedded=Param("n_batch"),
        affects=Affects.BUFFERS | Affects.TURN,
        group=Group.BATCH,
    )
    ubatch: int = declare(
        512,
        "-ub --ubatch-size",
        "Prompt tokens computed at once.",
        parsers.whole(1, 2**20),
        engines=EVERY_FAMILY,
        passed=Passed.ALWAYS,
        embedded=Param("n_ubatch"),
        affects=Affects.BUFFERS | Affects.SPEED | Affects.TURN,
        group=Group.BATCH,
        cost=Cost.COMPUTE,
    )
    repack: bool = declare(
        True,
        "--repack / -nr --no-repack",
        "Rearrange resident weights for faster CPU kernels.",
        embedded=Param("no_extra_bufts", not_),
        cost=Cost.RAM,
    )
    kernels: bool = declare(
        False,  # as on an engine alone; the planner turns them on
        "--kernels / --no-kernels",
        "tightfit's CPU operators, on by default; or the engine's own arithmetic, to the bit.",
        passed=Passed.NEVER,
        embedded=INDIRECT,
    )
    expert_cache: int = declare(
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
    pager_readers: int = declare(
        8,
        "--pager-readers",
        "Experts that the pager reads at once.",
        parsers.whole(1, 64),
        passed=Passed.NEVER,
        embedded=INDIRECT,
    )
    prompt_cache: int = declare(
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
    checkpoints: int = declare(
        3,
        "-ctxcp --ctx-checkpoints --swa-checkpoints",
        "Points per slot that a hybrid or sliding-window model can go back to.",
        parsers.whole(0, 1024),
        passed=Passed.IF_KNOWN,
        embedded=Param("n_ctx_checkpoints"),
        group=Group.RAM_CACHES,
        cost=Cost.RAM,
    )
    pipeline: bool = declare(
        True,
        "",
        "Several GPUs that hold the whole model overlap a prompt's batches.",
        affects=Affects.BUFFERS,
    )
    mmap: bool = declare(False, "", "Map the model's file instead of reading it.")
    vision: bool = declare(
        False, "", "Load the vision weights.", affects=Affects.QUALITY, group=Group.VISION
    )
    vision_on_gpu: bool = declare(
        True,
        "--mmproj-offload / --no-mmproj-offload",
        "Run the vision projector on the GPU.",
        embedded=INDIRECT,
        gpu_only=True,
        affects=Affects.SPEED,
        cost=Cost.COMPUTE,
    )
    spec_type: str = declare(
        "none",
        "--spec-type",
        "Speculative decoding.",
        parsers.one_of(*SPEC_TYPES),
        metavar="TYPE",
        engines=EVERY_FAMILY,
        embedded=INDIRECT,
        affects=Affects.BUFFERS | Affects.SPEED | Affects.TURN,
        group=Group.DRAFTS,
        cost=Cost.DRAFTS,
    )
    draft_tokens: int = declare(
        0,
        "--spec-draft-n-max",
        "Tokens that are drafted at a time.",
        parsers.whole(0, 64),
        aliases=("--draft-max", "--draft-n", "--draft"),
        engines=EVERY_FAMILY,
        embedded=Param("speculative.draft.n_max", lambda tokens: tokens or None),
        affects=Affects.BUFFERS | Affects.SPEED | Affects.TURN,
        group=Group.DRAFTS,
        cost=Cost.DRAFTS,
    )
    ngram_match: int | None = _ngram_mod("match", "Tokens that ngram-mod looks up.")
    ngram_min: int | None = _ngram_mod("min", "The fewest tokens that ngram-mod drafts.")
    ngram_max: int | None = _ngram_mod("max", "The most tokens that ngram-mod drafts.")
    image_min_tokens: int | None = declare(
        None,
        "--image-min-tokens",
        "The fewest tokens that a picture becomes, where the model lets that vary.",
        parsers.whole(1, 2**20, ("-1",)),
        embedded=Param("image_min_tokens"),
        affects=Affects.KV_STATE,
    )
    image_max_tokens: int | None = declare(
        None,
        "--image-max-tokens",
        "The most tokens that a picture becomes.",
        parsers.whole(1, 2**20, ("-1",)),
        embedded=Param("image_max_tokens"),
        affects=Affects.KV_STATE,
    )
    draft_model: str | None = declare(
        None,
        "-md -hfd -hfrd --hf-repo-draft --spec-draft-hf --spec-draft-model --model-draft",
        "A small model to draft with, named as MODEL is; or an MTP file.",
        parsers.model_spec,
        metavar="MODEL",
        is_private=True,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
        cost=Cost.DRAFTS,
    )
    draft_gpu_layers: int | None = declare(
        None,
        "-ngld --spec-draft-ngl --n-gpu-layers-draft --gpu-layers-draft",
        "The draft's layers on the GPU. Default: all, if they fit.",
        parsers.gpu_layers,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.PLACEMENT,
        cost=Cost.PLACEMENT,
    )
    draft_devices: tuple[str, ...] = declare(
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
    fewest_draft_tokens: int | None = declare(
        None,
        "--spec-draft-n-min",
        "A draft of fewer tokens than this is not checked.",
        parsers.whole(0, 64),
        aliases=("--draft-min", "--draft-n-min"),
        embedded=Param("speculative.draft.n_min"),
    )
    draft_min_p: float | None = declare(
        None,
        "--spec-draft-p-min",
        "A draft ends at a token that is less likely than this.",
        parsers.real(0, 1),
        aliases=("--draft-p-min",),
        embedded=Param("speculative.draft.p_min"),
    )
    adapters: tuple[tuple[str, float], ...] = declare(
        (),
        "--lora",
        "A LoRA for the model, with a scale of 1 unless one follows; repeatable.",
        parsers.adapters,
        metavar="FILE[:SCALE]",
        aliases=("--lora-scaled",),
        is_private=True,
        write=parsers.write_adapters,
        repeats=True,
        passed=Passed.NEVER,
        embedded=INDIRECT,
        affects=Affects.KV_STATE | Affects.PLACEMENT | Affects.BUFFERS,
    )
    vision_tokens: int | None = declare(
        None,
        "--vision-tokens",
        "NInfer: the most tokens of pictures in a prompt; 0 turns vision off.",
        parsers.whole(0, 32_768),
        engines=_NINFER,
        affects=Affects.QUALITY,
        group=Group.VISION,
        cost=Cost.PICTURES,
    )
    cuda_graphs: bool = declare(
        True,
        "--cuda-graphs / --no-cuda-graph --no-cuda-graphs",
        "NInfer: decode with CUDA graphs.",
        engines=_NINFER,
        affects=Affects.SPEED,
        cost=Cost.EXTRAS,
    )
    host_embeddings: bool = declare(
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
    cache_reuse: int = declare(
        0,
        "--cache-reuse",
        "Shift and keep runs of this many tokens that follow a change in the prompt.",
        parsers.whole(0, INT32),
        embedded=Param("n_cache_reuse"),
        affects=Affects.KV_STATE,
    )
    context_shift: bool = declare(
        False,
        "--context-shift / --no-context-shift",
        "When an answer fills the context, forget older tokens and go on.",
        embedded=Param("ctx_shift"),
        affects=Affects.KV_STATE,
    )
    keep: int = declare(
        0,
        "--keep",
        "Tokens at the start that a context shift keeps; -1 for the whole prompt.",
        parsers.whole(-1, INT32),
        embedded=Param("n_keep"),
    )
    metadata: tuple[tuple[str, bool | int | float | str], ...] = declare(
        (),
        "--override-kv",
        "Replace values in the model's metadata. The plan uses them too.",
        parsers.metadata,
        metavar="KEY=TYPE:VALUE",
        is_private=True,
        write=parsers.write_metadata,
        repeats=True,
        is_listed=False,
        affects=Affects.KV_STATE | Affects.BUFFERS,
    )
    engine_args: tuple[str, ...] = declare(
        (),
        "--engine-arg",
        "One word for llama-server, as after `--`. The plan does not count it.",
        parsers.one_text,
        metavar="WORD",
        is_private=True,
        write=" ".join,
        repeats=True,
        is_listed=False,
        passed=Passed.NEVER,
        affects=Affects.KV_STATE | Affects.BUFFERS,
    )

    pooling: str | None = declare(
        None,
        "--pooling",
        "Embed with this pooling, or rerank. Default: what the model's file says.",
        parsers.one_of("mean", "cls", "last", "rank"),
        metavar="mean|cls|last|rank",
        embedded=INDIRECT,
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


_FIELDS = sorted(fields(Settings), key=lambda each: each.kw_only is True)  # the planner's first
_EVERY_KNOB: Mapping[str, Knob] = {each.name: each.metadata["knob"] for each in _FIELDS}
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

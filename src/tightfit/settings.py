"""The one value that the planner and the engines exchange, and how each part of it is spelled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from tightfit import parsers
from tightfit.units import MiB, parse_size, parse_tokens

Family = Literal["llama.cpp", "ninfer"]  # of engines, and of the files that they run
NINFER_ONLY = ("vision_tokens", "cuda_graphs", "host_embeddings")
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
SPEC_TYPES = (
    *("none", "draft-mtp"),
    *("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"),
)


@dataclass(frozen=True)
class Knob:
    """How a setting is typed. A parser that returns None leaves the choice to the planner."""

    flags: tuple[str, ...]  # llama.cpp's spellings wherever it has the setting
    help: str
    parse: Callable[[str], Any] | None  # None for a switch
    metavar: str = "N"
    off_flags: tuple[str, ...] = ()


def _setting(default: Any, flags: str, help: str, parse: Any = None, metavar: str = "N") -> Any:
    on, _, off = flags.partition("/")
    knob = Knob(tuple(on.split()), help, parse, metavar, tuple(off.split()))
    return field(default=default, metadata={"knob": knob})


_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """Sizes are bytes. None leaves a value to the model or the engine."""

    context: int = _setting(
        32_768,
        "--context",
        "Tokens that each conversation gets, like 100k.",
        parsers.context,
        "TOKENS",
    )
    slots: int = _setting(
        1,
        "-np --parallel",
        "Conversations served at the same time.",
        parsers.whole(1, 256, ("-1",)),
    )
    kv_unified: bool = _setting(
        False,
        "-kvu --kv-unified / -no-kvu --no-kv-unified",
        "Let the slots share one context instead of having one each.",
    )
    side_slot: bool = _setting(
        False,  # the planner adds it where it costs little
        "--side-slot / --no-side-slot",
        "A further slot for short requests, so that they do not push a long conversation out.",
    )
    gpu_layers: int = _setting(
        0,
        "-ngl --gpu-layers --n-gpu-layers",
        "Layers on the GPU, from the last.",
        parsers.gpu_layers,
    )
    cpu_moe_layers: int = _setting(
        0,
        "-ncmoe --n-cpu-moe",
        "Layers whose experts stay in RAM, from the first.",
        parsers.whole(0, 9999),
    )
    cpu_ffn_layers: int = _setting(
        0, "-ncffn --n-cpu-ffn", "The same for a dense model's FFNs.", parsers.whole(0, 9999)
    )
    tensor_split: tuple[float, ...] = _setting(
        (), "-ts --tensor-split", "Each GPU's share of the layers.", parsers.shares, "N,N"
    )
    tensor_overrides: tuple[tuple[str, str], ...] = _setting(
        (), "-ot --override-tensor", "Where matching tensors go.", parsers.overrides, "REGEX=BUFFER"
    )
    gpu_expert_cache: int = _setting(
        0, "--moe-cache-mib", "MiB of VRAM that cache the experts in RAM.", parsers.mebibytes
    )
    gpu_cache_cpu_share: float = _setting(
        0.0,
        "--moe-cache-cpu-share",
        "The share of that cache's misses that the CPU computes, from 0 to 1.",
        parsers.real(0, 1),
        "SHARE",
    )
    op_offload: bool = _setting(
        True, "--op-offload / --no-op-offload", "Copy weights from RAM to the GPU for prompts."
    )
    kv_k: str = _setting(
        "f16",
        "-ctk --cache-type-k",
        "Type of the KV cache's keys.",
        parsers.one_of(*KV_TYPES),
        "TYPE",
    )
    kv_v: str = _setting(
        "f16",
        "-ctv --cache-type-v",
        "Type of the KV cache's values.",
        parsers.one_of(*KV_TYPES),
        "TYPE",
    )
    flash_attention: str = _setting(
        "auto", "-fa --flash-attn", "Flash attention.", parsers.flash_attention, "on|off|auto"
    )
    threads: int = _setting(1, "-t --threads", "CPU threads.", parsers.whole(1, 512, ("-1", "0")))
    batch_threads: int | None = _setting(
        None, "-tb --threads-batch", "CPU threads for prompts.", parsers.whole(1, 512, ("-1", "0"))
    )
    batch: int = _setting(
        2048,
        "-b --batch-size",
        "Prompt tokens handed to the engine at once.",
        parsers.whole(1, 2**20),
    )
    ubatch: int = _setting(
        512, "-ub --ubatch-size", "Prompt tokens computed at once.", parsers.whole(1, 2**20)
    )
    repack: bool = _setting(
        True, "--repack / -nr --no-repack", "Rearrange resident weights for faster CPU kernels."
    )
    kernels: bool = _setting(
        False,  # as on an engine alone; the planner turns them on
        "--kernels / --no-kernels",
        "tightfit's CPU operators, on by default; or the engine's own arithmetic, to the bit.",
    )
    expert_cache: int = _setting(
        0, "--expert-cache", "Force the pager on, with this much RAM.", parse_size, "SIZE"
    )
    pager_readers: int = _setting(
        8, "--pager-readers", "Experts that the pager reads at once.", parsers.whole(1, 64)
    )
    prompt_cache: int = _setting(
        0,
        "-cram --cache-ram",
        "MiB of RAM for conversations that left their slot.",
        parsers.mebibytes,
    )
    checkpoints: int = _setting(
        3,
        "-ctxcp --ctx-checkpoints",
        "Points per slot that a hybrid or sliding-window model can go back to.",
        parsers.whole(0, 1024),
    )
    pipeline: bool = True  # several GPUs that hold the whole model overlap a prompt's batches
    mmap: bool = False
    vision: bool = False
    vision_on_gpu: bool = _setting(
        True, "--mmproj-offload / --no-mmproj-offload", "Run the vision projector on the GPU."
    )
    spec_type: str = _setting(
        "none", "--spec-type", "Speculative decoding.", parsers.one_of(*SPEC_TYPES), "TYPE"
    )
    draft_tokens: int = _setting(
        0, "--spec-draft-n-max", "Tokens that MTP drafts at a time.", parsers.whole(0, 64)
    )
    vision_tokens: int | None = _setting(
        None,
        "--vision-tokens",
        "NInfer: the most tokens of pictures in a prompt; 0 turns vision off.",
        parsers.whole(0, 32_768),
    )
    cuda_graphs: bool = _setting(
        True,
        "--cuda-graphs / --no-cuda-graph --no-cuda-graphs",
        "NInfer: decode with CUDA graphs.",
    )
    host_embeddings: bool = _setting(
        False,
        "--embedding-host --host-embeddings / --no-host-embeddings",
        "NInfer: keep the token embeddings in RAM.",
    )

    rope_scaling: str | None = _setting(
        None, "--rope-scaling", "Rope scaling.", parsers.one_of("none", "linear", "yarn"), "METHOD"
    )
    rope_scale: float | None = _setting(
        None, "--rope-scale", "Stretch the context by this factor.", parsers.real(0.001, 1000)
    )
    rope_freq_base: float | None = _setting(
        None, "--rope-freq-base", "Rope base frequency.", parsers.real(0)
    )
    rope_freq_scale: float | None = _setting(
        None, "--rope-freq-scale", "The inverse of --rope-scale.", parsers.real(0.001, 1000)
    )
    yarn_orig_ctx: int | None = _setting(
        None, "--yarn-orig-ctx", "YaRN: the model's original context.", parse_tokens
    )
    yarn_ext_factor: float | None = _setting(
        None, "--yarn-ext-factor", "YaRN: extrapolation mix.", parsers.real()
    )
    yarn_attn_factor: float | None = _setting(
        None, "--yarn-attn-factor", "YaRN: attention magnitude.", parsers.real()
    )
    yarn_beta_fast: float | None = _setting(
        None, "--yarn-beta-fast", "YaRN: low correction.", parsers.real()
    )
    yarn_beta_slow: float | None = _setting(
        None, "--yarn-beta-slow", "YaRN: high correction.", parsers.real()
    )

    chat_template: str | None = _setting(
        None,
        "--chat-template-file",
        "A Jinja template to use instead of the model's.",
        parsers.file,
        "FILE",
    )
    pooling: str | None = _setting(
        None,
        "--pooling",
        "Embed with this pooling, or rerank. Default: what the model's file says.",
        parsers.one_of("mean", "cls", "last", "rank"),
        "mean|cls|last|rank",
    )
    max_tokens: int | None = _setting(
        None,
        "-n --predict --n-predict",
        "Most tokens in an answer.",
        parsers.whole(0, _INT32, ("-1",)),
    )
    seed: int | None = _setting(
        None, "-s --seed", "Random seed.", parsers.whole(0, 2**32 - 2, ("-1",))
    )
    temperature: float | None = _setting(
        None, "--temp --temperature", "Temperature.", parsers.real(0)
    )
    top_k: int | None = _setting(None, "--top-k", "Top-k sampling.", parsers.whole(-1, _INT32))
    top_p: float | None = _setting(None, "--top-p", "Top-p sampling.", parsers.real(0, 1))
    min_p: float | None = _setting(None, "--min-p", "Min-p sampling.", parsers.real(0, 1))
    typical_p: float | None = _setting(
        None, "--typical --typical-p", "Typical sampling.", parsers.real(0, 1)
    )
    repeat_last_n: int | None = _setting(
        None, "--repeat-last-n", "Tokens that the penalties look back.", parsers.whole(0, _INT32)
    )
    repeat_penalty: float | None = _setting(
        None, "--repeat-penalty", "Repetition penalty.", parsers.real(0.001)
    )
    presence_penalty: float | None = _setting(
        None, "--presence-penalty", "Presence penalty.", parsers.real()
    )
    frequency_penalty: float | None = _setting(
        None, "--frequency-penalty", "Frequency penalty.", parsers.real()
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
    def paged(self) -> bool:
        return self.expert_cache > 0

    @property
    def needs_library(self) -> bool:
        return self.paged or self.kernels

    @property
    def frequency_scale(self) -> float | None:
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale


KNOBS: Mapping[str, Knob] = {
    setting.name: setting.metadata["knob"] for setting in fields(Settings) if setting.metadata
}


def spell(name: str, value: Any) -> str:
    """A value as its knob's parser, and llama.cpp, read it."""
    if KNOBS[name].parse is parsers.mebibytes:
        return str(value // MiB)
    if name == "tensor_overrides":
        return ",".join(map("=".join, value))
    if isinstance(value, tuple):
        return ",".join(f"{share:g}" for share in value)
    return str(value)


def as_flags(values: Mapping[str, Any]) -> str:
    """For messages. Settings without a flag are left out."""
    words = []
    for name, value in values.items():
        if not (knob := KNOBS.get(name)):
            continue
        if isinstance(value, bool):
            words.append((knob.flags if value else knob.off_flags)[-1])
        elif name in ("expert_cache", "tensor_overrides", "tensor_split"):
            words.append(f"no {knob.flags[-1]}")
        else:
            words.append(f"{knob.flags[-1]} {spell(name, value)}")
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

    def without_suggestions(self) -> "Goal":
        """Return this goal for a plan whose messages nobody reads."""
        return replace(self, suggests=False)

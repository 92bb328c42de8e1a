"""The one value that the planner and the engines exchange, and how each part of it is spelled."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tightfit.errors import BadInput
from tightfit.units import MiB, parse_size, parse_tokens

ALL_LAYERS = 999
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


def whole(least: int, most: int, auto: tuple[str, ...] = ()) -> Callable[[str], int | None]:
    def parse(text: str) -> int | None:
        if text in auto:
            return None
        digits = text.strip().removeprefix("-")
        if digits.isdecimal() and len(digits) < 20 and least <= int(text) <= most:
            return int(text)
        raise BadInput(f"{text!r} is not a whole number from {least:,} to {most:,}.")

    return parse


def real(least: float = -math.inf, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise BadInput(f"{text!r} is not a number. Write it like 0.8.") from None
        if not (math.isfinite(value) and least <= value <= most):
            raise BadInput(f"{text!r} is not a number from {least:g} to {most:g}.")
        return value

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise BadInput(f"{text!r} is not one of {', '.join(choices)}.")
        return text.lower()

    return parse


def _context(text: str) -> int:
    if tokens := parse_tokens(text):
        return tokens
    raise BadInput("A context of 0 holds nothing. Write it like 100k, or leave it out.")


def _flash_attention(text: str) -> str:
    aliases = {"1": "on", "true": "on", "0": "off", "false": "off", "-1": "auto"}
    return one_of("on", "off", "auto")(aliases.get(text.lower(), text))


def _gpu_layers(text: str) -> int | None:
    return ALL_LAYERS if text in ("all", "-2") else whole(0, 2**31 - 1, ("auto", "-1"))(text)


def _shares(text: str) -> tuple[float, ...]:
    shares = tuple(map(real(0), re.split("[,/]", text)))
    if not any(shares):
        raise BadInput(f"{text!r} gives no GPU a share. Write it like 3,1.")
    return shares


def _overrides(text: str) -> tuple[tuple[str, str], ...]:
    overrides = []
    for part in text.split(","):
        pattern, equals, buffer = part.partition("=")
        try:
            re.compile(pattern)
        except re.error as error:
            raise BadInput(f"{pattern!r} is not a regular expression: {error}.") from None
        if not (equals and buffer):
            raise BadInput(f"{part!r} names no buffer. Write it like exps=CPU.")
        overrides.append((pattern, buffer))
    return tuple(overrides)


def _mebibytes(text: str) -> int | None:
    if text == "-1":
        raise BadInput("An unlimited cache cannot be planned for. Give a size in MiB.")
    return (whole(0, 2**30)(text) or 0) * MiB


def _setting(default: Any, flags: str, help: str, parse: Any = None, metavar: str = "N") -> Any:
    on, _, off = flags.partition("/")
    knob = Knob(tuple(on.split()), help, parse, metavar, tuple(off.split()))
    return field(default=default, metadata={"knob": knob})


_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """Sizes are bytes. None leaves a value to the model or the engine."""

    context: int = _setting(
        32_768, "--context", "Tokens that each conversation gets, like 100k.", _context, "TOKENS"
    )
    slots: int = _setting(
        1, "-np --parallel", "Conversations served at the same time.", whole(1, 256, ("-1",))
    )
    kv_unified: bool = _setting(
        False,
        "-kvu --kv-unified / -no-kvu --no-kv-unified",
        "Let the slots share one context instead of having one each.",
    )
    gpu_layers: int = _setting(
        0, "-ngl --gpu-layers --n-gpu-layers", "Layers on the GPU, from the last.", _gpu_layers
    )
    cpu_moe_layers: int = _setting(
        0, "-ncmoe --n-cpu-moe", "Layers whose experts stay in RAM, from the first.", whole(0, 9999)
    )
    cpu_ffn_layers: int = _setting(
        0, "-ncffn --n-cpu-ffn", "The same for a dense model's FFNs.", whole(0, 9999)
    )
    tensor_split: tuple[float, ...] = _setting(
        (), "-ts --tensor-split", "Each GPU's share of the layers.", _shares, "N,N"
    )
    tensor_overrides: tuple[tuple[str, str], ...] = _setting(
        (), "-ot --override-tensor", "Where matching tensors go.", _overrides, "REGEX=BUFFER"
    )
    gpu_expert_cache: int = _setting(
        0, "--moe-cache-mib", "MiB of VRAM that cache the experts in RAM.", _mebibytes
    )
    op_offload: bool = _setting(
        True, "--op-offload / --no-op-offload", "Copy weights from RAM to the GPU for prompts."
    )
    kv_k: str = _setting(
        "f16", "-ctk --cache-type-k", "Type of the KV cache's keys.", one_of(*KV_TYPES), "TYPE"
    )
    kv_v: str = _setting(
        "f16", "-ctv --cache-type-v", "Type of the KV cache's values.", one_of(*KV_TYPES), "TYPE"
    )
    flash_attention: str = _setting(
        "auto", "-fa --flash-attn", "Flash attention.", _flash_attention, "on|off|auto"
    )
    threads: int = _setting(1, "-t --threads", "CPU threads.", whole(1, 512, ("-1", "0")))
    batch: int = _setting(
        2048, "-b --batch-size", "Prompt tokens handed to the engine at once.", whole(1, 2**20)
    )
    ubatch: int = _setting(
        512, "-ub --ubatch-size", "Prompt tokens computed at once.", whole(1, 2**20)
    )
    repack: bool = _setting(
        True, "--repack / -nr --no-repack", "Rearrange resident weights for faster CPU kernels."
    )
    expert_cache: int = _setting(
        0, "--expert-cache", "Force the pager on, with this much RAM.", parse_size, "SIZE"
    )
    prompt_cache: int = _setting(
        0, "-cram --cache-ram", "MiB of RAM for conversations that left their slot.", _mebibytes
    )
    checkpoints: int = _setting(
        3,
        "-ctxcp --ctx-checkpoints",
        "Points per slot that a hybrid or sliding-window model can go back to.",
        whole(0, 1024),
    )
    mmap: bool = False
    vision: bool = False
    vision_on_gpu: bool = _setting(
        True, "--mmproj-offload / --no-mmproj-offload", "Run the vision projector on the GPU."
    )
    spec_type: str = _setting(
        "none", "--spec-type", "Speculative decoding.", one_of(*SPEC_TYPES), "TYPE"
    )
    draft_tokens: int = _setting(
        0, "--spec-draft-n-max", "Tokens that MTP drafts at a time.", whole(0, 64)
    )

    rope_scaling: str | None = _setting(
        None, "--rope-scaling", "Rope scaling.", one_of("none", "linear", "yarn"), "METHOD"
    )
    rope_scale: float | None = _setting(
        None, "--rope-scale", "Stretch the context by this factor.", real(0.001, 1000)
    )
    rope_freq_base: float | None = _setting(
        None, "--rope-freq-base", "Rope base frequency.", real(0)
    )
    rope_freq_scale: float | None = _setting(
        None, "--rope-freq-scale", "The inverse of --rope-scale.", real(0.001, 1000)
    )
    yarn_orig_ctx: int | None = _setting(
        None, "--yarn-orig-ctx", "YaRN: the model's original context.", parse_tokens
    )
    yarn_ext_factor: float | None = _setting(
        None, "--yarn-ext-factor", "YaRN: extrapolation mix.", real()
    )
    yarn_attn_factor: float | None = _setting(
        None, "--yarn-attn-factor", "YaRN: attention magnitude.", real()
    )
    yarn_beta_fast: float | None = _setting(
        None, "--yarn-beta-fast", "YaRN: low correction.", real()
    )
    yarn_beta_slow: float | None = _setting(
        None, "--yarn-beta-slow", "YaRN: high correction.", real()
    )

    max_tokens: int | None = _setting(
        None, "-n --predict --n-predict", "Most tokens in an answer.", whole(0, _INT32, ("-1",))
    )
    seed: int | None = _setting(None, "-s --seed", "Random seed.", whole(0, 2**32 - 2, ("-1",)))
    temperature: float | None = _setting(None, "--temp --temperature", "Temperature.", real(0))
    top_k: int | None = _setting(None, "--top-k", "Top-k sampling.", whole(-1, _INT32))
    top_p: float | None = _setting(None, "--top-p", "Top-p sampling.", real(0, 1))
    min_p: float | None = _setting(None, "--min-p", "Min-p sampling.", real(0, 1))
    typical_p: float | None = _setting(
        None, "--typical --typical-p", "Typical sampling.", real(0, 1)
    )
    repeat_last_n: int | None = _setting(
        None, "--repeat-last-n", "Tokens that the penalties look back.", whole(0, _INT32)
    )
    repeat_penalty: float | None = _setting(
        None, "--repeat-penalty", "Repetition penalty.", real(0.001)
    )
    presence_penalty: float | None = _setting(
        None, "--presence-penalty", "Presence penalty.", real()
    )
    frequency_penalty: float | None = _setting(
        None, "--frequency-penalty", "Frequency penalty.", real()
    )

    @property
    def total_context(self) -> int:
        """What llama.cpp's `-c` means: the tokens of all slots together."""
        return self.context * (1 if self.kv_unified else self.slots)

    @property
    def paged(self) -> bool:
        return self.expert_cache > 0

    @property
    def frequency_scale(self) -> float | None:
        return 1 / self.rope_scale if self.rope_scale else self.rope_freq_scale


KNOBS: Mapping[str, Knob] = {
    setting.name: setting.metadata["knob"] for setting in fields(Settings) if setting.metadata
}


def spell(name: str, value: Any) -> str:
    """A value as its knob's parser, and llama.cpp, read it."""
    if KNOBS[name].parse is _mebibytes:
        return str(value // MiB)
    if name == "tensor_overrides":
        return ",".join(map("=".join, value))
    if isinstance(value, tuple):
        return ",".join(f"{share:g}" for share in value)
    return str(value)


@dataclass(frozen=True)
class Goal:
    """What the user asked for. The planner chooses everything else."""

    pinned: Mapping[str, Any] = field(default_factory=dict)  # by Settings field
    total_context: int | None = None  # llama.cpp's -c; 0 is the model's trained context
    ram: int | None = None
    vram: int | None = None
    pager: bool = True
    ceilings: Mapping[str, int] = field(default_factory=dict)  # by device, after it ran out

"""Lines in a log that give a problem away, though the engine may run on.

Those that explain why an engine ended are in `engine/failures.py`, for the server too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tightfit.doctor.finding import Severity


@dataclass(frozen=True)
class Symptom:
    code: str
    severity: Severity
    pattern: str
    cause: str  # in which {name} stands for the pattern's group of that name
    fix: str
    holds: Callable[[re.Match[str]], bool] = bool
    quoted: bool = True  # not where the line may hold a prompt or an answer


_NUMBER = r"(\d{1,12}(?:\.\d+)?)"
_MORE_CONTEXT = (
    "Raise -c, which -np divides among the slots, or tell the client the real size. "
    "`tightfit plan` shows how much fits."
)

# Of several with one code, the first that is found is reported.
SYMPTOMS = (
    Symptom(
        "gpu-not-used",
        "warning",
        r"no usable GPU found|failed to initialize (CUDA|ROCm)|offloaded 0/\d+ layers to GPU"
        r"|ggml_vulkan: No devices found",
        "The model runs on the CPU alone.",
        "`tightfit engine install` fetches a build for the card. CUDA 13 has no code for Pascal.",
    ),
    Symptom(
        "killed",
        "error",
        r"^Killed$|: line \d+: +\d+ Killed|(?i:exit(ed)?( with)?( code| status)?):? 137\b"
        r"|OOMKilled|Out of memory: Killed process|^(zsh: killed|Killed: 9|已杀死)"
        r"|result 'oom-kill'|killed by the OOM killer|status=9/KILL"
        r"|terminated by signal SIGKILL|^[+-]? *(\d+ )?[Kk]illed {2}",
        "The engine was killed, as happens when RAM runs out.",
        "Lower --cache-ram and --ctx-checkpoints. Under WSL2, raise `memory=` in .wslconfig.",
    ),
    Symptom(
        "port-in-use",
        "error",
        r"couldn't bind HTTP server socket",
        "The engine cannot listen on its address, which is taken or is another machine's.",
        "Stop the other server, or change --port or --host.",
    ),
    Symptom(
        "unsupported-cpu",
        "error",
        r"^Illegal instruction|: line \d+: +\d+ Illegal instruction|status=4/ILL",
        "The engine uses instructions that this CPU lacks.",
        "Build it on this machine, or let `tightfit engine install` fetch one.",
    ),
    Symptom(
        "context-too-small",
        "error",
        r"(?:request|input) \((?P<sent>\d{1,9}) tokens\) (?:exceeds the available|is larger than "
        r"the max) context size \((?P<context>\d{1,9}) tokens\)",
        "The client sent {sent} tokens to a context of {context}.",
        _MORE_CONTEXT,
    ),
    Symptom(
        "context-too-small",
        "error",
        r"exceeds the available context size|exceed_context_size_error|context shift is disabled"
        r"|Context size has been exceeded|Input prompt is too big compared to KV size",
        "A conversation outgrew the context, or the slots together outgrew the one they share.",
        _MORE_CONTEXT,
    ),
    Symptom(
        "context-full",
        "warning",
        r"failed to find free space in the KV cache|failed to find a memory slot for batch"
        r"|slot context shift, n_keep|input truncated, n_ctx|stop processing: .*truncated = 1",
        "The context ran full, so text was dropped, an answer was cut short or a batch waited.",
        _MORE_CONTEXT,
    ),
    Symptom(
        "batch-too-small",
        "error",
        r"too large to process\. +increase the (physical )?batch size",
        "An input for embedding or reranking is longer than one batch.",
        "Raise -ub and -b to the longest input, or send shorter ones.",
    ),
    Symptom(
        "template-refused",
        "error",
        r"Jinja Exception: |While executing \w+ at line \d+, column \d+ in source(?!.*Jinja Exc)",
        "The chat template refused the client's messages.",
        "Give --chat-template-file one that accepts them. `tightfit serve` fits the messages to "
        "the template.",
    ),
    Symptom(
        "bad-tool-call",
        "error",
        r"Failed to parse tool call arguments",
        "A tool call's arguments are not JSON, as when a limit on tokens cuts the call short. "
        "Every later turn that holds the call fails too.",
        "Allow longer answers, and remove that turn. `tightfit serve` accepts such a history.",
        quoted=False,
    ),
    Symptom(
        "unparsed-answer",
        "error",
        r"Failed to parse input at pos|output that does not match the expected|Invalid diff: ",
        "The engine could not read the model's answer in the format of its chat template.",
        "Use a newer build, and the template that was published with the model.",
        quoted=False,
    ),
    Symptom(
        "bad-grammar",
        "error",
        r"(?i:failed to parse grammar)|error parsing grammar|JSON schema conversion failed"
        r"|Unexpected empty grammar stack",
        "The engine could not use a request's grammar, or the one made from its tools or schema.",
        "Simplify the schema's patterns and limits on length, or use a newer build.",
    ),
    Symptom(
        "no-projector",
        "error",
        r"(image|audio|video) input is not supported",
        "A client sent a picture or other media, and no projector for it is loaded.",
        "Give --mmproj the projector that was published with the model.",
    ),
    Symptom(
        "tools-need-jinja",
        "error",
        r"param requires --jinja flag",
        "A client sent tools, which need the model's own chat template.",
        "Add --jinja.",
    ),
    Symptom(
        "cache-out-of-step",
        "error",
        r"have inconsistent sequence positions|Invalid input batch",
        "The engine's cache and a prompt disagreed on their positions, which is a bug in it.",
        "Use a newer build. Until then, turn off drafts and --cache-reuse.",
    ),
    Symptom(
        "model-unreachable",
        "error",
        r"http client error: (Could not establish|Failed to read) connection",
        "The router lost a model's own server, which has ended or took too long to answer.",
        "Read the lines that start with that model's port. For a slow answer, raise --timeout.",
    ),
    Symptom(
        "wrong-api-key",
        "warning",
        r"[Uu]nauthorized: Invalid API Key",
        "A client sent no key, or a wrong one.",
        "Give the client the key of --api-key.",
    ),
    Symptom(
        "memory-not-locked",
        "warning",
        r"failed to (mlock|VirtualLock)",
        "The system refused to lock the model in RAM. It runs, but its pages may be dropped.",
        "Raise the limit with `ulimit -l`, or do not ask for the lock.",
    ),
    Symptom(
        "harmless-error",
        "info",
        r"http client error: Connection handling canceled",
        "The router logged an error because a client stopped waiting for an answer.",
        "Nothing needs to change, unless the client's time limit is too short.",
    ),
    Symptom(
        "harmless-error",
        "info",
        r"(is normal|this is expected) during memory fitting",
        "The engine logged an error while it tried out sizes, and says that this is normal.",
        "Nothing needs to change.",
    ),
    Symptom(
        "ram-overflow",
        "warning",
        rf"cache state: \d+ prompts, {_NUMBER} MiB \(limits: {_NUMBER} MiB",
        "The prompt cache has outgrown its limit.",
        "Lower --ctx-checkpoints, which each cached prompt carries, and --cache-ram.",
        lambda match: float(match[1]) > float(match[2]) > 0,
    ),
    Symptom(
        "auto-fit-off",
        "warning",
        r"failed to fit params to free device memory: .*already set by user",
        "The model does not fit, and llama.cpp moved no weights because a flag places them.",
        "Leave out -ngl, -ot, -ts and --n-cpu-moe, or correct them. Check the context it kept.",
    ),
    Symptom(
        "vram-tight",
        "warning",
        rf"(?<!CPU )(?<!_Host )compute buffer size of +{_NUMBER} MiB, "
        rf"does not match expectation of +{_NUMBER} MiB",
        "A compute buffer grew after the start, which a full card does not survive.",
        "Leave about 512 MiB of VRAM free, or use a smaller -ub.",
        lambda match: float(match[1]) > float(match[2]),
    ),
    Symptom(
        "vision-memory",
        "info",
        r"estimated memory usage of mmproj is",
        "The vision projector takes memory of its own, part of it only at the first picture.",
        "If a picture runs out of VRAM, add --no-mmproj-offload.",
    ),
    Symptom(
        "default-slots",
        "info",
        r"n_parallel is set to auto, using n_parallel = [2-9]",
        "Each of the default slots has its own recurrent state, which can push layers off the GPU.",
        "Add -np 1, unless several conversations run at once.",
    ),
    Symptom(
        "mixed-kv-types",
        "warning",
        r"\bK \((\w+)\): +[\d.]+ MiB, V \((\w+)\): +[1-9]",
        "Default CUDA builds run attention on the CPU for unequal K and V types.",
        "Give -ctk and -ctv the same type: f16, q8_0 or q4_0.",
        lambda match: match[1] != match[2],
    ),
    Symptom(
        "drafts-may-slow",
        "warning",
        rf"draft acceptance(?: rate)? = {_NUMBER}",
        "Most drafts are rejected, so they probably cost more than they save.",
        "Lower --spec-draft-n-max, or leave out --spec-type. `tightfit tune` measures it.",
        lambda match: float(match[1]) < 0.5,
    ),
    Symptom(
        "fused-kernel-off",
        "warning",
        r"fused Gated Delta Net \(\w+\) not supported, set to disabled",
        "A fused kernel is off, as happens when the first layer is on the CPU. Prompts are slower.",
        "Keep every layer on the GPU, and move only experts or FFNs to RAM.",
    ),
    Symptom(
        "prompt-reprocessed",
        "warning",
        r"forcing full prompt re-processing|erased invalidated context checkpoint",
        "A prompt was read again. That is harmless for a new conversation; at every turn, it "
        "means that the template or the client changes earlier text.",
        "Keep earlier reasoning with --reasoning-preserve, and allow some --ctx-checkpoints.",
    ),
    Symptom(
        "prompt-prefix-changed",
        "info",
        rf"selected slot by LCP similarity, (?:f_)?sim_best = {_NUMBER}(?:.*f_keep = {_NUMBER})?",
        "Only a part of a prompt matched the cached one. The client may be changing its start.",
        "For Claude Code, set CLAUDE_CODE_ATTRIBUTION_HEADER=0, or use a newer build.",
        lambda match: float(match[2] or match[1]) < 0.7,
    ),
    Symptom(
        "slot-save-unreliable",
        "warning",
        r'n_restored"? ?[:=] ?[1-9](?s:.{0,4000}?)cache_n"? ?[:=] ?(\d+)',
        "A slot was restored, and the next request reused none of it.",
        "Use a build that saves checkpoints with the slot. `tightfit serve` checks what is reused.",
        lambda match: match[1] == "0",
        quoted=False,
    ),
    Symptom(
        "slot-save-unreliable",
        "warning",
        r"feature is not supported by multimodal|POST /slots/\d+\S* \S+ 501\b",
        "This build refused to save a slot, as older ones do with a vision projector loaded.",
        "Use a newer build, or --no-mmproj.",
    ),
    Symptom(
        "slow-model-path",
        "warning",
        r"(loading model|key-value pairs and \d+ tensors from) '?/mnt/[a-z]/",
        "The model is on a Windows drive, which WSL2 reads at 90 to 250 MB/s.",
        "Copy it into the Linux file system, such as ~/models.",
    ),
    Symptom(
        "prefix-reuse-bug",
        "error",
        r"slice range out of bounds",
        "NInfer v1.5 can fail on a prompt that is wholly cached, with two or more drafts.",
        "Add --no-prefix-reuse, or use --draft-tokens 1.",
    ),
    Symptom(
        "thinking-used-budget",
        "warning",
        r'^(?=.*"output_limit")(?=.*"completion_tokens": ?(\d+)).*"reasoning_tokens": ?(\d+)',
        "An answer came back empty: thinking used all of max_tokens.",
        "Allow more, or cap it with --default-thinking-budget. tightfit leaves room itself.",
        lambda match: match[1] == match[2],
        quoted=False,
    ),
    Symptom(
        "thinking-used-budget",
        "warning",
        r'"finish_reason": ?"length"[^{}]{0,200}"message": ?\{[^{}]{0,200}"content": ?""'
        r'|"content": ?"",\s*"reasoning_content"(?s:.{0,4000}?)"finish_reason": ?"length"',
        "An answer came back empty: thinking used all of max_tokens.",
        "Allow more, or cap the thinking with --reasoning-budget. tightfit leaves room itself.",
        quoted=False,
    ),
)

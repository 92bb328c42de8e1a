"""Turn an engine's log into the cause of its failure and the way out."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from tightfit.errors import EngineError
from tightfit.windows import BLOCKED_STATUS, UNBLOCKING


@dataclass(frozen=True)
class Signature:
    code: str
    pattern: str
    cause: str
    fix: str
    bad_input: bool = False
    in_scripts: str | None = None  # the fix for those who run the engine themselves, if it differs


_BLOCKED = "Smart App Control, or a policy like it, blocks the engine because it is not signed."
# The first that matches wins, so the specific come before the general.
SIGNATURES = (
    Signature(
        "pager-unavailable",
        r"^tightfit: the pager cannot attach",
        "The pager and the CPU operators cannot attach to this engine.",
        "Run with --no-pager --no-kernels.",
    ),
    Signature(
        "wrong-cuda-build",
        r"no kernel image is available|CUDA driver version is insufficient"
        r"|forward compatibility was attempted|compiled with an unsupported toolchain",
        "This CUDA build does not suit the card or its driver.",
        "`tightfit engine install` fetches one that does; or update the driver.",
    ),
    Signature(
        "out-of-vram",
        r"Malloc failed: out of memory|(CUDA|ROCm) error: out of memory|ErrorOutOfDeviceMemory"
        r"|the resource allocation failed|CUBLAS_STATUS_ALLOC_FAILED"
        r"|kIOGPUCommandBufferCallbackErrorOutOfMemory|ERROR_OUT_OF_DEVICE_MEMORY"
        r"|Device memory allocation of size|to allocate (CUDA|Vulkan|ROCm|SYCL|RPC)\d",
        "The GPU ran out of memory.",
        "Close programs that use the GPU, or give a smaller --vram or --context.",
        in_scripts="Use a shorter context, a smaller -ub, or fewer weights on the GPU. "
        "`tightfit plan` shows what fits.",
    ),
    Signature(
        "wrong-cuda-build",
        r"CUDA error: invalid (argument|device function|configuration argument)",
        "A CUDA kernel was refused, as happens in a build that was made for other cards.",
        "`tightfit engine install` fetches one that suits the card.",
    ),
    Signature(
        "device-lost",
        r"ErrorDeviceLost|DeviceLostError|ERROR_DEVICE_LOST|because the context is lost"
        r"|the launch timed out and was terminated|GPU has fallen off the bus|GPU Hang",
        "The GPU's driver reset it, most often because a watchdog found one step too slow.",
        "Use a smaller -ub, and update the driver. The watchdog's limit is amdgpu.lockup_timeout "
        "for AMD cards on Linux, and TdrDelay on Windows.",
    ),
    Signature(
        "gpu-fault",
        r"(CUDA|ROCm|HIP|MUSA) error: \S|Memory access fault by GPU",
        "A GPU kernel failed. The usual causes are a bug in the build or the driver, and an "
        "overclocked card.",
        "Try a newer build, and the card's own clocks. If it still fails, turn off drafts, and "
        "then set GGML_CUDA_DISABLE_GRAPHS=1.",
    ),
    Signature(
        "bad-grammar",
        r"what\(\): +Unexpected empty grammar stack",
        "The engine aborted on an answer that left the grammar of a tool call or a JSON schema.",
        "Use a newer engine, or a simpler schema.",
    ),
    Signature(
        "rpc-lost",
        r"^(\w+: )?Failed to connect to \S+:\d+"
        r"|Remote RPC server crashed|RPC server version mismatch",
        "An RPC worker does not answer.",
        "Check that it runs, and that it is of the same build as the engine.",
    ),
    Signature(
        "removed-flag",
        r"^error: (invalid|unknown) argument|^error while handling argument",
        "The engine refused a setting.",
        "Use a newer llama-server, or --engine embedded.",
        in_scripts="Give `tightfit doctor` the script, to learn what replaces the flag.",
    ),
    Signature(
        "out-of-ram",
        r"insufficient memory|failed to allocate|unable to allocate|bad[_ ]alloc|MemoryError"
        # No room for a new thread's stack.
        r"|^what\(\): +Resource temporarily unavailable|Thread creation failed"
        r"|can't start new thread",
        "The engine ran out of memory.",
        "Close other programs, or give a smaller --context or --ram.",
        in_scripts="Close other programs, shorten the context, or let tightfit page the experts.",
    ),
    Signature(
        "engine-too-old",
        r"unknown (model architecture|pre-tokenizer type)|invalid ggml type"
        r"|tensor 'blk\.\d+\.ssm_(conv1d|beta)\.weight'",
        "The model is newer than the engine.",
        "Fetch llama.cpp's latest release with `tightfit engine install --official` and leave out "
        "any --engine, or use an older conversion of the model.",
        in_scripts="Use a newer build of llama.cpp, or an older conversion of the model.",
    ),
    Signature(
        "bad-projector",
        r"failed to load multimodal model|mismatch between text model",
        "The vision projector does not go with this model.",
        "Give --mmproj the one published with the model, or use --no-mmproj.",
        bad_input=True,
    ),
    Signature(
        "bad-model-file",
        r"invalid split file|failed to load GGUF split from|must be loaded with the first split",
        "The engine cannot load the model's shards.",
        "Keep them apart in one folder, under their own names, and name the first.",
        bad_input=True,
    ),
    Signature(
        "bad-model-file",
        r"(error loading model|gguf_init_\w+:).*No such file or directory",
        "The model's file is missing.",
        "Correct the path. In a script, a relative one starts from the folder that it is run in.",
        bad_input=True,
    ),
    Signature(
        "bad-model-file",
        r"error loading model|not within the file bounds|gguf_init_\w+:",
        "The engine cannot load the model's file.",
        "Download it again. If that changes nothing, the file was made for another engine build.",
        bad_input=True,
    ),
    Signature(
        "bad-template",
        r"chat template parsing error",
        "The engine cannot use the chat template.",
        "Give --chat-template-file one that works, or use a newer engine.",
        bad_input=True,
    ),
    Signature(
        "bad-cache-type",
        r"cache type \S+ with block size|quantized V cache (was requested|requires)"
        r"|does not support different K|V cache quantization requires flash_attn",
        "This model cannot use the chosen KV cache type.",
        "Give both caches f16. If it lacks only flash attention, give -fa on.",
        bad_input=True,
    ),
    Signature(
        "no-mtp-block",
        r"MTP requested but model doesn't contain MTP layers",
        "The settings ask for MTP drafts, and the file has no MTP block.",
        "Use a file that has one, or leave out --spec-type.",
        bad_input=True,
    ),
    Signature(
        "engine-aborted",
        r"GGML_ASSERT|GGML_ABORT|fatal error",
        "The engine aborted.",
        "Run again with --verbose for its whole log.",
        in_scripts="Try a newer build. With a quantised KV cache, try LLAMA_ATTN_ROT_DISABLE=1.",
    ),
    Signature("engine-blocked", r"Application Control policy has blocked", _BLOCKED, UNBLOCKING),
    Signature(
        "engine-missing",
        r"^(ImportError|ModuleNotFoundError)|error while loading shared libraries",
        "The engine lacks a library.",
        "Install it: libgomp1 or libvulkan1 on Linux, the Visual C++ Redistributable on Windows.",
    ),
)
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)
_ACCESS_VIOLATION = 0xC0000005
# A DLL is missing, lacks a function, is damaged, or fails to initialise.
_BAD_DLL = (0xC0000135, 0xC0000139, 0xC000007B, 0xC0000142)
_READS_MODEL = re.compile(r"llama_model_loader|load_tensors|\bslot\b")
_NEW_RUNTIME = (
    "Install the current Visual C++ Redistributable from "
    "https://aka.ms/vs/17/release/vc_redist.x64.exe"
)
_KILLED, _BUS_ERROR = -9, -7
# The engine runs on after these, and they may quote whatever a client sent.
ABOUT_A_REQUEST = re.compile(r'got exception: \{"error"|log_server_r\w*: +(request|response):')
_LOG_PREFIX = re.compile(r"^[\d.]+ [A-Z] ")


class EngineFailure(EngineError):
    def __init__(self, code: str, message: str, evidence: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.evidence = evidence


def blocked() -> EngineFailure:
    return EngineFailure("engine-blocked", f"{_BLOCKED}\n{UNBLOCKING}")


def diagnose(log: Sequence[str], exit_status: int | None) -> EngineFailure:
    lines = [_LOG_PREFIX.sub("", line).strip() for line in log if line.strip()]
    lines = [line for line in lines if not ABOUT_A_REQUEST.search(line)]
    for signature in SIGNATURES:
        if line := next((line for line in lines if re.search(signature.pattern, line)), None):
            message = f"{signature.cause} It said: {line[:400]}\n{signature.fix}"
            failure = EngineFailure(signature.code, message, line)
            failure.exit_status = 2 if signature.bad_input else 1
            return failure
    if exit_status == _KILLED:
        return EngineFailure(
            "killed",
            "The engine was killed, as happens when the system runs out of memory.\n"
            "Close other programs, or give a smaller --ram.",
        )
    if exit_status == _BUS_ERROR:
        return EngineFailure(
            "model-file-lost",
            "The engine could no longer read the model's file: it was changed, or its disk "
            "failed.\nCheck the file and start again.",
        )
    if exit_status == BLOCKED_STATUS:
        return blocked()
    if exit_status in _BAD_DLL:
        return EngineFailure(
            "engine-missing",
            f"A DLL that the engine needs is missing, damaged or too old (0x{exit_status:X}).\n"
            f"{_NEW_RUNTIME}. If that changes nothing, see whether your virus scanner has taken "
            "one of the engine's files.",
        )
    if exit_status == _ACCESS_VIOLATION and not any(map(_READS_MODEL.search, lines)):
        return EngineFailure(
            "old-runtime",
            f"The engine crashed as it started (0x{exit_status:X}), as it does with an old Visual "
            f"C++ runtime.\n{_NEW_RUNTIME}. If that changes nothing, update the GPU's driver.",
        )
    if exit_status in _ILLEGAL_INSTRUCTION:
        return EngineFailure(
            "unsupported-cpu",
            "The engine uses instructions that this CPU lacks.\nIt needs AVX2 on x86.",
        )
    tail = "".join(f"\n  {line[:400]}" for line in lines[-5:])
    status = f"0x{exit_status:X}" if exit_status and exit_status >= 2**31 else exit_status
    return EngineFailure(
        "unknown",
        f"The engine ended with status {status}. The end of its log:{tail}\n"
        "Run again with --verbose for all of it.",
    )

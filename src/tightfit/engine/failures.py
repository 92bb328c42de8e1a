"""Turn an engine's log into the cause of its failure and the way out."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from tightfit.errors import EngineError


@dataclass(frozen=True)
class Signature:
    code: str
    pattern: str
    cause: str
    fix: str
    bad_input: bool = False


# The first that matches wins, so the specific come before the general.
SIGNATURES = (
    Signature(
        "pager-unavailable",
        r"^tightfit: the pager cannot attach",
        "The pager cannot attach to this engine.",
        "Run with --no-pager.",
    ),
    Signature(
        "out-of-ram",
        r"insufficient memory|failed to allocate|unable to allocate|bad_alloc|MemoryError",
        "The engine ran out of memory.",
        "Close other programs, or give a smaller --context or --ram.",
    ),
    Signature(
        "engine-too-old",
        r"unknown (model architecture|pre-tokenizer type)|invalid ggml type",
        "The model is newer than the engine.",
        "Upgrade tightfit, or use an older conversion of the model.",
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
        r"error loading model|not within the file bounds|invalid split file|gguf_init_\w+:",
        "The engine cannot load the model's file.",
        "Download it again. If that changes nothing, the file was made for another engine build.",
        bad_input=True,
    ),
    Signature(
        "bad-cache-type",
        r"cache type \S+ with block size|quantized V cache (was requested|requires)"
        r"|does not support different K",
        "This model cannot use the chosen KV cache type.",
        "Leave out -ctk, -ctv and -fa, or give both caches f16.",
        bad_input=True,
    ),
    Signature(
        "engine-aborted",
        r"GGML_ASSERT|GGML_ABORT|fatal error",
        "The engine aborted.",
        "Run again with --verbose for its whole log.",
    ),
    Signature(
        "engine-missing",
        r"^(ImportError|ModuleNotFoundError)",
        "The embedded engine does not load.",
        "It needs libgomp on Linux (`apt install libgomp1`), and the Visual C++ Redistributable "
        "on Windows.",
    ),
)
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)
_KILLED, _BUS_ERROR = -9, -7
_LOG_PREFIX = re.compile(r"^[\d.]+ [A-Z] ")


class EngineFailure(EngineError):
    def __init__(self, code: str, message: str, evidence: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.evidence = evidence


def diagnose(log: Sequence[str], exit_status: int | None) -> EngineFailure:
    lines = [_LOG_PREFIX.sub("", line).strip() for line in log if line.strip()]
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
    if exit_status in _ILLEGAL_INSTRUCTION:
        return EngineFailure(
            "unsupported-cpu",
            "The engine uses instructions that this CPU lacks.\nIt needs AVX2 on x86.",
        )
    tail = "".join(f"\n  {line[:400]}" for line in lines[-5:])
    return EngineFailure(
        "unknown",
        f"The engine ended with status {exit_status}. The end of its log:{tail}\n"
        "Run again with --verbose for all of it.",
    )

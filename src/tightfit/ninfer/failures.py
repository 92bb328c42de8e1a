"""Turn NInfer's log into the cause of its failure, its figures and the way out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tightfit.engine import failures
from tightfit.engine.failures import EngineFailure, Signature
from tightfit.ninfer.model import PUBLISHED
from tightfit.ninfer.platform import USE_A_GGUF

SAVINGS = "Try --embedding-host, a smaller --prefill-chunk, --no-cuda-graph, or no --vision."
_SHORTFALL = (
    r"(?P<what>runtime reservation|KV headroom|model weights) requires? (?P<needed>\d+) bytes"
    r"(?: in addition to (?P<headroom>\d+) bytes)?[^,]*, but only (?P<available>\d+) bytes"
)
_STAMP = re.compile(r"^\[[\d: .-]+\] \[\w+\] (ninfer-serve: )?")

# The first that matches wins. Each is worded so that no log of llama.cpp's matches it.
SIGNATURES = (
    Signature(
        "out-of-vram",
        rf"{_SHORTFALL}|cudaErrorMemoryAllocation",
        "The GPU ran out of memory.",
        "Close programs that use the GPU, or give a smaller --context.",
        in_scripts=f"{SAVINGS} `tightfit serve` reads this error, and gives up the least.",
    ),
    Signature(
        "cuda-graphs",
        r"CUDA Graph preparation consumed \d+ bytes",
        "NInfer's CUDA graphs took more memory than it allows them.",
        "Run with --no-cuda-graphs.",
        in_scripts="Add --no-cuda-graph.",
    ),
    Signature(
        "unsupported-gpu",
        r"runtime requires compute capability",
        "NInfer runs only on an RTX 50 card.",
        USE_A_GGUF,
    ),
    Signature(
        "wrong-cuda-build",
        r"cudaError(InsufficientDriver|NoDevice|NoKernelImageForDevice|UnsupportedPtxVersion)",
        "NInfer finds no card and driver that suit its build.",
        "It needs an RTX 50 card and a driver for CUDA 13.1. Under WSL2, update Windows's driver.",
    ),
    Signature(
        "engine-missing",
        r"ninfer-serve: error while loading shared libraries",
        "NInfer lacks a library.",
        "Install CUDA 13.1, FFmpeg 6 and libcurl, or later ones, and build it again.",
    ),
    Signature(
        "removed-flag",
        r"ninfer-serve: (unknown (argument|option)|invalid [\w-]+: |--[\w-]+ (must|need|requir))",
        "NInfer refused a setting.",
        "tightfit speaks the flags of the RTX 5080 fork's v1.5. Build that one.",
        in_scripts="Give `tightfit doctor` the script, to learn which.",
    ),
    Signature(
        "bad-model-file",
        r"\[error\] ninfer-serve: .*\bartifact\b",
        "NInfer cannot load the model's file.",
        f"Download {PUBLISHED} again.",
        bad_input=True,
    ),
    Signature(
        "engine-aborted",
        r"\[error\] ninfer-serve: (?!\[req )|CUDA_CHECK\(.*\) failed",
        "NInfer stopped.",
        "Run again with --verbose for its whole log.",
        in_scripts="Read the lines before it.",
    ),
)


@dataclass(frozen=True)
class Shortfall:
    """In bytes: for the weights, or else for what is reserved after them."""

    needed: int
    available: int
    for_weights: bool


def read_shortfall(line: str) -> Shortfall | None:
    if not (found := re.search(_SHORTFALL, line)):
        return None
    needed = int(found["needed"]) + int(found["headroom"] or 0)
    return Shortfall(needed, int(found["available"]), found["what"] == "model weights")


def diagnose(log: Sequence[str], exit_status: int | None) -> EngineFailure:
    """The usage text follows every error, so the end of the log says nothing."""
    lines = [line for line in log if "[req " not in line or "cudaError" in line]
    for signature in SIGNATURES:
        if line := next((each for each in lines if re.search(signature.pattern, each)), None):
            said = _STAMP.sub("", line)[:400]
            failure = EngineFailure(
                signature.code, f"{signature.cause} It said: {said}\n{signature.fix}", line
            )
            failure.exit_status += signature.bad_input
            return failure
    return failures.diagnose(lines, exit_status)

"""What keeps a command from starting as it was meant, or opens it to strangers."""

from collections.abc import Iterator

from tightfit.doctor.finding import Finding
from tightfit.doctor.places import is_private
from tightfit.doctor.rules.case import Case
from tightfit.model.model import SHARD_NAME
from tightfit.plan.caches import block_values
from tightfit.plan.defaults import cache_type_obstacle

_MOST_BREAKS = 10


def broken_continuation(case: Case) -> Iterator[Finding]:
    for line, why in case.launch.invocation.breaks[:_MOST_BREAKS]:
        yield Finding(
            "broken-continuation",
            "error",
            f"The command breaks at line {line}: {why}. The flags after that never reach the "
            "engine. This report counts them, as they were meant.",
            "End every line but the last with the shell's own mark and nothing after it: "
            "^ in a batch file, ` in PowerShell, \\ in a shell script.",
            line,
        )


def open_to_network(case: Case) -> Iterator[Finding]:
    listen = case.launch.listen
    if listen.host and not listen.locked and not all(map(is_private, listen.host.split(","))):
        in_container = case.launch.invocation.container
        closing = "Publish it like -p 127.0.0.1:8080:8080" if in_container else "Leave out --host"
        yield Finding(
            "open-to-network",
            "warning",
            f"It listens on {listen.host} without a key, so anyone on the network can use it.",
            f"{closing}, or give --api-key.",
            harmful=("--host",),
        )


def cache_type(case: Case) -> Iterator[Finding]:
    settings, rig = case.settings, case.outcome.rig
    fix, harmful = "Give both caches f16, or q8_0 with -fa on.", ("kv_k", "kv_v")
    if settings.flash_attention == "off" and block_values(settings.kv_v) > 1:
        message = f"A {settings.kv_v} V cache needs flash attention, which is turned off."
        yield Finding("bad-cache-type", "error", message, fix, harmful=("flash_attention",))
    elif rig and (obstacle := cache_type_obstacle(rig.shape, settings)):
        yield Finding("bad-cache-type", "error", obstacle, "Use f16.", harmful=harmful)


def later_shard(case: Case) -> Iterator[Finding]:
    split = SHARD_NAME.fullmatch(case.launch.model or "")
    if split and int(split["number"]) != 1:
        yield Finding(
            "bad-model-file",
            "error",
            f"The command names shard {int(split['number'])}, and llama.cpp needs the first.",
            f"Name the file that ends in -00001-of-{split['count']}.gguf.",
        )


def drafts_without_a_block(case: Case) -> Iterator[Finding]:
    rig = case.outcome.rig
    asks = case.settings.spec_type == "draft-mtp" and "draft_model" not in case.launch.pins
    if rig and asks and not rig.shape.draft_layers:
        yield Finding(
            "no-mtp-block",
            "error",
            "The command asks for MTP drafts, and this file has no MTP block that can draft.",
            "Use a file that has one, or leave out --spec-type.",
            harmful=("spec_type", "draft_tokens"),
        )


def container_without_gpu(case: Case) -> Iterator[Finding]:
    container = case.launch.invocation.container
    if container and container.lacks_gpu:
        yield Finding(
            "gpu-not-used",
            "warning",
            "The image is for CUDA, and the container is given no GPU: it all runs on the CPU.",
            "Add --gpus all before the image; in Compose, gpus: all.",
        )


RULES = (
    *(broken_continuation, open_to_network, cache_type),
    *(later_shard, drafts_without_a_block, container_without_gpu),
)

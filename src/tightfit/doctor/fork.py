"""A command for ik_llama.cpp, as the command for llama.cpp that is nearest to it."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tightfit.doctor.finding import Finding
from tightfit.doctor.rules.case import Case
from tightfit.doctor.scripts.invocation import Invocation
from tightfit.engine.known_flags import SPELLINGS

NAME = "ik_llama.cpp"
# Of its flags in 2026, those that llama.cpp never had.
_SWITCHES = """
    -fmoe --fused-moe -no-fmoe --no-fused-moe -no-fa --no-flash-attn -dsa --dsa -fidx
    --fused-indexer-topk --swa-compress -ger --grouped-expert-routing -no-fug --no-fused-up-gate
    -no-mmad --no-fused-mul-multiadd -rcache --rope-cache -gr --graph-reuse -no-gr --no-graph-reuse
    --multi-token-prediction --no-multi-token-prediction -dexp --defer-experts -dple --defer-ple
    -prexp --prefetch-experts -rtr --run-time-repack -thp --transparent-huge-pages -vq
    --validate-quants -mqkv --merge-qkv -muge --merge-up-gate-experts -khad --k-cache-hadamard
    -vhad --v-cache-hadamard -smgs --split-mode-graph-scheduling -sas --scheduler-async -smf16
    -smf32 -ooae -no-ooae --no-offload-only-active-experts --spec-autotune -ptcall --peg
    --parallel-tool-calls -wb --warmup-batch --minilog
""".split()  # noqa: SIM905
_VALUED = """
    -mla --mla-use -amb --attention-max-batch -ser --smart-expert-reduction -mea --max-extra-alloc
    -ictk --indexer-cache-type-k -ctk-first -ctk-last -ctv-first -ctv-last -mtprot -dsatk -gfm
    --gpu-fit-margin --fit-margin -cuda --cuda-params --draft-params -wgt --worst-graph-tokens
    -fdn --fused-delta-net -grt --graph-reduce-type -gap --graph-attn-precision --offload-policy
    --spec-ckpt-mode --recurrent-ckpt-mode --spec-stage --reasoning-tokens -ctx-ckpt-i
    --ctx-checkpoints-interval -ctx-ckpt-t --ctx-checkpoints-tolerance -crs --cache-ram-similarity
    -cram-n-min --cache-ram-n-min --threads-mtmd --prefetch-experts-threads
""".split()  # noqa: SIM905
_CACHE_FLAGS = {"-ctk": "kv_k", "--cache-type-k": "kv_k", "-ctv": "kv_v", "--cache-type-v": "kv_v"}
_NEAREST_TYPES = {"q6_0": "q5_1", "q8_KV": "q8_0"}  # by their size
_OWN_VALUE = re.compile(r"(-sm|--split-mode) (graph|attn)|--spec-type (mtp|\S+:\S+)")
_READ_OTHERWISE = ("--context-shift", "--webui", "--lora-scaled", "--dry-run", "-dr")
# Rules on llama.cpp's own flags, kernels and defaults.
_NOT_FOR_IT = (
    *("removed-flag", "flag-syntax", "mixed-kv-types", "engine-too-old", "default-slots"),
    *("context-cut", "fused-kernel-off", "slot-save-unreliable"),
)


@dataclass(frozen=True)
class Fork:
    nearest: Invocation
    own: tuple[str, ...]  # its flags, some with their values
    cache_types: dict[str, str]  # by setting, where llama.cpp lacks them

    def findings(self, of_the_nearest: Iterable[Finding]) -> Iterator[Finding]:
        yield from (each for each in of_the_nearest if each.code not in _NOT_FOR_IT)
        message = f"This command is for {NAME}, a fork of llama.cpp."
        if self.own:
            message += f" These flags are {NAME}'s, and were not checked: {', '.join(self.own)}."
        for kind in dict.fromkeys(self.cache_types.values()):
            message += f" A {kind} cache is counted as {_NEAREST_TYPES[kind]}."
        fix = "None is needed for the fork. The memory figures are llama.cpp's, so they are rough."
        caches = ("kv_k", "kv_v") if self.cache_types else ()
        yield Finding("fork-flags", "info", message, fix, harmful=(*self.own, *caches))

    def as_written(self, case: Case) -> Case:
        """Put the fork's cache types back, once the memory has been worked out."""
        types: dict[str, Any] = self.cache_types
        spelled = {_CACHE_FLAGS.get(each.split()[0], each): each for each in self.own}
        launch = replace(case.launch, spelled={**case.launch.spelled, **spelled})
        outcome = replace(case.outcome, settings=replace(case.settings, **types))
        return replace(case, launch=launch, outcome=outcome)


def fork_of(invocation: Invocation) -> Fork | None:
    """Return None unless a flag, a value or the program's path shows the fork."""
    is_fork = re.search(r"(?i)\bik[-_]?llama", f"{invocation.folder}/{invocation.path}") is not None
    words, kept, own, cache_types = deque(invocation.words), [], [], {}
    while words:
        word = words.popleft()
        flag = word.replace("_", "-")
        value = words[0] if words and not re.match(r"--?[A-Za-z]", words[0]) else None
        if flag in _CACHE_FLAGS and value in _NEAREST_TYPES:
            is_fork, cache_types[_CACHE_FLAGS[flag]] = True, value
            own.append(f"{flag} {value}")
            kept += [flag, _NEAREST_TYPES[words.popleft()]]
        elif _OWN_VALUE.fullmatch(f"{flag} {value}"):
            is_fork |= flag != "--spec-type"  # llama.cpp's first drafts were called mtp too
            own.append(f"{flag} {words.popleft()[:60]}")
        elif flag in _READ_OTHERWISE or (
            flag not in SPELLINGS and re.fullmatch(r"--?[A-Za-z][a-z\d-]{0,40}", flag)
        ):
            is_fork |= flag not in SPELLINGS and flag in (*_SWITCHES, *_VALUED)
            own.append(flag)
            while flag not in _SWITCHES and words and not re.match(r"--?[A-Za-z]", words[0]):
                words.popleft()
        else:
            kept += [word, "on"] if flag == "--fit" and value is None else [word]
    if not is_fork:
        return None
    nearest = replace(invocation, words=tuple(kept), fork=NAME)
    return Fork(nearest, tuple(dict.fromkeys(own))[:40], cache_types)

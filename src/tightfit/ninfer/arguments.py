"""Read what a ninfer-serve command line really sets. Nothing is run or opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tightfit.errors import BadInput
from tightfit.ninfer.budget import KV_DTYPES, PAGE
from tightfit.ninfer.flags import BUDGET, LISTEN_FLAGS, NO_THINKING, SPELLINGS
from tightfit.parsers import one_of, whole
from tightfit.settings import KNOBS
from tightfit.units import round_up

_SWITCHES = ("--vision", "--embedding-host", "--no-cuda-graph", "--greedy", NO_THINKING)
_VALUED = (
    *(*SPELLINGS.values(), *LISTEN_FLAGS.values()),
    *("--kv-capacity", "--kv-dtype", "--spec", "--draft-tokens", "--vision-max-tokens", BUDGET),
)
# NInfer knows these, and tightfit has no setting for them.
_OTHER_SWITCHES = (*("--lm-head-draft", "--no-prefix-reuse", "--preserve-thinking", "--cors"),)
_OTHER_VALUED = (
    *("--max-pending-requests", "--pending-timeout-ms", "--request-log-jsonl", "--device"),
    *("--prefix-checkpoint-policy", "--log-stats-interval-ms"),
    *("--max-request-mib", "--media-cache-mib", "--media-live-mib", "--media-preprocess-threads"),
    *("--response-store-max-records", "--response-store-max-mib"),
)
FLAGS = (*_SWITCHES, *_VALUED, *_OTHER_SWITCHES, *_OTHER_VALUED)
_NEEDS = {"--spec": "--draft-tokens", "--draft-tokens": "--spec", "--lm-head-draft": "--spec"}
_DEFAULTS = {"context": 8192, "slots": 1, "ubatch": 1024}
_KV_TYPES = {theirs: ours for ours, theirs in KV_DTYPES.items()} | {"int4": "q4_0"}
_MOST_VISION_TOKENS = 32_768


@dataclass(frozen=True)
class Arguments:
    model: str | None
    pinned: Mapping[str, Any]  # by Settings field, with NInfer's defaults where no flag is given
    listen: Mapping[str, str]  # host, port, api_key and alias, as far as they are given
    other: Mapping[str, str | None]  # flags that NInfer knows and that are no setting of ours
    unknown: tuple[str, ...]  # flags that stop it from starting, without their values
    problems: tuple[str, ...]  # values that it, or tightfit, does not take
    strays: tuple[tuple[str, str], ...]  # words that belong to no flag, after the last flag
    kv_capacity: str | None


def read_arguments(words: Sequence[str]) -> Arguments:
    """`words` are those after the program's name. Of a repeated flag the last one counts."""
    rest = list(words)
    model = rest.pop(0) if rest and not rest[0].startswith("-") else None
    problems = [] if model else ["ninfer-serve takes the model first, without a flag."]
    given: dict[str, str | None] = {}
    unknown, strays, last = [], [], "the model"
    while rest:
        word = rest.pop(0)
        last = word if word in FLAGS else last
        if word in (*_SWITCHES, *_OTHER_SWITCHES):
            given[word] = None
        elif word in (*_VALUED, *_OTHER_VALUED) and rest:
            given[word] = rest.pop(0)
        elif word in (*_VALUED, *_OTHER_VALUED):
            problems.append(f"{word} lacks its value.")
        elif word.startswith("-") and not word[1:2].isdigit():
            unknown.append("".join(word.partition("=")[:2]))  # the value may be a key
            if "=" not in word and rest and not rest[0].startswith("--"):
                rest.pop(0)
        elif model:
            strays.append((last, word))
    problems += [f"{x} needs {y}." for x, y in _NEEDS.items() if x in given and y not in given]
    pinned = _pinned(given, problems)
    listen = {name: value for name, flag in LISTEN_FLAGS.items() if (value := given.get(flag))}
    other = {k: value for k, value in given.items() if k in (*_OTHER_SWITCHES, *_OTHER_VALUED)}
    mistakes = tuple(unknown), tuple(problems), tuple(strays)
    return Arguments(model, pinned, listen, other, *mistakes, given.get("--kv-capacity"))


def _pinned(given: Mapping[str, str | None], problems: list[str]) -> dict[str, Any]:
    def read(flag: str, parse: Any, default: Any = None) -> Any:
        try:
            value = parse(text) if (text := given.get(flag)) is not None else None
        except BadInput as error:
            problems.append(f"{flag}: {error}")
            return default
        return default if value is None else value

    parsers = {name: KNOBS[name].parse for name in SPELLINGS} | {"context": whole(1, 2**31 - 1)}
    pinned = {k: read(flag, parsers[k], _DEFAULTS.get(k)) for k, flag in SPELLINGS.items()}
    context, kv_type = pinned["context"], _KV_TYPES[read("--kv-dtype", one_of(*_KV_TYPES), "bf16")]
    # NInfer's slots share one pool, which by default holds one context.
    capacity = read("--kv-capacity", whole(1, 2**31 - 1, ("auto",)), context)
    most = round_up(context, PAGE) * pinned["slots"]
    if not (problems or context <= capacity <= most):
        problems.append(
            f"--kv-capacity: it must be at least one context, {context:,} tokens, and at most "
            f"those of all slots, {most:,}."
        )
    read("--port", whole(1, 65535))
    drafts = read("--draft-tokens", whole(1, 5), 0) if read("--spec", one_of("mtp")) else 0
    limit = read("--vision-max-tokens", whole(0, _MOST_VISION_TOKENS))
    pictures = (limit or min(context, _MOST_VISION_TOKENS)) if "--vision" in given else 0
    pinned |= {
        "kv_unified": capacity < context * pinned["slots"] and pinned["slots"] > 1,
        **dict.fromkeys(("kv_k", "kv_v"), kv_type),
        **{"spec_type": "draft-mtp" if drafts else "none", "draft_tokens": drafts},
        "vision_tokens": pictures,
        "reasoning": "off" if NO_THINKING in given else None,
        "reasoning_budget": read(BUDGET, whole(0, 2**31 - 1)) or None,
        "cuda_graphs": "--no-cuda-graph" not in given,
        "host_embeddings": "--embedding-host" in given,
        **({"temperature": 0.0} if "--greedy" in given else {}),
    }
    return {name: value for name, value in pinned.items() if value is not None}

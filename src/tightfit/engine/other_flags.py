"""What becomes of llama-server's flags that are no setting of ours, each by its last spelling.

A flag that is named nowhere here goes to a llama-server as it is.
"""

from collections.abc import Iterable, Mapping

from tightfit.engine.known_flags import SPELLINGS
from tightfit.parsers import flag_in


def _by_flag(reasons: Mapping[str, str]) -> dict[str, str]:
    return {flag: reason for reason, flags in reasons.items() for flag in flags.split()}


# They mean nothing here, so a command runs without them.
LEFT_OUT = _by_flag(
    {
        "the plan decides how the model is loaded and what stays in RAM": """
            --mmap --mlock --direct-io --load-mode --lazy-mode --warmup""",
        "tightfit does the fitting, within --vram and --context": "--fit --fit-target --fit-ctx",
        "Jinja templates, continuous batching and the prompt cache are always on": """
            --jinja --cont-batching --cache-prompt""",
        "a projector beside the model is loaded unless you give --no-mmproj": "--mmproj-auto",
        "a draft's context is as long as the model's": "--ctx-size-draft",
        "/metrics is always served": "--metrics",
        "the chat page is always served, and --api-key guards it": """
            --webui --path --webui-config --webui-config-file""",
        "/tightfit/status shows the slots, and a client cannot change the server": """
            --slots --props""",
        "a request may take as long as the engine makes progress": "--timeout",
        "tightfit serves the requests, and keeps their connections alive": """
            --threads-http --sse-ping-interval --reuse-port --cors-methods --cors-headers
            --cors-credentials""",
        "tightfit chooses the slots and saves their conversations, in --conversations-dir": """
            --slot-save-path --slot-prompt-similarity --cache-idle-slots""",
        "-v writes the engine's log to standard error, which you can redirect": """
            --log-file --log-disable --log-jsonl --log-colors --log-prefix --log-timestamps
            --log-verbosity --log-verbose --log-prompts-dir --verbose-prompt""",
        "the model's file tells that it embeds, and `--pooling mean` makes any model do so": """
            --embeddings""",
        "several models are loaded as the memory allows": """
            --models-max --models-memory-margin --models-autoload""",
        "it only tunes the engine, and a llama-server gets it after `--`": """
            --cpu-mask --cpu-range --cpu-strict --prio --poll --cpu-mask-batch --cpu-range-batch
            --cpu-strict-batch --prio-batch --poll-batch --numa --no-host --check-tensors --perf
            --checkpoint-min-step --tags --threads-draft --threads-batch-draft --cpu-mask-draft
            --cpu-range-draft --cpu-strict-draft --prio-draft --poll-draft --cpu-mask-batch-draft
            --cpu-strict-batch-draft --prio-batch-draft --poll-batch-draft --draft-p-split""",
        "it is for llama-cli's terminal": """
            --color --display-prompt --show-timings --simple-io --single-turn --multiline-input
            --escape""",
        "the engine's own tools and tunnels are not served": """
            --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls --tools --tools-runtime --agent
            --allow-unauthenticated-tools --mcp-servers-config --mcp-servers-json --connect
            --connect-code --media-path --media-allow-private-urls""",
    }
)
# Without them a server would be open to others, unreachable, or not the one that was meant.
REFUSED = _by_flag(
    {
        "tightfit serves plain HTTP. Put a reverse proxy with the certificate in front of it": """
            --ssl-key-file --ssl-cert-file""",
        "tightfit serves its routes from /. Add the prefix in a reverse proxy": "--api-prefix",
        "name the models, or leave them all out to serve what `tightfit models` lists": """
            --models-dir""",
        "download the file, and name its path": "--mmproj-url --docker-repo",
        "LoRAs cannot be switched. Name the model once for each in --config": """
            --lora-init-without-apply""",
        "run `tightfit engine`": "--list-devices",
        "run `tightfit models`": "--cache-list",
        "run `tightfit --version`": "--version",
        "it is for `tightfit run`": "--prompt --system-prompt --system-prompt-file --file --video",
        "name the model, and the plan chooses its settings": """
            --embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default
            --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default
            --gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default
            --vision-gemma-12b-default""",
    }
)
# tightfit's own flag for the same thing, with its value if the original takes none.
EQUIVALENTS = {
    "--sleep-idle-seconds": "--idle-unload",
    "--cors-origins": "--allow-origin",
    "--kv-unified-per-slot": "--context",
    "--models-preset": "--from",
    "--reranking": "--pooling rank",
    "--spec-default": "--spec-type ngram-mod",
}
# The gateway has to know these, so they cannot go past it to the engine.
OWNED = frozenset(
    """
    --host --port --alias --api-key --api-key-file --api-prefix --ssl-key-file --ssl-cert-file
    --model --model-url --hf-repo --hf-file --hf-token --mmproj --models-dir --models-preset
    --ctx-size --parallel --kv-unified --kv-unified-per-slot --slot-save-path --cache-idle-slots
    --embeddings --reranking --pooling --sleep-idle-seconds --connect --connect-code --offline
    --log-disable --log-jsonl --list-devices --version --usage --lora --lora-scaled
    """.split()  # noqa: SIM905 (a list would take a line for each)
)


def owned_among(words: Iterable[str]) -> list[str]:
    """Return the flags among words for the engine that must not go past the gateway."""
    flags = (flag.replace("_", "-") for flag in map(flag_in, words) if flag)
    return [flag for flag in flags if flag in SPELLINGS and SPELLINGS[flag].name in OWNED]


def goes_to_the_engine(name: str) -> bool:
    return not any(name in table for table in (LEFT_OUT, REFUSED, EQUIVALENTS, OWNED))


def why_not(name: str) -> str:
    """Return the sentence for a script's flag that is left out."""
    if name in EQUIVALENTS:
        return f"tightfit's flag for that is {EQUIVALENTS[name]}."
    return f"{LEFT_OUT.get(name) or REFUSED.get(name) or 'tightfit has no such setting'}."

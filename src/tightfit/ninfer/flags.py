"""Settings as ninfer-serve's flags."""

from tightfit.engine.flags import Flag
from tightfit.errors import BadInput
from tightfit.model.model import Model
from tightfit.ninfer.budget import KV_DTYPES, kv_capacity
from tightfit.plan.plan import Plan
from tightfit.settings import Settings

# The settings that are only spelled otherwise.
SPELLINGS = {
    "context": "--max-context",
    "slots": "--max-concurrency",
    "ubatch": "--prefill-chunk",
    "max_tokens": "--default-max-tokens",
    "seed": "--seed",
    "temperature": "--temperature",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
}
NO_THINKING, BUDGET = "--no-thinking", "--default-thinking-budget"
LISTEN_FLAGS = {"host": "--host", "port": "--port", "api_key": "--api-key", "alias": "--model-id"}


def server_flags(model: Model, plan: Plan) -> list[Flag]:
    """The model comes first, and has no flag."""
    settings = plan.settings
    values = {flag: getattr(settings, name) for name, flag in SPELLINGS.items()}
    values |= {"--kv-capacity": kv_capacity(settings), "--kv-dtype": KV_DTYPES[settings.kv_k]}
    if settings.draft_tokens:
        values |= {"--spec": "mtp", "--draft-tokens": settings.draft_tokens}
    if settings.vision:  # without a limit, pictures take up to 2.4 GiB
        values["--vision-max-tokens"] = settings.vision_tokens
    card = plan.machine.gpus[0]
    if number := int(card.device.removeprefix(card.backend)):
        values["--device"] = number
    switches = {
        "--vision": settings.vision,
        "--embedding-host": settings.host_embeddings,
        "--no-cuda-graph": not settings.cuda_graphs,
    }
    return [
        Flag(str(model.path)),
        *(Flag(flag, str(value)) for flag, value in values.items() if value is not None),
        *(Flag(flag) for flag, is_on in switches.items() if is_on),
    ]


def request_default_flags(settings: Settings) -> list[Flag]:
    """Return the flags for what the gateway would add to each request, for NInfer without it."""
    if settings.reasoning_effort:
        raise BadInput("NInfer has no flag for --reasoning-effort. Leave it out, or use `serve`.")
    if settings.reasoning == "off" or settings.reasoning_budget == 0:
        return [Flag(NO_THINKING)]
    return [Flag(BUDGET, str(settings.reasoning_budget))] if settings.reasoning_budget else []

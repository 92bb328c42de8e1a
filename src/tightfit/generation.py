"""The settings that shape an answer and take no memory: the template, thinking and sampling."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tightfit import parsers
from tightfit.errors import BadInput
from tightfit.knob import EVERY_FAMILY, INDIRECT, Param, Passed, declare
from tightfit.parsers import INT32

_SAMPLERS = {  # by their letters
    **{"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p", "p": "top_p"},
    **{"m": "min_p", "x": "xtc", "t": "temperature", "a": "adaptive_p", "i": "infill"},
}
_OTHER_SAMPLER_NAMES = {
    **{"nucleus": "top_p", "temp": "temperature"},
    **dict.fromkeys(("typ", "typical", "typicalp"), "typ_p"),
}


def _effort(text: str) -> str | None:
    level = parsers.one_of("default", "minimal", "low", "medium", "high", "xhigh", "max")(text)
    return None if level == "default" else level


def _json_object(text: str) -> str:
    """Return it as text, since settings are frozen and stored."""
    # As it is written for Windows PowerShell. Other shells pass the backslashes on.
    text = text.replace('\\"', '"') if re.match(r'\s*\{\s*\\"', text) else text
    try:
        if isinstance(value := json.loads(text), dict):
            if not isinstance(value.get("enable_thinking", True), bool):
                raise BadInput("enable_thinking must be true or false, without quotes.")
            return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except (ValueError, RecursionError):
        pass
    raise BadInput(
        f'{text[:200]!r} is not a JSON object like {{"key":true}}. Check that the shell passes its '
        'quotes on: cmd and Windows PowerShell need \\" for each.'
    )


def _template(text: str) -> str:
    if text == "chatml" or "{{" in text or "{%" in text:
        return parsers.text_of(text)
    raise BadInput(
        f"{text[:200]!r} is neither chatml nor a Jinja template. llama.cpp's other built-in names "
        "work only without Jinja, and would be the whole prompt here. Leave the flag out to use "
        "the model's own template, or name a file with --chat-template-file."
    )


def _samplers(text: str) -> str:
    """Read their names, or their letters as --sampler-seq has them, into llama.cpp's names."""
    plain = {name.replace("_", ""): name for name in _SAMPLERS.values()} | _OTHER_SAMPLER_NAMES
    typed = [re.sub("[-_]", "", name.strip().lower()) for name in re.split("[;,]", text)]
    if any(typed) and all(name in plain for name in typed if name):
        return ";".join(plain[name] for name in typed if name)
    if text and {*text} <= _SAMPLERS.keys():
        return ";".join(_SAMPLERS[letter] for letter in text)
    names = ", ".join(_SAMPLERS.values())
    raise BadInput(f"{text!r} is not a list of samplers. Put `;` between any of {names}.")


def _logit_bias(text: str) -> tuple[str]:
    if not re.fullmatch(r"\d{1,9}[+-](\d+\.?\d*|\.\d+|inf)", text, re.A):
        raise BadInput(f"{text!r} is not a token and its bias. Write it like 15043+1 or 15043-inf.")
    return (text,)


def _sampler(
    flags: str, help: str, parse: Any, param: str, bit: int | None = None, **facts: Any
) -> Any:
    usual = {"embedded": Param(f"sampling.{param}", bit=bit), "is_request_field": True}
    return declare(None, flags, help, parse, **usual | facts)


def _request_default(flags: str, help: str, parse: Any = None, **facts: Any) -> Any:
    unset = () if facts.get("repeats") else None
    return declare(unset, flags, help, parse, passed=Passed.BY_REQUEST, embedded=INDIRECT, **facts)


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """None leaves a value to the model or the engine."""

    reasoning: str | None = _request_default(
        "-rea --reasoning",
        "Whether the model thinks, unless a request says so itself.",
        parsers.on_off_auto,
        metavar="on|off|auto",
        engines=EVERY_FAMILY,
    )
    reasoning_budget: int | None = _request_default(
        "--reasoning-budget",
        "The most tokens of thinking, unless a request gives a number; 0 turns thinking off.",
        parsers.whole(0, INT32, ("-1",)),
        engines=EVERY_FAMILY,
    )
    reasoning_effort: str | None = _request_default(
        "--reasoning-effort",
        "The effort of a request that names none.",
        _effort,
        metavar="LEVEL",
        engines=EVERY_FAMILY,
    )
    reasoning_preserve: bool | None = _request_default(
        "--reasoning-preserve / --no-reasoning-preserve",
        "Keep earlier turns' thinking in the prompt, where the template can.",
    )
    template_arguments: str | None = _request_default(
        "--chat-template-kwargs",
        "Further arguments for the chat template. A request's own win.",
        _json_object,
        metavar="JSON",
        is_private=True,
    )
    reasoning_format: str = declare(
        "auto",
        "--reasoning-format",
        "Where thinking goes: in `reasoning_content`, or with `none` in the answer's text.",
        parsers.one_of("auto", "none", "deepseek", "deepseek-legacy"),
        metavar="FORMAT",
        embedded=Param("reasoning_format", {"none": 0, "deepseek-legacy": 2, "deepseek": 3}.get),
    )
    reasoning_message: str | None = _sampler(
        "--reasoning-budget-message",
        "Words that end the thinking when its budget is spent.",
        parsers.text_of,
        "reasoning_budget_message",
        is_request_field=False,
        metavar="TEXT",
        is_private=True,
    )
    template_text: str | None = declare(
        None,
        "--chat-template",
        "A Jinja template to use instead of the model's, or `chatml`.",
        _template,
        metavar="TEXT",
        is_private=True,
        embedded=Param("chat_template"),
    )
    chat_template: str | None = declare(
        None,
        "--chat-template-file",
        "The same, from a file.",
        parsers.file,
        metavar="FILE",
        is_file=True,
        is_private=True,
        embedded=INDIRECT,
    )
    max_tokens: int | None = declare(
        None,
        "-n --predict --n-predict",
        "Most tokens in an answer.",
        parsers.whole(0, INT32, ("-1",)),
        engines=EVERY_FAMILY,
        unusable=("-2",),
        embedded=Param("n_predict"),
        is_request_field=True,
    )
    seed: int | None = _sampler(
        "-s --seed",
        "Random seed.",
        parsers.whole(0, 2**32 - 2, ("-1", str(2**32 - 1))),
        "seed",
        engines=EVERY_FAMILY,
    )
    temperature: float | None = _sampler(
        "--temp --temperature", "Temperature.", parsers.real(0), "temp", 6, engines=EVERY_FAMILY
    )
    top_k: int | None = _sampler(
        "--top-k", "Top-k sampling.", parsers.whole(-1, INT32), "top_k", 1, engines=EVERY_FAMILY
    )
    top_p: float | None = _sampler(
        "--top-p", "Top-p sampling.", parsers.real(0, 1), "top_p", 2, engines=EVERY_FAMILY
    )
    min_p: float | None = _sampler(
        "--min-p", "Min-p sampling.", parsers.real(0, 1), "min_p", 3, engines=EVERY_FAMILY
    )
    typical_p: float | None = _sampler(
        "--typical --typical-p", "Typical sampling.", parsers.real(0, 1), "typ_p"
    )
    repeat_last_n: int | None = _sampler(
        "--repeat-last-n",
        "Tokens that the penalties look back.",
        parsers.whole(0, INT32),
        "penalty_last_n",
        7,
        unusable=("-1",),
    )
    repeat_penalty: float | None = _sampler(
        "--repeat-penalty", "Repetition penalty.", parsers.real(0.001), "penalty_repeat", 8
    )
    presence_penalty: float | None = _sampler(
        "--presence-penalty",
        "Presence penalty.",
        parsers.real(),
        "penalty_present",
        engines=EVERY_FAMILY,
    )
    frequency_penalty: float | None = _sampler(
        "--frequency-penalty",
        "Frequency penalty.",
        parsers.real(),
        "penalty_freq",
        engines=EVERY_FAMILY,
    )
    samplers: str | None = _sampler(
        "--samplers --sampler-seq --sampling-seq",
        "The samplers in their order: names with `;` between them, or their letters.",
        _samplers,
        "samplers",
        0,
        metavar="LIST",
        is_request_field=False,
    )
    top_n_sigma: float | None = _request_default(
        "--top-nsigma --top-n-sigma", "Top-n-sigma sampling.", parsers.real()
    )
    xtc_probability: float | None = _sampler(
        "--xtc-probability", "How often XTC acts.", parsers.real(0, 1), "xtc_probability", 4
    )
    xtc_threshold: float | None = _sampler(
        "--xtc-threshold", "XTC's threshold.", parsers.real(0, 1), "xtc_threshold", 5
    )
    dry_multiplier: float | None = _sampler(
        "--dry-multiplier", "The strength of DRY's penalty.", parsers.real(0), "dry_multiplier"
    )
    dry_base: float | None = _sampler("--dry-base", "DRY's base.", parsers.real(1), "dry_base")
    dry_allowed_length: int | None = _sampler(
        "--dry-allowed-length",
        "The longest repetition that DRY allows.",
        parsers.whole(0, INT32),
        "dry_allowed_length",
    )
    dry_penalty_last_n: int | None = _sampler(
        "--dry-penalty-last-n",
        "Tokens that DRY looks back.",
        parsers.whole(0, INT32),
        "dry_penalty_last_n",
        unusable=("-1",),
    )
    dry_breakers: tuple[str, ...] = _request_default(
        "--dry-sequence-breaker",
        "A text that ends a repetition for DRY, or `none`. Repeatable.",
        parsers.one_text,
        metavar="TEXT",
        write=" ".join,
        repeats=True,
        is_listed=False,
    )
    adaptive_target: float | None = _sampler(
        "--adaptive-target", "Adaptive-p's target.", parsers.real(-1, 1), "adaptive_target"
    )
    adaptive_decay: float | None = _sampler(
        "--adaptive-decay", "Adaptive-p's decay.", parsers.real(0, 0.99), "adaptive_decay"
    )
    dynatemp_range: float | None = _sampler(
        "--dynatemp-range", "Dynamic temperature's range.", parsers.real(0), "dynatemp_range"
    )
    dynatemp_exponent: float | None = _sampler(
        "--dynatemp-exp", "Dynamic temperature's exponent.", parsers.real(), "dynatemp_exponent"
    )
    mirostat: int | None = _sampler(
        "--mirostat", "Mirostat's version; 0 for none.", parsers.whole(0, 2), "mirostat", 9
    )
    mirostat_tau: float | None = _sampler(
        "--mirostat-ent", "Mirostat's target entropy.", parsers.real(0), "mirostat_tau", 10
    )
    mirostat_eta: float | None = _sampler(
        "--mirostat-lr", "Mirostat's learning rate.", parsers.real(0), "mirostat_eta", 11
    )
    logit_bias: tuple[str, ...] = _request_default(
        "-l --logit-bias",
        "Make a token more or less likely, like 15043+1. Repeatable.",
        _logit_bias,
        metavar="TOKEN+BIAS",
        write=" ".join,
        repeats=True,
        is_listed=False,
    )
    ignore_eos: bool | None = _request_default(
        "--ignore-eos", "Never let the model end its answer."
    )

"""Results as rows of text, for the Markdown and the HTML."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tightfit.measure import corpus
from tightfit.measure.compare import Comparison
from tightfit.measure.result import Result
from tightfit.measure.workload import PROMPTS, RECALL
from tightfit.settings import KNOBS, Settings
from tightfit.units import format_size

Table = list[list[str]]  # the first row is the head
FIGURES = {"prefill_tps": "prompt", "decode_tps": "output"}  # as the live page calls them
_ALWAYS_SHOWN = ("context", "kv_k", "kv_v", "threads", "ubatch", "kernels")


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 20 else 2}f}"


def with_spread(result: Result, name: str, scale: float = 1) -> str:
    mean, spread = getattr(result, name), getattr(result, f"{name}_spread")
    if mean is None:
        return ""
    decimals = len(number(mean * scale).partition(".")[2])
    return number(mean * scale) + ("" if spread is None else f" ± {spread * scale:,.{decimals}f}")


def remark(result: Result) -> str:
    if result.error:
        return "failed: " + " ".join(result.error.split())
    if result.recall:
        missed = [f"{fact.position:.0%}" for fact in result.recall if not fact.found]
        count = f"{len(result.recall) - len(missed)} of {len(result.recall)} facts recalled"
        return f"failed: {count}; missed at {', '.join(missed)}" if missed else f"passed: {count}"
    if result.stretched and result.n_gen > 1 and result.decode_tps is None:
        return "no output speed: drafts mislead on a repeated text; use --spec-type none or --fill"
    if any(each.generated_tokens > 1 and not each.decode_seconds for each in result.samples):
        return "no speeds: the server sent an answer in one piece"
    if result.n_prompt and result.prefill_tps is None:
        return "no prompt speed: the server did not show that it reused the depth"
    shortest = min((sample.generated_tokens for sample in result.samples), default=0)
    return f"an answer ended after {shortest:,} tokens" if shortest < result.n_gen else ""


def _size(value: int | None) -> str:
    return "" if value is None else format_size(value)


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "prompt t/s": lambda result: with_spread(result, "prefill_tps"),
    "output t/s": lambda result: with_spread(result, "decode_tps"),
    "first token ms": lambda result: with_spread(result, "first_token_seconds", 1000),
    "drafts accepted": lambda r: "" if r.draft_acceptance is None else f"{r.draft_acceptance:.0%}",
    "reasoning tokens": lambda r: f"{r.reasoning_tokens:,.0f}" if r.reasoning_tokens else "",
    "peak RAM": lambda result: _size(result.peak_ram),
    "peak VRAM": lambda result: _size(result.peak_vram),
    "read": lambda result: _size(result.bytes_read),
    "note": remark,
}


def results_table(results: Sequence[Result]) -> Table:
    """Without the columns that would be empty."""
    flags = dict.fromkeys(flag for result in results for flag in result.varied)
    columns = [[flag, *(result.varied.get(flag, "") for result in results)] for flag in flags]
    columns.append(["test", *(result.label for result in results)])
    columns += [[title, *map(cell, results)] for title, cell in _COLUMNS.items()]
    return [list(row) for row in zip(*(each for each in columns if any(each[1:])), strict=True)]


def comparison_table(comparisons: Sequence[Comparison]) -> Table:
    rows = [["test", "figure", "before", "now", "ratio", "note"]]
    for each in comparisons:
        test = f"{each.variant} {each.test}".strip() + " (stretched)" * each.stretched
        if each.obstacles:
            rows.append([test, "", "", "", "none", "; ".join(each.obstacles)])
        for ratio in each.ratios:
            noise = {None: ["the noise is not known"], False: ["within the noise"], True: []}
            figures = number(ratio.before), number(ratio.now), f"{ratio.ratio:.2f}"
            note = "; ".join([*noise[ratio.beyond_noise], *each.differences])
            rows.append([test, f"{FIGURES[ratio.figure]} t/s", *figures, note])
    return rows


def conditions(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    if not results:
        return
    model, engine, machine = results[0].model, results[0].engine, results[0].machine
    digest = f"sampled digest {str(model['digest'])[:16]}" if "digest" in model else None
    yield "Model", _listed(model.get("name"), _bytes(model.get("size")), digest)
    yield "Engine", _listed(engine.get("version"), engine.get("backend"))
    if machine:
        listed = machine.get("gpus")
        gpus = [gpu for gpu in listed if isinstance(gpu, dict)] if isinstance(listed, list) else []
        cards = (f"{gpu.get('name')} with {_bytes(gpu.get('vram'))}" for gpu in gpus)
        cpu = f"{machine.get('cpu')} ({machine.get('cores')} cores)"
        yield (
            "Machine",
            _listed(*cards, cpu, f"{_bytes(machine.get('ram'))} RAM", machine.get("os")),
        )
    known = [result.settings for result in results if result.settings]
    if known:
        shared = {k: v for k, v in known[0].items() if all(each.get(k) == v for each in known)}
        yield "Settings", settings_text(shared)
    measured = [result for result in results if result.samples and not result.recall]
    if measured:
        first = measured[0]
        count = len(first.samples)
        runs = f"mean ± standard deviation of {count}" if count > 1 else "one run"
        warmth = "after a warm-up" if first.warmed_up else "without a warm-up"
        clock = f"timed by the {first.samples[0].clock}"
        yield "Method", f"{runs} {warmth}, {clock}"
    yield from explanations(results)
    if any(result.stretched for result in results):
        yield "Stretched", "the depth is a short prompt's state, repeated; --fill really fills it"


def settings_text(values: dict[str, Any]) -> str:
    """As flags, but for those at their defaults."""
    words = []
    for name, knob in sorted(KNOBS.items(), key=lambda pair: pair[0] == "engine_args"):
        value, default = values.get(name), getattr(Settings, name)
        if value is None or not (name in _ALWAYS_SHOWN or (value or None) != (default or None)):
            continue
        if isinstance(value, bool):
            words.append(knob.switch(value))
        elif isinstance(value, int) and isinstance(default, int):
            words.append(f"{knob.flags[0]} {knob.write(value)}")
        elif name == "engine_args":
            words.append(f"-- {_flat(value, ' ')}")
        else:
            separators = ",:" if ":" in knob.metavar and "=" not in knob.metavar else ",="
            words.append(f"{knob.flags[0]} {_flat(value, separators)}")
    return " ".join(words)


def _flat(value: Any, separators: str = ",=") -> str:
    if isinstance(value, list | tuple) and separators:
        return separators[0].join(_flat(each, separators[1:]) for each in value)
    return str(value)


def _bytes(value: object) -> str | None:
    return format_size(value) if isinstance(value, int) else None


def _listed(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def explanations(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """Explain each kind of test by the run's first example of it, and each text."""
    yield "Tests", "; ".join(_tests(results))
    sources = dict.fromkeys(each.source for each in results if each.source not in PROMPTS)
    if sources:
        yield "Text", "; ".join(f"{source} is {_text(source)}" for source in sources)


def _tests(results: Sequence[Result]) -> Iterator[str]:
    counted = [each for each in results if each.source not in PROMPTS]
    if count := next((each.n_prompt for each in counted if each.n_prompt), 0):
        yield f"pp{count} reads a prompt of {count:,} tokens"
    if count := next((each.n_gen for each in counted if each.n_gen), 0):
        yield f"tg{count} writes {count:,} tokens of output"
    if count := next((each.n_depth for each in counted if each.n_depth), 0):
        yield f"d{count} starts with {count:,} tokens already in the context"
    if chat := next((each for each in results if each.source in PROMPTS), None):
        yield f"{chat.workload.label} answers a fixed chat message in up to {chat.n_gen:,} tokens"
    if any(each.source == RECALL for each in results):
        yield "recall asks for facts that are hidden in a long text"


def _text(source: str) -> str:
    if source.startswith("ids-"):
        return "a file of token ids, named by its digest"
    if source == RECALL:
        return "generated text with the facts in it"
    if source == corpus.NAME:
        return "generated reports, code and lists, the same on every machine"
    return "a text of another version of tightfit"

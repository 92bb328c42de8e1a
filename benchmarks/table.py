"""The speed benchmark's results, as Markdown tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

Journal = dict[str, list]  # by step, and then by repetition

_TIMES = "\N{MULTIPLICATION SIGN}"
_STRAY_BYTES = 100e6
_BANDWIDTH_AIM, _ESTIMATE_ERROR = 0.7, 0.3


@dataclass(frozen=True)
class Row:
    has: str
    measure: str
    arm: str
    request: str
    against: str
    targets: tuple[float, float] | None = None  # with AVX2, and with VNNI
    peer: str = ""

    def target(self, level: str) -> float:
        return self.targets["vnni" in level] if self.targets else 0


_FILLED, _ALL = "6 GiB, 100,000 filled", "All it needs"
_ENGINE, _PEER = "6 GiB, engine", "large, peer"
ROWS = (
    Row(_FILLED, "decode", "filled", "decode", "filled, engine", (3.5, 4.5)),
    Row(_FILLED, "prompt of 64", "filled", "prompt 64", "filled, engine", (5, 7)),
    Row("6 GiB", "decode", "6 GiB", "decode", _ENGINE, (1.0, 1.1), _PEER),
    Row("6 GiB", "prompt of 512", "6 GiB", "prompt 512", _ENGINE, (1.3, 2), _PEER),
    Row("6 GiB", "prompt of 2,048", "6 GiB", "prompt 2048", _ENGINE, (1.3, 2)),
    Row(_ALL, "decode", "in RAM", "decode", _ENGINE, (1.25, 1.3), _PEER),
    Row(_ALL, "prompt of 512", "in RAM", "prompt 512", _ENGINE, None, _PEER),
    Row(_ALL, "decode, dense 27B", "dense", "decode", "dense, engine", (1.25, 1.3), "dense, peer"),
    Row(_ALL, "experts alone, 1 token", "experts", "1", "", (1.4, 1.4)),
    Row(_ALL, "experts alone, 4 tokens", "experts", "4", "", (1.4, 1.4)),
    Row("6 GiB", "decode, Unsloth's mix", "mix", "decode", "mix, engine"),
    Row("6 GiB", "prompt of 512, Unsloth's mix", "mix", "prompt 512", "mix, engine"),
    Row(_ALL, "decode, Granite", "Granite", "decode", "Granite, engine", None, "Granite, peer"),
    Row(
        _ALL,
        "prompt of 512, Granite",
        "Granite",
        "prompt 512",
        "Granite, engine",
        peer="Granite, peer",
    ),
    Row("Half of the experts", "decode, Granite", "half of Granite", "decode", "Granite, engine"),
    Row("6 GiB", "decode, against stock on mmap", "6 GiB", "decode", "6 GiB, stock"),
)
# Paging must not change a token.
_ALIKE = (("6 GiB", "in RAM"), ("half of Granite", "Granite"))


def speeds(journal: Journal, step: str, request: str) -> list[float]:
    figure = "decode_tps" if request == "decode" else "prefill_tps"
    return [run[request][figure] for run in journal[step]]


def sides(journal: Journal, row: Row, level: str) -> tuple[list[float], list[float]]:
    """Our figures, and those that they are compared with."""
    step = f"{row.arm}, {level}"
    if row.arm == "experts":  # both run in one process
        ours, theirs = (
            [run[f"{side} {row.request}"] for run in journal[step]]
            for side in ("tightfit", "engine")
        )
        return ours, theirs
    return speeds(journal, step, row.request), speeds(journal, row.against, row.request)


def spread(values: list[float]) -> str:
    digits = 2 if median(values) < 10 else 1 if median(values) < 100 else 0
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(
        median(values), min(values), max(values), d=digits
    )


def print_table(header: tuple[str, ...], lines: list[tuple[str, ...]]) -> None:
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")


def print_speeds(journal: Journal, levels: list[str]) -> bool:
    lines, all_met = [], True
    for row in ROWS:
        cells = []
        for level in levels:
            ours, theirs = sides(journal, row, level)
            ratio = median(ours) / median(theirs)
            met = ratio >= row.target(level)
            all_met &= met
            cells.append(f"{spread(ours)}, **{ratio:.2f}{_TIMES}**{'' if met else ', missed'}")
        target = ", ".join(f"{each}{_TIMES}" for each in row.targets or ())
        peer = (
            spread([run[row.request] for run in journal[row.peer]]) if row.peer in journal else ""
        )
        lines.append((row.has, row.measure, spread(theirs), *cells, target, peer))
    header = "tightfit has", "Measure", "The engine", *levels, "Targets: AVX2, VNNI", "The peer"
    print_table(header, lines)
    return all_met


def print_bandwidths(journal: Journal, levels: list[str], read: dict[str, float]) -> None:
    memory, lines = median(journal["memory"]), []
    for row in ROWS:
        if row.request == "decode" and row.against.endswith("engine"):
            steps = row.against, *(f"{row.arm}, {level}" for level in levels)
            shares = (read[row.arm] * median(speeds(journal, s, "decode")) / memory for s in steps)
            size = f"{read[row.arm] / 1e6:,.0f}"
            lines.append((row.has, row.measure, size, *(f"{share:.0%}" for share in shares)))
    print(
        f"The cores read memory at {spread([each / 1e9 for each in journal['memory']])} GB/s.",
        f"Decoding reaches these shares of that, and the aim is {_BANDWIDTH_AIM:.0%}.\n",
    )
    print_table(("tightfit has", "Measure", "MB for a token", "The engine", *levels), lines)


def profile(journal: Journal, step: str) -> tuple[str, ...]:
    """Where a decoded token's time and reads go."""
    runs = [run["decode"] for run in journal[step]]

    def counted(name: str) -> float:
        return median(run["pager"][name] for run in runs)

    token = median(1 / run["decode_tps"] for run in runs)
    waiting, experts = counted("seconds_waited"), counted("seconds_in_experts")
    times = (f"{1000 * each:.0f}" for each in (waiting, experts, token - waiting - experts))
    hit_rate = counted("hits") / (counted("hits") + counted("misses"))
    read = median(run["bytes_per_token"] for run in runs)
    return step, f"{hit_rate:.0%}", f"{read / 1e6:,.0f}", *times


def print_estimates(journal: Journal, level: str) -> bool:
    all_met = True
    for name, arm in (("at_start", "6 GiB"), ("at_full_context", "filled")):
        estimate = median(plan[name] for plan in journal["plan"])
        measured = median(speeds(journal, f"{arm}, {level}", "decode"))
        error = estimate / measured - 1
        all_met &= abs(error) <= _ESTIMATE_ERROR
        print(f"`plan` estimates {estimate:.2f} tokens/s `{name}`, which is {error:+.0%} off.")
    return all_met


def faults(journal: Journal, levels: list[str]) -> Iterator[str]:
    for level in levels:
        for arms in _ALIKE:
            runs = [run["decode"] for arm in arms for run in journal[f"{arm}, {level}"]]
            if any(run["tokens"] != runs[0]["tokens"] for run in runs):
                yield f"The tokens differ among {' and '.join(map(repr, arms))} with {level}."
    for step, runs in journal.items():
        if step.endswith("engine") or step.startswith("in RAM"):
            timed = [each for run in runs for name, each in run.items() if name != "first"]
            if (read := max(each["bytes_read"] for each in timed)) > _STRAY_BYTES:
                yield f"{step!r} was not all in RAM: it read {read / 1e6:,.0f} MB in one request."


def print_tables(journal: Journal, levels: list[str], read: dict[str, float]) -> bool:
    """Returns whether every target was met. `read` has the bytes that a token reads, by arm."""
    met, best = print_speeds(journal, levels), levels[-1]
    print_bandwidths(journal, levels, read)
    print_table(
        ("A token in", "Hit rate", "MB from disk", "Waiting, ms", "Experts, ms", "The rest, ms"),
        [profile(journal, f"{arm}, {best}") for arm in ("filled", "6 GiB", "half of Granite")],
    )
    print(f"The disk reads {median(journal['disk']) / 1e9:.1f} GB/s, in 4 MiB reads.")
    for step in (f"6 GiB, {best}", "6 GiB, stock"):
        seconds = [run["first"]["first_token_seconds"] for run in journal[step]]
        print(f"From launch to the first token, {step!r} takes {spread(seconds)} s.")
    met &= print_estimates(journal, best)
    found = list(faults(journal, levels))
    print(*found or ["Paged and resident arms generated the same tokens."], sep="\n")
    return met and not found

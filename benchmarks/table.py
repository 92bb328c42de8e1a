"""The speed benchmark's results, as Markdown tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median, quantiles

from arms import GENERATED_BY_STOCK
from harness import Result

Results = dict[str, list[dict[str, Result]]]  # by arm, then by repetition, then by request

# Arms with the same kernels and KV type, which must therefore generate the same tokens.
_ALIKE = (
    ("in RAM", "6 GiB", "stock 6 GiB", "long prompt", "hot set", "no hot set"),
    ("gateway", "repacked"),
    ("100k", "stock 100k"),
    ("4 GiB", "stock 4 GiB"),
    ("filled", "filled in RAM"),
    ("Granite", "stock Granite", "Granite in RAM"),
    ("Granite gateway", "Granite repacked"),
)
_STRAY_BYTES = 100e6


@dataclass(frozen=True)
class Row:
    memory: str
    measure: str
    ours: list[float]
    against: str
    theirs: list[float]
    least: float | None = None
    most: float | None = None
    or_within_spread: bool = False

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.theirs)

    @property
    def met(self) -> bool:
        overlap = self.or_within_spread and median(self.ours) >= min(self.theirs)
        return overlap or (self.least or 0) <= self.ratio <= (self.most or float("inf"))

    @property
    def cells(self) -> tuple[str, ...]:
        bound = f"≥ {self.least}" if self.least else f"≤ {self.most:.2g}" if self.most else ""
        target = bound if self.met else f"{bound}, **missed**"
        sides = spread(self.ours), self.against, spread(self.theirs)
        return self.memory, self.measure, *sides, f"{self.ratio:.2f}", target


def spread(values: list[float]) -> str:
    digits = 2 if median(values) < 10 else 1 if median(values) < 100 else 0
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(
        median(values), min(values), max(values), d=digits
    )


def rows(results: Results, depth: int) -> Iterator[Row]:
    def of(arm: str, request: str, figure: Callable[[Result], float]) -> list[float]:
        return [
            figure(r) for run in results[arm] for key, r in run.items() if key.startswith(request)
        ]

    def decode(arm: str, request: str = "decode") -> list[float]:
        return of(arm, request, lambda result: result.decode_tps)

    def prefill(arm: str, tokens: int) -> list[float]:
        return of(arm, f"prefill {tokens}", lambda result: result.prefill_tps)

    def first_token(arm: str, request: str = "first") -> list[float]:
        return of(arm, request, lambda result: result.first_token_seconds)

    def against_stock(memory: str, arm: str, least: float | None) -> Row:
        steps = GENERATED_BY_STOCK - 1
        ours, theirs = (
            of(each, "decode", lambda result: steps / sum(result.gaps[:steps]))
            for each in (arm, f"stock {arm}")
        )
        return Row(memory, f"decode, first {GENERATED_BY_STOCK}", ours, "stock", theirs, least)

    six, long = "6 GiB", "6 GiB, 100k allocated"
    yield Row(six, "decode", decode(six), "in RAM", decode("in RAM"), 0.85)
    yield Row(six, "decode", decode(six), "in RAM, repacked", decode("repacked"))
    yield against_stock(six, six, 5)
    yield Row(long, "decode", decode("100k"), "in RAM", decode("in RAM"), 0.65)
    yield against_stock(long, "100k", 4.5)
    yield against_stock("4 GiB", "4 GiB", 4.5)
    ours = prefill("long prompt", 2048)
    yield Row(six, "prefill of 2,048", ours, "in RAM", prefill("in RAM", 2048), 0.9)
    yield Row(
        six, "prefill of 512", prefill(six, 512), "in RAM, repacked", prefill("repacked", 512)
    )
    yield Row(six, "prefill of 512", prefill(six, 512), "stock", prefill("stock 6 GiB", 512), 0.8)
    launch = "launch to first token, s"
    yield Row(six, launch, first_token(six), "stock", first_token("stock 6 GiB"), most=1 / 3)
    saved = "6 GiB, saved hot set"
    yield Row(
        saved, launch, first_token("hot set", "new"), "without", first_token("no hot set", "new")
    )
    yield Row(
        saved, "first decode", decode("hot set", "new"), "without", decode("no hot set", "new")
    )
    worst = of(six, "decode", lambda r: 1000 * quantiles(r.gaps, n=100, method="inclusive")[-1])
    usual = of(six, "decode", lambda result: 1000 * median(result.gaps))
    yield Row(six, "99th-percentile gap, ms", worst, "its median", usual, most=2.5)
    for memory, model in (("Enough", ""), ("Granite, enough", "Granite ")):
        sides = decode(f"{model}gateway"), "the bare engine", decode(f"{model}repacked")
        yield Row(memory, "decode through the gateway", *sides, 0.97, or_within_spread=True)
    deep = decode("filled", "filled"), "in RAM", decode("filled in RAM", "filled")
    yield Row(six, f"decode after {depth:,}", *deep)
    half = "Granite, half its experts"
    yield Row(half, "decode", decode("Granite"), "in RAM", decode("Granite in RAM"))
    yield against_stock(half, "Granite", None)


def profile(results: Results, arm: str) -> tuple[str, ...]:
    """Where a decoded token's time and reads go."""
    runs = [run["decode"] for run in results[arm]]
    stock = [run["decode"].bytes_per_token for run in results[f"stock {arm}"]]

    def counted(name: str) -> float:
        return median(run.pager[name] for run in runs)

    token = median(1 / run.decode_tps for run in runs)
    waiting, experts = counted("seconds_waited"), counted("seconds_in_experts")
    times = (f"{1000 * each:.0f}" for each in (waiting, experts, token - waiting - experts))
    hit_rate = counted("hits") / (counted("hits") + counted("misses"))
    read = median(run.bytes_per_token for run in runs), median(stock)
    return arm, f"{hit_rate:.0%}", *(f"{each / 1e6:,.0f}" for each in read), *times


def differing_tokens(results: Results) -> Iterator[str]:
    for arms in _ALIKE:
        answers: dict[str, list[list[int]]] = {}
        for run in (run for arm in arms for run in results[arm]):
            for request, result in run.items():
                answers.setdefault(request, []).append(result.tokens)
        for request, tokens in answers.items():
            longest = max(tokens, key=len)
            if any(each != longest[: len(each)] for each in tokens):
                yield f"The tokens of {request!r} differ among {', '.join(arms)}."


def unfair_arms(results: Results) -> Iterator[str]:
    """Those that were not what their name says."""
    for arm in ("in RAM", "filled in RAM", "Granite in RAM", "repacked", "gateway"):
        timed = (r for run in results[arm] for key, r in run.items() if not key.startswith("first"))
        read = max(result.bytes_read for result in timed)
        if read > _STRAY_BYTES:
            yield f"{arm!r} was not all in RAM: it read {read / 1e6:,.0f} MB in one request."
    for arm in (arm for arm in results if arm.startswith("stock")):
        if not all(run["decode"].bytes_per_token > 1e6 for run in results[arm]):
            yield f"{arm!r} had room for all that it used."


def print_table(header: tuple[str, ...], lines: list[tuple[str, ...]]) -> None:
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")


def print_tables(results: Results, depth: int) -> bool:
    """Whether every target was met, with the same tokens."""
    table = list(rows(results, depth))
    header = "Memory available", "Measure", "tightfit", "Against", "Its figure", "Ratio", "Target"
    print_table(header, [row.cells for row in table])
    reads, times = ("MB read", "MB read by stock"), ("Waiting, ms", "Experts, ms", "The rest, ms")
    paged = "6 GiB", "100k", "4 GiB", "Granite"
    print_table(
        ("A token in", "Hit rate", *reads, *times), [profile(results, arm) for arm in paged]
    )
    faults = [*differing_tokens(results), *unfair_arms(results)]
    print(*faults or ["The arms generated the same tokens."], sep="\n")
    return all(row.met for row in table) and not faults

"""What is measured. Two figures can be compared only if their workloads are equal."""

from collections.abc import Sequence
from dataclasses import dataclass

from tightfit.errors import BadInput
from tightfit.measure import corpus

SUITES = ("short", "long", "recall")
RECALL = "recall-1"
# Drafts are accepted far more often in code than in prose. A changed prompt needs a new name.
PROMPTS = {
    "chinese": "写一篇长一点的散文，讲一个山村小站从清晨到深夜的一天，多写人物和声音。",  # noqa: RUF001
    "code": "Write a Python class for a cache with a size limit and expiry times, and its tests.",
    "list": "Give a numbered checklist of forty steps for moving a small office to another city.",
}
_SHORT_ANSWER = 256
_LONG_RUN = (96_000, 2048)
_ROOM_TO_ASK = 512  # for the template, a question and its answer


@dataclass(frozen=True)
class Workload:
    """A recall check's depth is the length of its text; 0 there stands for the whole context."""

    n_prompt: int
    n_gen: int
    n_depth: int = 0
    source: str = corpus.NAME  # or "ids-" and a digest, a key of PROMPTS, or RECALL

    @property
    def label(self) -> str:
        if self.source in PROMPTS:
            return f"{self.source} prompt"
        counts = (("pp", self.n_prompt), ("tg", self.n_gen))
        name = "+".join(f"{kind}{count}" for kind, count in counts if count) or "recall"
        return name + (f" @ d{self.n_depth}" if self.n_depth else "")

    @property
    def context_needed(self) -> int:
        asks = self.source in (RECALL, *PROMPTS)
        return self.n_depth + self.n_prompt + self.n_gen + (_ROOM_TO_ASK if asks else 2)


def recall_within(context: int) -> Workload:
    return Workload(0, 0, max(context - _ROOM_TO_ASK, context // 4), RECALL)


def choose_workloads(
    prompts: Sequence[int] | None = None,
    generations: Sequence[int] | None = None,
    pairs: Sequence[tuple[int, int]] = (),
    depths: Sequence[int] = (0,),
    suites: Sequence[str] = (),
    source: str = corpus.NAME,
) -> list[Workload]:
    """As llama-bench does, pp512 and tg128 run unless they are set to 0, or a suite is named."""
    sizes = [(n, 0) for n in (prompts if prompts is not None else [] if suites else [512])]
    sizes += [(0, n) for n in (generations if generations is not None else [] if suites else [128])]
    sizes += pairs or ([_LONG_RUN] if "long" in suites else [])
    chosen = [Workload(*size, depth, source) for depth in depths for size in sizes if any(size)]
    if "short" in suites:
        chosen += [Workload(0, _SHORT_ANSWER, 0, name) for name in PROMPTS]
    if "recall" in suites:
        chosen += [Workload(0, 0, depth, RECALL) for depth in depths]
    if not chosen:
        raise BadInput(
            "There is nothing to measure. Give -p, -n or -pg a count, or name a --suite."
        )
    return list(dict.fromkeys(chosen))

"""Hide facts in a long text and ask for them: a context that fills is not yet one that works."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tightfit.measure.runner import WorkloadRunner
from tightfit.measure.sample import Sample

# How far into the text, whose safe, and its code.
_FACTS = (
    (0.05, "Lisbon", "739104"),
    (0.25, "Nairobi", "582617"),
    (0.5, "Osaka", "904352"),
    (0.75, "Quito", "316895"),
    (0.95, "Tallinn", "467238"),
)
_SEED = 1000
_ANSWER_TOKENS = 64
_WITHOUT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@dataclass(frozen=True)
class Recalled:
    position: float
    found: bool


def check_recall(runner: WorkloadRunner, tokens: int) -> Iterator[tuple[Recalled, Sample]]:
    """One question at a time, after the same text, which a prompt cache then reads only once."""
    text = hide_facts(runner.text(tokens, _SEED))
    quick = _WITHOUT_THINKING if runner.target.takes_tokens else {"reasoning_effort": "none"}
    for position, city, code in _FACTS:
        question = f"\n\nAccording to the text above, what is the code of the safe in {city}?"
        sample, answer = runner.target.chat(text + question, _ANSWER_TOKENS, temperature=0, **quick)
        yield Recalled(position, names_only(answer, code)), sample


def hide_facts(text: str) -> str:
    sections = text.split("\n\n")
    for position, city, code in reversed(_FACTS):
        place = round(position * text.count("\n\n"))
        sections.insert(place, f"The code of the safe in {city} is {code}.")
    return "\n\n".join(sections)


def names_only(answer: str, code: str) -> bool:
    """Listing every code does not count."""
    digits = re.sub(r"(?<=\d)[ ,-](?=\d)", "", answer)
    return [each for _, _, each in _FACTS if each in digits] == [code]

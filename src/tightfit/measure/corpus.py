"""Text of any length that is the same on every machine: reports, code and lists.

Results name it by `NAME`, so any change to what it writes needs a new name.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import count

NAME = "corpus-1"

_WORDS = {
    "who": "the harbour master|a night nurse|the surveyor|an apprentice|the archivist|a beekeeper"
    "|the signalman|our accountant|the geologist|a translator|the foreman|a ferry pilot|the baker"
    "|an auditor|the gardener|a locksmith|the curator|a vet|the electrician|a cartographer",
    "did": "inspected|repaired|weighed|photographed|replaced|catalogued|questioned|moved|tested"
    "|insured|sketched|dismantled|borrowed|cleaned|measured|ordered|sealed|described|sold|labelled",
    "kind": "rusted|narrow|spare|flooded|northern|costly|brittle|unused|wooden|frozen|oldest|noisy"
    "|temporary|cracked|heavy|painted|hollow|damp|second|missing|copper|rented|steep|quiet",
    "thing": "pump|ledger|bridge|kiln|antenna|boiler|orchard|turbine|cellar|crane|valve|archive"
    "|culvert|loom|battery|greenhouse|jetty|compass|furnace|tunnel|lantern|silo|cable|engine|gate",
    "where": "behind the station|on the upper floor|beside the canal|at the quarry|in the old mill"
    "|near the border|under the viaduct|across the valley|in the east wing|along the coast road",
    "when": "before dawn|after the storm|in early March|during the strike|on the third day|at noon"
    "|late in the season|the following winter|within the hour|once the tide had turned",
    "why": "the readings had drifted|nobody trusted the drawings|the lease was about to end"
    "|prices had doubled|the river was rising|two parts were out of stock|the council insisted"
    "|a letter had gone astray|the first attempt had failed|there was no other way in",
    "measure": "weight|depth|price|length|pressure|age|load|margin|height|delay|volume|count",
    "action": "load|merge|check|split|scale|sort|round|store|parse|trim|rank|total",
}
_CHOICES = {name: words.split("|") for name, words in _WORDS.items()}
_SENTENCES = (
    "{who} {did} the {kind} {thing} {where}, because {why}.",
    "{when}, {who} found that the {measure} of the {thing} had changed by {number} per cent.",
    "although {why}, the {thing} was {did} {when}.",
    "was the {kind} {thing} ever {did}? Only {who} could say.",
    "it took {number} days, and {who} wrote {when} that {why}.",
    "the {thing} {where} is {kind}; its {measure} matters less than people think.",
    "if {why}, {who} would have {did} it {when}.",
    "records kept {where} give a {measure} of {number} for each {thing}.",
)
_CODE = (
    "    {measure} = {action}_{thing}(item, limit={number})",
    "    if item.{measure} > {number}:\n        return {action}(item.{thing})",
    "    for part in item.{thing}s:\n        part.{measure} += {number}  # {why}",
    '    log.info("{did} %s", item.{thing})',
)


class _Writer:
    def __init__(self, seed: int) -> None:
        # Of the generator's methods, only random() is promised to stay as it is.
        self._random = random.Random(seed).random

    def __getitem__(self, slot: str) -> str:
        return str(2 + self._below(97)) if slot == "number" else self._pick(_CHOICES[slot])

    def section(self) -> str:
        return (self._prose, self._prose, self._code, self._list)[self._below(4)]() + "\n\n"

    def _prose(self) -> str:
        return " ".join(line[0].upper() + line[1:] for line in self._lines(_SENTENCES))

    def _code(self) -> str:
        head = "def {action}_{kind}_{thing}(item):".format_map(self)
        return "\n".join(["```python", head, *self._lines(_CODE), "```"])

    def _list(self) -> str:
        return "\n".join(self._lines(["- {thing} ({kind}): {did} {when}, {measure} {number}"]))

    def _lines(self, patterns: Sequence[str]) -> list[str]:
        return [self._pick(patterns).format_map(self) for _ in range(3 + self._below(4))]

    def _pick(self, choices: Sequence[str]) -> str:
        return choices[self._below(len(choices))]

    def _below(self, limit: int) -> int:
        return int(self._random() * limit)


def sections(seed: int) -> Iterator[str]:
    writer = _Writer(seed)
    return (writer.section() for _ in count())


def text(characters: int, seed: int) -> str:
    written, length, source = [], 0, sections(seed)
    while length < characters:
        written.append(section := next(source))
        length += len(section)
    return "".join(written)[:characters]

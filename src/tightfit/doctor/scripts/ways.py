"""The ways through a script: its plain start, each choice of its menus, and each condition."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tightfit.doctor.scripts.commands import invocations
from tightfit.doctor.scripts.conditions import OTHER, Answers, Question
from tightfit.doctor.scripts.invocation import UNKNOWN, Invocation, Variant
from tightfit.doctor.scripts.scanner import Scanner

_ALLOWANCE = 1_500_000  # characters that all readings of a script may add up to
_MOST_READINGS, _MOST_VARIANTS = 400, 32
_Given = Mapping[Hashable, str]


@dataclass(frozen=True)
class _Reading:
    given: _Given
    commands: list[Invocation]
    answers: Answers

    @property
    def open_questions(self) -> list[tuple[Hashable, Question]]:
        return [pair for pair in self.answers.asked.items() if pair[0] not in self.given]

    @property
    def result(self) -> Hashable:
        return tuple(map(_identity, self.commands)) or frozenset(self.answers.asked)

    @property
    def words(self) -> list[str]:
        return [word for command in self.commands for word in command.words if word]

    @property
    def unknowns(self) -> int:
        return sum(UNKNOWN in word for word in self.words)


class _Way(NamedTuple):
    reading: _Reading
    choice: str | None
    by_default: bool


def every_command(reader: Callable[[Answers], Scanner], size: int) -> list[Invocation]:
    """Return a script's commands. `reader` starts a new reading of its `size` characters."""
    ways = _Ways(reader, size)
    plain = ways.read({})
    reached = [
        replace(each, choice=choice, by_default=by_default and each in reading.commands)
        for reading, choice, by_default in ways.entries(plain, (), by_default=True)
        for each in ways.with_variants(reading)
    ]
    lines = {each.line for each in reached}
    if plain.answers.skipped:  # what no way reaches is read from top to bottom
        unreached = invocations(reader(Answers()).statements())
        reached += [each for each in unreached if each.line not in lines]
    distinct: dict[Hashable, Invocation] = {}
    for each in reached:
        distinct.setdefault(_identity(each), each)
    return [
        replace(each, untried=ways.cut_short, choice=each.choice if len(distinct) > 1 else None)
        for each in distinct.values()
    ]


class _Ways:
    def __init__(self, reader: Callable[[Answers], Scanner], size: int) -> None:
        self._reader, self._size, self._left = reader, size, _ALLOWANCE
        self._readings: dict[Hashable, _Reading] = {}
        self._menus: set[Hashable] = set()
        self._followed: set[Hashable] = set()
        self.cut_short = False

    def read(self, given: _Given) -> _Reading:
        if (key := frozenset(given.items())) not in self._readings:
            scanner = self._reader(Answers(given))
            commands = list(invocations(scanner.statements()))
            self._readings[key] = _Reading(given, commands, scanner.answers)
            self._left -= self._size + scanner.answers.reread
            self.cut_short |= not scanner.may_reread()
        return self._readings[key]

    def entries(self, base: _Reading, chosen: tuple[str, ...], by_default: bool) -> list[_Way]:
        """Follow the menus from a reading on, and past the guards that end the script."""
        if (given := frozenset(base.given.items())) in self._followed:
            return []
        self._followed.add(given)
        for key, question in base.open_questions:
            if question.options and (menu := self._menu(base, key, question)):
                # Menus that follow each other are varied one at a time.
                is_new = key not in self._menus
                found: list[_Way] = []
                self._menus.add(key)
                for label, way in menu.items():
                    is_plain = by_default and not question.guessed and way.result == base.result
                    if is_new or not found:
                        found += self.entries(way, (*chosen, label), is_plain)
                return found
        if base.commands:
            return [_Way(base, ",".join(chosen) or None, by_default)]
        for key, _ in reversed(base.open_questions):
            for way in self._answered(base, key).values():
                if found := self.entries(way, chosen, by_default):
                    return found
        return []

    def _answered(self, base: _Reading, key: Hashable) -> dict[str, _Reading]:
        """Return the first answer for each result that is, or may lead to, a command."""
        if not self._can_go_on():
            return {}
        other = self.read({**base.given, key: OTHER})
        asked = (each.answers.asked[key] for each in (base, other) if key in each.answers.asked)
        ways: dict[Hashable, tuple[str, _Reading]] = {}
        for answer in dict.fromkeys([*(x for each in asked for x in each.options), OTHER]):
            if answer == OTHER or self._can_go_on():
                way = self.read({**base.given, key: answer})
                goes_on = way.answers.asked.keys() - base.answers.asked.keys()
                if way.commands or goes_on:
                    ways.setdefault(way.result if way.commands else answer, (answer, way))
        return dict(ways.values())

    def _menu(self, base: _Reading, key: Hashable, question: Question) -> dict[str, _Reading]:
        """Return its entries, the default first. A switch that is only on or off has none."""
        ways = self._answered(base, key)
        other = ways.pop(OTHER, None)
        if len(ways) < (1 if question.prompted and other else 2):
            return {}
        if other and other.commands:
            # An answer that the script does not expect leaves gaps in its command.
            is_default = not question.guessed and other.result == base.result
            is_whole = other.unknowns <= max(way.unknowns for way in ways.values()) and (
                is_default
                or len(ways) == 1
                or len(other.words) >= min(len(x.words) for x in ways.values())
            )
            if is_whole:
                ways["default" if is_default else "other"] = other
        usual = {
            k: way for k, way in ways.items() if not question.guessed and way.result == base.result
        }
        return usual | ways if len(ways) > 1 else {}

    def with_variants(self, base: _Reading) -> Iterator[Invocation]:
        variants: list[dict[Hashable, Variant]] = [{} for _ in base.commands]
        places = _places(base.commands)
        further: list[Invocation] = []
        waiting = [(base, *pair) for pair in base.open_questions]
        for origin, key, question in waiting:  # which grows by the conditions within conditions
            for way in self._answered(origin, key).values():
                nested = [
                    pair for pair in way.open_questions if pair[0] not in origin.answers.asked
                ]
                waiting += [(way, *pair) for pair in nested]
                for place, command in zip(_places(way.commands), way.commands, strict=True):
                    if place not in places:
                        further += [command] * all(x.line != command.line for x in further)
                    elif command != base.commands[index := places.index(place)]:
                        guessed = question.guessed and origin is base
                        variant = Variant(question.line, guessed, command)
                        variants[index].setdefault(_identity(command), variant)
        for command, own in zip(base.commands, variants, strict=True):
            self.cut_short |= len(own) > _MOST_VARIANTS
            yield replace(command, variants=tuple(own.values())[:_MOST_VARIANTS])
        yield from further

    def _can_go_on(self) -> bool:
        can = self._left > 0 and len(self._readings) < _MOST_READINGS
        self.cut_short |= not can
        return can


def _identity(command: Invocation) -> Hashable:
    environment = frozenset(command.environment.items())
    return command.line, command.program, command.words, environment, command.memory_cap


def _places(commands: list[Invocation]) -> list[tuple[int, int]]:
    """A function or a loop runs one line several times."""
    counts: dict[int, int] = {}
    places = []
    for command in commands:
        counts[command.line] = counts.get(command.line, 0) + 1
        places.append((command.line, counts[command.line]))
    return places

"""The shared flags as `bench` takes them: each with a list of values."""

from collections.abc import Callable, Iterator
from typing import Any

import click

from tightfit import parsers
from tightfit.cli.options import Parsed, shared_options
from tightfit.knob import Passed
from tightfit.measure.sweep import combinations, sweep_of
from tightfit.settings import KNOBS

_TEXTS = ("FILE", "TEXT", "LIST", "MODEL", "NAME", "NAME,NAME")
# Their values have commas of their own, or are not the engine's business.
_SINGLE = (
    "rpc",
    "port",
    "mix",
    *(name for name, knob in KNOBS.items() if knob.repeats or knob.metavar in _TEXTS),
)
# It sets the length of its answers itself, and sends its requests past the gateway.
_UNUSED = ("max_tokens", *(name for name in KNOBS if KNOBS[name].passed is Passed.BY_REQUEST))
_NOT_TAKEN = (*_UNUSED, "host", "port")
_SWITCHES = [name for name, knob in KNOBS.items() if not (knob.parse or name in _UNUSED)]


def sweep_options(command: click.Command) -> click.Command:
    command.params = [click.Argument(["model"], required=False), *command.params, *_options()]
    return command


def _options() -> Iterator[click.Option]:
    for option in shared_options():
        if option.name in _SWITCHES:
            yield from _switch(str(option.name))
        elif option.name not in _NOT_TAKEN:
            if isinstance(option.type, Parsed) and option.name not in _SINGLE:
                option.type = Parsed(sweep_of(_spelled(option.type.parse)), option.type.name)
            yield option


def _switch(name: str) -> Iterator[click.Option]:
    """`--repack` and `--no-repack` as anywhere, and `--repack 0,1` as in llama-bench."""
    knob = KNOBS[name]
    for key, flags, means in ((name, knob.flags, True), (f"no_{name}", knob.off_flags, False)):
        if not flags:
            continue

        def parse(text: str, means: bool = means) -> bool:
            return (parsers.one_of("0", "1")(text) == "1") == means

        yield click.Option(
            [key, *flags],
            type=Parsed(sweep_of(_spelled(parse)), "0,1"),
            help=knob.help,
            hidden=not means,
        )


def _spelled(parse: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    return lambda text: (text, parse(text))


def with_switch_values(words: list[str]) -> list[str]:
    """A switch without a list after it means 1."""
    flags = {flag for name in _SWITCHES for flag in (*KNOBS[name].flags, *KNOBS[name].off_flags)}
    return [
        f"{word}=1" if word in flags and after.strip("01,") else word
        for word, after in zip(words, [*words[1:], "-"], strict=False)
    ]


def sweep(values: dict[str, Any]) -> list[tuple[dict[str, str], dict[str, Any]]]:
    """For each combination: the flags that vary, and all values as the other commands get them."""
    flags = {option.name: option.opts[0] for option in _options()}
    lists = {name: x for name, x in values.items() if name in flags and isinstance(x, list)}
    variants = []
    for chosen in combinations(lists):
        single = (
            values | {name: value for name, (_, value) in chosen.items()} | dict.fromkeys(_UNUSED)
        )
        for name in _SWITCHES:
            if (negated := single.pop(f"no_{name}", None)) is not None:
                single[name] = negated
        varied = {flags[name]: text for name, (text, _) in chosen.items() if len(lists[name]) > 1}
        variants.append((varied, single))
    return variants

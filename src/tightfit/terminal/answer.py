"""A streamed answer: its text on stdout, and the thinking and the speed on stderr."""

import json
import re
import sys
from contextlib import closing

import click

from tightfit.terminal.chat import Chat

# A model's text must not be able to drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_answer(chat: Chat, prompt: str) -> None:
    thinking, last = False, "\n"
    try:
        with closing(chat.ask(prompt)) as pieces:
            for piece in pieces:
                if piece.thinking != thinking:
                    _end_line(last, thinking)
                thinking, last = piece.thinking, piece.text
                _write(piece.text, thinking)
    finally:
        _end_line(last, thinking)
    if chat.finish_reason == "length":
        cause = (
            "the context is full; a larger --context holds more"
            if chat.is_full
            else "it reached -n"
        )
        click.echo(f"The answer was cut short: {cause}.", err=True)
    if timings := chat.timings:
        speeds = (
            f"{timings['prompt_n']:,} prompt tokens at {timings['prompt_per_second']:,.1f}/s, "
            f"{timings['predicted_n']:,} generated at {timings['predicted_per_second']:,.1f}/s"
        )
        if reused := timings.get("cache_n"):
            speeds += f", {reused:,} reused"
        click.secho(speeds, err=True, dim=True)


def print_answer_as_json(chat: Chat, prompt: str) -> None:
    pieces = list(chat.ask(prompt))
    answer = {
        "content": "".join(piece.text for piece in pieces if not piece.thinking),
        "reasoning_content": "".join(piece.text for piece in pieces if piece.thinking),
        "finish_reason": chat.finish_reason,
        "timings": chat.timings,
    }
    click.echo(json.dumps(answer))


def _write(text: str, thinking: bool) -> None:
    stream = sys.stderr if thinking else sys.stdout
    if stream.isatty():
        click.secho(_CONTROLS.sub("", text), stream, nl=False, dim=thinking or None)
    else:
        print(text, end="", file=stream, flush=True)


def _end_line(last: str, thinking: bool) -> None:
    if not last.endswith("\n"):
        click.echo(err=thinking)

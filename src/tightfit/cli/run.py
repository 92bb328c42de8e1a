"""`tightfit run`."""

import os
import sys
from contextlib import suppress
from typing import Any

import click

from tightfit.cli.options import Request, model_options
from tightfit.cli.starting import say, start, verbose_option
from tightfit.errors import BadInput, TightfitError
from tightfit.report.answer import print_answer
from tightfit.runtime.chat import Chat


@model_options
@click.command()
@click.argument("prompt", required=False)
@verbose_option
def run(prompt: str | None, verbose: bool, **shared: Any) -> None:
    """Answer PROMPT with MODEL and exit. Without a prompt, chat.

    A PROMPT of `-` is read from standard input.
    """
    request = Request.of(shared)
    if prompt is not None:
        prompt = sys.stdin.read() if prompt == "-" else os.fsencode(prompt).decode(errors="replace")
        if not prompt.strip():
            raise BadInput("The prompt is empty. Give one, or leave it out to chat.")
    with start(request, verbose).engine as engine:
        if prompt is None:
            _converse(Chat(engine))
        else:
            print_answer(Chat(engine), prompt)


def _converse(chat: Chat) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
        say("Ctrl-C stops an answer, /clear forgets the conversation, /exit leaves.")
    while (line := _next_line(interactive)) not in (None, "/exit"):
        if line == "/clear":
            chat.messages.clear()
        elif line:
            try:
                print_answer(chat, line)
            except (KeyboardInterrupt, TightfitError) as stop:
                if not interactive or not chat.engine.alive:
                    raise
                say(str(stop))


def _next_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive and sys.stdout.isatty() else "").strip()
    except EOFError:
        return None

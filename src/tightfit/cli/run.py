"""`tightfit run`."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import Request, model_options
from tightfit.cli.starting import loader_for, offer_better_engine, say, verbose_option
from tightfit.errors import BadInput, TightfitError
from tightfit.terminal.answer import print_answer, print_answer_as_json
from tightfit.terminal.chat import Chat
from tightfit.windows import is_terminal

_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves."


@model_options
@click.command(cls=ModelCommand)
@click.argument("prompt", required=False)
@verbose_option
def run(prompt: str | None, verbose: bool, as_json: bool, **shared: Any) -> None:
    """Answer PROMPT with MODEL and exit. Without a prompt, chat.

    A PROMPT of `-` is read from standard input. With --json each answer is one line, with its
    `content`, `reasoning_content`, `finish_reason` and `timings`.
    """
    # There is only ever one conversation, so nothing would enter a prompt cache.
    request = Request.of(shared | {"prompt_cache": shared["prompt_cache"] or 0})
    show = print_answer_as_json if as_json else print_answer
    if prompt is not None:
        prompt = sys.stdin.read() if prompt == "-" else os.fsencode(prompt).decode(errors="replace")
        if not prompt.strip():
            raise BadInput("The prompt is empty. Give one, or leave it out to chat.")
    loader = loader_for(request.open_chat_model(), request, verbose)
    running = loader.start(offer_better_engine(loader.survey(), loader.goal))
    with running.engine:
        settings = running.plan.settings
        chat = Chat(running.engine, settings.context, settings.max_tokens)
        if prompt is None:
            _converse(chat, show)
        else:
            show(chat, prompt)


def _converse(chat: Chat, show: Callable[[Chat, str], None]) -> None:
    interactive = is_terminal(sys.stdin)
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
        say(_HELP)
    while (line := _next_line(interactive)) not in (None, "/exit"):
        if line == "/clear":
            chat.messages.clear()
        elif line == "/help":
            say(_HELP)
        elif line:
            try:
                show(chat, line)
            except (KeyboardInterrupt, TightfitError) as stop:
                if not interactive or not chat.engine.alive:
                    raise
                say(str(stop))


def _next_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive and sys.stdout.isatty() else "").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        if not interactive:
            raise
        say("\nType /exit to leave.")
        return ""

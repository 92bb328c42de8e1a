"""`tightfit run`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tightfit.cli.conversations import store_options
from tightfit.cli.llama_args import ModelCommand
from tightfit.cli.options import Request, model_options
from tightfit.cli.starting import can_ask, loader_for, offer_better_engine, say, verbose_option
from tightfit.conversations.store import open_store
from tightfit.errors import BadInput
from tightfit.home import expand_user
from tightfit.runtime.loader import Loader
from tightfit.server.access import given_keys
from tightfit.terminal.answer import print_answer, print_answer_as_json
from tightfit.terminal.attachments import Attachments
from tightfit.terminal.chat import Chat, History, LastChat
from tightfit.terminal.connection import Connection, find_server, own_server
from tightfit.terminal.piped import NAME, Pipe
from tightfit.terminal.turns import converse, with_piped_text
from tightfit.text import decode_argument, read_text


@model_options
@click.command(cls=ModelCommand)
@click.argument("prompt", required=False)
@click.option("-p", "--prompt", "flagged_prompt", metavar="TEXT", help="The same as PROMPT.")
@click.option(
    "-f",
    "--file",
    "files",
    metavar="FILE",
    multiple=True,
    help="A text to put before the prompt; `-` is standard input. Repeatable.",
)
@click.option(
    "--image", "images", metavar="FILE", multiple=True, help="An image to show. Repeatable."
)
@click.option(
    "-sys", "--system", "--system-prompt", "system", metavar="TEXT", help="System prompt."
)
@click.option("-sysf", "--system-prompt-file", metavar="FILE", help="The same, from a file.")
@click.option("--continue", "resumes", is_flag=True, help="Go on from the last chat with MODEL.")
@click.option("--no-stdin", is_flag=True, help="Leave standard input alone.")
@click.option("--no-server", is_flag=True, help="Start an engine even if a server has MODEL.")
@store_options
@verbose_option
def run(**values: Any) -> None:
    """Answer PROMPT with MODEL and exit. Without a prompt, chat.

    Piped text and files go before the prompt, and a PROMPT of `-` is read from standard input. A
    running `tightfit serve` that has MODEL is used. With --json each answer is one line, with its
    `content`, `reasoning_content`, `finish_reason` and `timings`.
    """
    request, pipe, attachments = Request.of(values), Pipe(say, values["no_stdin"]), Attachments()
    prompt, system = _prompt(values), _system_prompt(values)
    for name in values["files"]:
        if name in ("-", "/dev/stdin"):  # which would otherwise give a redirected file twice
            attachments.add_text(NAME, pipe.read())
        else:
            attachments.add_file(name)
    for name in values["images"]:
        attachments.add_image(name)
    if prompt == "-":
        prompt = _not_empty(pipe.read())
    loader = loader_for(request.open_chat_model(), request, values["verbose"])
    folder = _open_store(loader, values)
    last = LastChat(folder, loader.model.path, say)
    history = last.read() if values["resumes"] else History()
    history.system = history.system if system is None else system
    prompt, script = with_piped_text(prompt, attachments, pipe, say)

    show = print_answer_as_json if values["as_json"] else print_answer
    with _connect(loader, bool(attachments.images), values) as connection:
        chat = Chat(connection, last, history, attachments)
        if prompt is not None:
            show(chat, prompt)
        elif script is not None:
            converse(chat, script, show, say, forgiving=False)
        else:
            from tightfit.terminal.editor import typed_turns

            if history.messages:
                say(f"Going on from a chat of {len(history.messages)} messages.")
            converse(chat, typed_turns(folder, say), show, say, forgiving=True)
    pipe.check_nothing_came_late()


def _prompt(values: dict[str, Any]) -> str | None:
    prompts = [each for each in (values["prompt"], values["flagged_prompt"]) if each is not None]
    if len(prompts) > 1:
        raise BadInput("There are two prompts. Give PROMPT or -p, and quote one that has spaces.")
    readers = [*prompts, *values["files"]].count("-") + values["no_stdin"]
    if readers > 1:
        raise BadInput("Give only one of the prompt `-`, `-f -` and --no-stdin.")
    return _not_empty(decode_argument(prompts[0], "The prompt")) if prompts else None


def _not_empty(prompt: str) -> str:
    if not prompt.strip():
        raise BadInput("The prompt is empty. Give one, or leave it out to chat.")
    return prompt


def _system_prompt(values: dict[str, Any]) -> str | None:
    text, file = values["system"], values["system_prompt_file"]
    if file and text is not None:
        raise BadInput("There are two system prompts. Give --system or --system-prompt-file.")
    if file:
        return read_text(expand_user(file)).strip()
    return None if text is None else decode_argument(text, "The system prompt")


def _open_store(loader: Loader, values: dict[str, Any]) -> Path | None:
    """Give the loader its store, and return the folder for chats."""
    if values["no_conversations"]:
        if values["resumes"]:
            raise BadInput("--continue needs the saved chat. Leave out --no-conversations.")
        return None
    store = loader.store = open_store(values["folder"], values["quota"], say)
    return store.chat_folder if store else None


def _connect(
    loader: Loader, has_images: bool, values: dict[str, Any]
) -> AbstractContextManager[Connection]:
    keys = given_keys(values["api_key"])
    if values["host"] is not None or values["port"] is not None:
        say("Left out --host and --port: `run` finds this machine's servers by itself.")
    if not values["no_server"] and (found := find_server(loader, keys, has_images, say)):
        return nullcontext(found)
    if has_images and loader.model.projector:  # so that the plan does not give it up
        loader.goal = replace(loader.goal, pinned={"vision": True, **loader.goal.pinned})
    source = click.get_current_context().get_parameter_source
    if loader.store and source("quota") is ParameterSource.DEFAULT:
        loader.store.keep_present_size()
    if can_ask():
        offer_better_engine(loader.survey(), loader.goal)
    return own_server(loader, has_images, say)

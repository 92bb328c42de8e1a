"""A chat's turns and commands, from a person at a terminal or from the lines of a script."""

import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from tightfit.errors import BadInput, TightfitError
from tightfit.parsers import existing
from tightfit.terminal.attachments import Attachments
from tightfit.terminal.chat import Chat
from tightfit.terminal.piped import NAME, Pipe

GREETING = "Type /help for the commands, and /bye to leave."
_HELP = '''\
/bye, /exit     Leave. Ctrl-D does the same.
/clear          Forget the conversation, and keep the system prompt.
/system TEXT    Set the system prompt.
/file PATH      Add a text file to the next message.
/image PATH     Add an image to the next message.
/help           Show this.
Enter sends, and Ctrl-C stops an answer. A paste stays one message. For a new line, press
Alt+Enter, end the line with \\, or put the message between two """.'''
_LEAVING = ("/bye", "/exit", "/quit")
COMMAND = re.compile(r"(/[a-z?]+)(?: +(.*))?", re.S)


def with_piped_text(
    prompt: str | None, attachments: Attachments, pipe: Pipe, say: Callable[[str], None]
) -> tuple[str | None, Iterable[str] | None]:
    """Return the one prompt, or else a script's turns. With neither, a person chats."""
    if pipe.is_keyboard:
        return prompt, None
    if not (prompt or attachments):
        return None, _script(pipe.lines(), say)
    piped = pipe.read_if_meant()
    if prompt and piped.strip():
        attachments.add_text(NAME, piped)
    return prompt or piped.strip("\n"), None


def _script(lines: Iterable[str], say: Callable[[str], None]) -> Iterator[str]:
    """Make each line a turn, which released scripts rely on. A document needs the prompt `-`."""
    count = 0
    for count, line in enumerate(filter(str.strip, lines), 1):
        if count == 2:
            say("Each line of standard input is a turn. With the prompt `-`, all of it is one.")
        yield line
    if not count:
        say("There is no prompt, and no text on standard input.")


def converse(
    chat: Chat,
    turns: Iterable[str],
    show: Callable[[Chat, str], None],
    say: Callable[[str], None],
    forgiving: bool,
) -> None:
    """Answer each turn. With `forgiving`, as for a person, a failure does not end the chat."""
    for turn in turns:
        if turn.strip() in _LEAVING:
            break
        try:
            if turn.strip() and not _obey(chat, turn.strip(), say, forgiving):
                show(chat, turn.rstrip() if "\n" in turn.strip() else turn.strip())
        except (KeyboardInterrupt, TightfitError) as stop:
            if not forgiving:
                raise
            say(str(stop))
            if chat.attachments:
                say("The files that you added wait for the next message. /clear removes them.")
    if chat.attachments:
        say("The files that you added were not sent, since no message followed them.")


def _obey(chat: Chat, turn: str, say: Callable[[str], None], minds_typos: bool) -> bool:
    """Carry out a command. Return False if the turn is none."""
    command = COMMAND.fullmatch(turn)
    match command.groups("") if command else None:
        case ("/help" | "/?", ""):
            say(_HELP)
        case ("/clear", ""):
            chat.clear()
        case ("/system", text) if text:
            chat.history.system = text
        case ("/file", path) if path:
            chat.attachments.add_file(_unquoted(path))
        case ("/image", path) if path:
            chat.require_vision()
            chat.attachments.add_image(_unquoted(path))
        case (word, "") if minds_typos:
            raise BadInput(f"{word} is not a whole command. /help lists them.")
        case _:
            return False
    return True


def _unquoted(path: str) -> str:
    """Undo the quotes or the backslashes that a terminal gives a dropped file."""
    if sys.platform != "win32" and not existing(path):
        with suppress(ValueError):  # not one word
            (word,) = shlex.split(path)
            return word
    return path.strip("'\"")

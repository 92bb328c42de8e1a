"""The chat's line editor: history, new lines, and a paste as one message."""

import select
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from tightfit.terminal.turns import COMMAND, GREETING

_FENCE = '"""'
_TEXT_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.ControlI)
_keys = KeyBindings()


def typed_turns(folder: Path | None, say: Callable[[str], None]) -> Iterator[str]:
    """Yield what the user sends, until Ctrl-D. `folder` keeps it for the up arrow."""
    output = create_output(always_prefer_tty=True)  # standard output may go to a file
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # the terminal's reply would pass for the rest of a paste
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys,
        history=_history(folder),
        output=output,
    )
    say(GREETING)
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            say("Type /bye to leave.")
            continue
        is_fenced = text.startswith(_FENCE) and text.endswith(_FENCE) and text.count(_FENCE) == 2
        yield text[len(_FENCE) : -len(_FENCE)].strip("\n") if is_fenced else text


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_keys.add("tab")
def _tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")  # which would be lost from a paste that is not marked


@_keys.add("enter")
def _send(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    is_command = COMMAND.fullmatch(buffer.text) and "\n" not in buffer.text
    is_open = buffer.text.startswith(_FENCE) and buffer.text.count(_FENCE) == 1
    if is_open or (_is_pasting(event) and not is_command):
        _new_line(event)
    elif buffer.document.text_before_cursor.endswith("\\") and not is_command:
        buffer.delete_before_cursor()
        _new_line(event)
    else:
        buffer.validate_and_handle()


def _is_pasting(event: KeyPressEvent) -> bool:
    """Tell whether more text is already there, as where a terminal does not mark a paste."""
    if waiting := event.key_processor.input_queue:
        return waiting[0].key in _TEXT_KEYS or not isinstance(waiting[0].key, Keys)
    return sys.platform != "win32" and bool(select.select([sys.stdin], [], [], 0)[0])


def _history(folder: Path | None) -> History:
    if folder:
        with suppress(OSError):  # which saving the chat reports
            folder.mkdir(mode=0o700, exist_ok=True)
            (path := folder / "typed.v1.txt").touch()
            return FileHistory(path)
    return InMemoryHistory()

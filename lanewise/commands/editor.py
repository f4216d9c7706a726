"""Where a person types to `chat`: several lines, pasting, completion of commands, and a history."""

import re
from collections.abc import Iterator, Mapping

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.validation import Validator

from lanewise.commands.terminal import note
from lanewise.core.options import cache_folder

_keys = KeyBindings()


@_keys.add("enter", filter=~is_searching)
def _send(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.char_before_cursor == "\\":
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _break_the_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def typed_messages(commands: Mapping[str, str]) -> Iterator[str]:
    """Until Ctrl-D. A lone word that looks like a command, and is none, stays in the editor to be corrected."""
    session = PromptSession[str](
        [("bold ansicyan", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys,
        history=_history(),
        completer=WordCompleter(list(commands), meta_dict=commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        validator=Validator.from_callable(
            lambda text: text.strip() in commands or not re.fullmatch(r"/[a-z?]+", text.strip()),
            f"The commands are {', '.join(commands)}.",
            move_cursor_to_end=True,
        ),
        validate_while_typing=False,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        note("")
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("Ctrl-D or /exit leaves.")
        except EOFError:
            return
        else:
            if text.strip():
                yield text.strip() if text.strip() in commands else text.rstrip()  # pasted code keeps its indent


def _history() -> History:
    """In a file that only its owner reads, as a shell's is."""
    path = cache_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        note(f"Messages are not kept for the next chat, since {path} cannot be written: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(path)

"""`lanewise chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lanewise.commands import flags
from lanewise.commands.terminal import load, note, notes, print_reply
from lanewise.core.errors import RequestError
from lanewise.core.options import Options

if TYPE_CHECKING:
    from lanewise.core.client.thread_client import ThreadClient
    from lanewise.core.messages.controls import Controls
    from lanewise.core.text.chat import Message

_COMMANDS = {
    "/undo": "Forget the last message and its reply",
    "/clear": "Forget the conversation",
    "/help": "Show the commands and keys",
    "/exit": "Leave",
}
_KEYS = {
    "Enter": "Send. Pasted lines wait for it",
    "Alt+Enter": "Break the line, as does \\ before Enter",
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Ctrl-C": "Stop a reply, or drop what is typed",
    "Ctrl-D": "Leave",
}


@flags.takes_model(flags.THINKING, parallel=1)
@flags.takes_controls("ignore_eos")
def chat(options: Options, controls: "Controls", system: flags.System = None) -> None:
    """Talk to a model in the terminal."""
    from lanewise.core.text.chat import Chat

    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    turns: list[Message] = []
    with load(options) as client:
        client.prepare(Chat([*opening, {"role": "user", "content": ""}]), controls)  # refuse before anything is typed
        note(f"Talking to {client.summary.name}. /help lists the commands and keys, and Ctrl-D leaves.")
        for text in _messages():
            match text:
                case "/exit":
                    return
                case "/help":
                    notes.print("\n".join(f"{name:12}{meaning}" for name, meaning in (_COMMANDS | _KEYS).items()))
                case "/clear":
                    turns.clear()
                    note("The conversation is forgotten.")
                case "/undo":
                    note("The last message and its reply are forgotten." if turns else "There is nothing to undo.")
                    del turns[-2:]
                case _:
                    turns += _exchange(client, controls, [*opening, *turns], {"role": "user", "content": text})


def _messages() -> Iterator[str]:
    """What a person types, or else each line of the input."""
    if not sys.stdin.isatty():
        return filter(None, map(str.strip, sys.stdin))
    from lanewise.commands.editor import typed_messages

    return typed_messages(_COMMANDS)


def _exchange(
    client: "ThreadClient", controls: "Controls", history: "list[Message]", question: "Message"
) -> "list[Message]":
    """Print the reply to a question. Returns the two, or nothing if the reply was refused or stopped."""
    from lanewise.commands.chat_reply import ChatReply
    from lanewise.core.text.chat import Chat

    asked = Chat([*history, question])
    try:
        request = client.prepare(asked, controls)
        print_reply(client, request, reply := ChatReply(client.parser(asked, request)))
    except RequestError as error:
        notes.print(f"error: {error}" + ("; /undo or /clear makes room" if error.code else ""))
    except KeyboardInterrupt:
        note("Stopped. This turn is forgotten, and Up brings back your message.")
    else:
        return [question, reply.message]
    return []

"""`lanewise chat`: a conversation in the terminal."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lanewise.commands import flags
from lanewise.commands.terminal import load, note, notes, print_reply
from lanewise.core.errors import RequestError
from lanewise.core.options import Options

if TYPE_CHECKING:
    from lanewise.core.messages.controls import Controls


@flags.takes_model(flags.THINKING, parallel=1)
@flags.takes_controls("ignore_eos")
def chat(options: Options, controls: "Controls", system: flags.System = None) -> None:
    """Talk to a model in the terminal."""
    from lanewise.core.text.chat import Chat

    opening = [] if system is None else [{"role": "system", "content": system}]
    with load(options) as client:
        client.prepare(Chat([*opening, {"role": "user", "content": ""}]), controls)  # refuse before anything is typed
        note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.")
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = print_reply(client, client.prepare(Chat(asked), controls))
            except RequestError as error:
                notes.print(f"error: {error}" + ("; /clear starts again" if error.code else ""))
            except KeyboardInterrupt:
                print()
                note("Stopped. This turn is forgotten.")
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line
